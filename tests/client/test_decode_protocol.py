"""Sequences that share a stream to the server's real sequence code, in every order of events."""

import functools
import weakref
from collections import Counter

import grpc
import pytest

from tests.client.simulation import CANCELLED, Simulation, rpc_error
from tests.tokenizer_files import model, reference
from tokend.errors import RequestError
from tokend.scheduling.call import Call, Caller
from tokend.scheduling.limits import Limits, Tuning
from tokend.scheduling.service import Catalog, Service
from tokend.scheduling.worker_table import WorkerTable
from tokend.transport.rpc.decode_stream import DecodeStream
from tokend_client import InvalidArgument, Unavailable, decode_protocol
from tokend_client.proto import wire_pb2 as wire

LIBRARY = reference("demo")
# Characters of several byte tokens, and false starts of the stop string, keep state in every checkpoint.
WORDS = ["答え", "🦜", "𠮷", "🧪", " ok", " the", " ST", " STO", " €"]
STOP = " STOP"
PATIENT, HASTY = (None,), (0.001, 0.003, 0.01, 0.05)
MAX_IDS = 100
SEEDS = range(25)


@functools.cache
def catalog():
    return Catalog(
        [model("demo")], ["DecodeStream"], Limits(max_decode_ids=MAX_IDS), Tuning(), WorkerTable(1, 1)
    )


class Server:
    """One stream of a worker, from the bytes of a message to those of its reply."""

    def __init__(self):
        service = Service(catalog(), 0)
        self._caller, self.open = Caller(service.admission), set()
        self._stream = DecodeStream(service, Call(self._caller, "DecodeStream", {}), None)

    async def serve(self, requests):
        if not requests:
            return []
        try:
            reply = await self._stream.answer(data := requests.popleft())
        except RequestError as error:
            raise rpc_error(grpc.StatusCode[error.status.name], str(error)) from None
        request = wire.DecodeStreamRequest.FromString(data)
        self.open |= {start.sequence for start in request.open}
        self.open -= {*memoryview(request.finish).cast("I")}
        self.open -= {u.sequence for u in wire.DecodeStreamResponse.FromString(reply).updates if u.error.code}
        return [reply]

    def close(self):
        self._caller.close()
        self.open.clear()


def encode(text):
    return LIBRARY.encode(text, add_special_tokens=False).ids


async def generate(simulation, client, timeouts, can_cancel, streams=1, leaves=False):
    """Steps one sequence, or several together, and checks each one's text."""
    rng = simulation.rng
    call = functools.partial(simulation.call, timeouts=timeouts, can_cancel=can_cancel)
    prompt, echo = "A" + "".join(rng.choices(WORDS, k=2)), rng.random() < 0.5
    wanted = [" a" + "".join(rng.choices([*WORDS, *WORDS, STOP], k=5)) for _ in range(streams)]
    left, texts, handles = [encode(text) for text in wanted], [""] * streams, []
    for index in range(streams):
        ids, cut = encode(prompt), rng.randrange(3)
        handles.append(await call(client.decode_stream, ids[:cut], stop=STOP, echo=echo, can_cancel=False))
        more = await call(handles[-1].prefill, ids[cut:])
        texts[index] = handles[-1].prompt_text + ("" if more is CANCELLED else more)
    wanted = [prompt * echo + text.partition(STOP)[0] for text in wanted]
    while any(left):
        live = [index for index in range(streams) if left[index]]
        runs = [[left[index].pop(0) for _ in left[index][: rng.choice([1, 1, 1, 3])]] for index in live]
        runs = [run for [run] in runs] if all(len(run) == 1 for run in runs) else runs
        if streams == 1:
            piece = await call(handles[0].step, runs[0])
            pieces = piece if piece is CANCELLED else [piece]
        else:
            pieces = await call(client.step_streams, [handles[index] for index in live], runs)
        for index, piece in () if pieces is CANCELLED else zip(live, pieces, strict=True):
            texts[index] += piece
        assert all(map(str.startswith, wanted, texts)), "wrong text"
        if leaves and rng.random() < 0.15:
            if rng.random() < 0.5:
                await handles[0].__aexit__()
            return
    for index, handle in enumerate(handles):
        while (end := await call(handle.finish)) is CANCELLED:
            pass
        texts[index] += end
    assert texts == wanted, "wrong text"


