"""The encode stream's state machine, alone and under a simulated network."""

import math
from collections import Counter

import pytest

from tests.client.simulation import CANCELLED, Simulation
from tokend_client import TokendError
from tokend_client.encode_protocol import TAGGED_FIELDS, EncodeProtocol, TaggedCall
from tokend_client.proto import wire_pb2 as wire


class Stream:
    """Like a real one, it asks for messages only when woken."""

    def __init__(self):
        self.protocol, self.sent = EncodeProtocol(0), []

    def wake(self):
        while (data := self.protocol.next_message(0)) is not None:
            self.sent.append(wire.EncodeStreamRequest.FromString(data))

    def tags(self):
        return [[request.tag for request in message.requests] for message in self.sent]

    def submit(self, count=1):
        for _ in range(count):
            if self.protocol.submit(call := TaggedCall("encode", b"", math.inf, None)):
                self.wake()
        return call

    def answer(self, *tags):
        answers = [wire.TaggedResponse(tag=tag, encode=b"ids") for tag in tags]
        self.protocol.on_message(wire.EncodeStreamResponse(responses=answers).SerializeToString())
        if self.protocol.has_backlog():
            self.wake()


def test_calls_gather_while_the_server_is_behind():
    stream = Stream()
    stream.submit(5)
    assert stream.tags() == [[1], [2]]
    stream.answer(1)
    assert stream.tags()[2:] == [[3, 4, 5]]


def test_a_full_message_a_cancellation_and_the_last_message_never_wait():
    stream = Stream()
    first = stream.submit()
    stream.submit(1 + 64 + 1)
    assert list(map(len, stream.tags())) == [1, 1, 64]
    stream.protocol.withdraw(first)
    stream.wake()
    stream.submit()
    stream.protocol.ending = True
    stream.wake()
    assert (stream.tags()[3:], stream.sent[3].cancel) == ([[67], [68]], [1])


def test_every_tagged_field_is_bytes_both_ways():
    for message in (wire.TaggedRequest(), wire.TaggedResponse()):
        assert {getattr(message, field) for field in TAGGED_FIELDS.values()} == {b""}


def reply_to(field, request):
    """The one id is the number in the request's text, so that no two calls have the same answer."""
    if field == "chat":
        number = int(wire.EncodeChatRequest.FromString(request).messages[0].content)
        return wire.EncodeChatResponse(encoding={"ids": number.to_bytes(4, "little")}).SerializeToString()
    number = int(wire.EncodeRequest.FromString(request).text)
    return wire.EncodeResponse(ids=number.to_bytes(4, "little")).SerializeToString()


class Server:
    """Answers in any order and any grouping. A cancellation may come too late to matter."""

    def __init__(self, rng):
        self._rng, self._unanswered = rng, []

    async def serve(self, requests):
        message = wire.EncodeStreamRequest.FromString(requests.popleft() if requests else b"")
        for tagged in message.requests:
            field = tagged.WhichOneof("request")
            answer = wire.TaggedResponse(tag=tagged.tag, **{field: reply_to(field, getattr(tagged, field))})
            if tagged.request_id:
                answer.error.code, answer.error.message = 5, tagged.request_id
            self._unanswered.append(answer)
        for answer in self._unanswered:
            if answer.tag in message.cancel and self._rng.random() < 0.5:
                answer.error.code = 1
        self._rng.shuffle(self._unanswered)
        ready = [self._unanswered.pop() for _ in range(self._rng.randint(0, len(self._unanswered)))]
        return [wire.EncodeStreamResponse(responses=ready).SerializeToString()] if ready else []

    def close(self):
        pass


def simulate(seed, faults=()):
    simulation = Simulation(
        seed, lambda: Server(simulation.rng), lambda name, data: reply_to(TAGGED_FIELDS[name], data), faults
    )

    async def caller(client, numbers, **habits):
        for number in numbers:
            simulation.now += 0.3 * (simulation.rng.random() < 0.02)  # So that streams also retire.
            method, argument = simulation.rng.choice(
                [
                    (client.encode, str(number)),
                    (client.encode_chat, [{"role": "user", "content": str(number)}]),
                ]
            )
            refusal = f"refuse {number}" if number % 7 == 0 else None
            try:
                encoding = await simulation.call(method, argument, request_id=refusal, **habits)
            except TokendError as error:
                assert str(error) == refusal, "another's answer"
            else:
                assert encoding is CANCELLED or encoding.ids == [number], "another's answer"

    async def main(client):
        habits = [
            {"timeouts": timeouts, "can_cancel": n % 2}
            for timeouts in ([None], [0.001, 0.01])
            for n in range(6)
        ]
        await simulation.interleave(
            *(caller(client, range(n, 200, len(habits)), **each) for n, each in enumerate(habits))
        )

    simulation.run(main)
    return simulation


@pytest.mark.parametrize("faults", [[], ["break"]])
def test_no_caller_gets_the_answer_of_another(faults):
    runs = [simulate(seed, faults) for seed in range(15)]
    seen = sum((run.seen for run in runs), Counter())
    assert min(seen[event] for event in ("timed out", "cancelled", *faults)) > 20
    assert max(len(run.streams) for run in runs) > 1


def test_the_simulation_catches_a_tag_that_is_used_again(monkeypatch):
    class ReusesTags(EncodeProtocol):
        def withdraw(self, call):
            super().withdraw(call)
            self._cancelled.clear()
            self._last_tag -= call.tag == self._last_tag

    monkeypatch.setattr("tokend_client.async_dispatcher.EncodeProtocol", ReusesTags)
    with pytest.raises(AssertionError, match="another's answer"):
        for seed in range(15):
            simulate(seed)