async def misbehave(simulation, client):
    with pytest.raises(InvalidArgument, match="empty"):
        await simulation.call(client.decode_stream, stop=[""])
    async with await simulation.call(client.decode_stream) as stream:
        with pytest.raises(InvalidArgument, match="max-decode-ids"):
            await simulation.call(stream.step, [300] * (MAX_IDS + 1))


def simulate(seed, faults=(), cancels=True, misbehaves=False):
    simulation = Simulation(seed, Server, lambda *_: b"", faults)

    async def main(client):
        callers = [
            generate(simulation, client, timeouts, cancels and can_cancel, streams, leaves)
            for timeouts, can_cancel, streams, leaves in [
                (PATIENT, False, 1, False),
                (PATIENT, False, 3, False),
                (PATIENT, True, 1, False),
                (HASTY, False, 1, False),
                (HASTY, True, 1, False),
                (HASTY, True, 2, False),
                (HASTY, True, 1, True),
                (PATIENT, False, 1, True),
            ]
        ]
        callers += [misbehave(simulation, client)] if misbehaves else []
        await simulation.interleave(*callers)
        await simulation.interleave(generate(simulation, client, HASTY, False))
        assert not any(stream.server.open for stream in simulation.streams), "a sequence was never freed"

    simulation.run(main)
    return simulation


def test_deadlines_and_cancellations_harm_no_text_and_never_end_the_stream():
    runs = [simulate(seed) for seed in SEEDS]
    assert {len(run.streams) for run in runs} == {1}
    assert (
        min(sum((run.seen for run in runs), Counter())[event] for event in ("timed out", "cancelled")) > 100
    )


def test_a_refused_call_fails_alone():
    for seed in SEEDS[:10]:
        simulate(seed, misbehaves=True)


def test_text_is_exact_across_lost_replies_and_reconnects():
    seen = sum((simulate(seed, ["break", "silence"]).seen for seed in SEEDS[:12]), Counter())
    assert min(seen[event] for event in ("timed out", "cancelled", "break", "silence")) > 20


class LateRepliesMoveCheckpoints(decode_protocol.DecodeProtocol):
    """Applies each update as it arrives, whether or not anyone still waits for the text."""

    def submit(self, call):
        vars(self).setdefault("known", {}).update(
            {each._number: weakref.ref(each) for each in call.sequences}
        )
        return super().submit(call)

    def on_message(self, data):
        for update in wire.DecodeStreamResponse.FromString(data).updates:
            if sequence := self.known[update.sequence]():
                sequence._apply(update)
        return super().on_message(data)


class WithdrawnStepsStand(decode_protocol.DecodeProtocol):
    def withdraw(self, call):
        in_sync = set(self._in_sync)
        super().withdraw(call)
        self._in_sync = in_sync


class DeadlinesEndTheStream(decode_protocol.DecodeProtocol):
    def withdraw(self, call):
        super().withdraw(call)
        for other in self.on_close(Unavailable("the decode stream stopped answering")):
            if not other.waiter.done():
                other.waiter.set_result(None)


@pytest.mark.parametrize(
    ("mutant", "symptom"),
    [
        (LateRepliesMoveCheckpoints, "wrong text"),
        (WithdrawnStepsStand, "wrong text"),
        (DeadlinesEndTheStream, "a caller with no deadline failed"),
    ],
)
def test_the_simulation_catches(monkeypatch, mutant, symptom):
    monkeypatch.setattr("tokend_client.async_dispatcher.DecodeProtocol", mutant)
    with pytest.raises(AssertionError, match=symptom):
        for seed in SEEDS:
            simulate(seed, cancels=False)
