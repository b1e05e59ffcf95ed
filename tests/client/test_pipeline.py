"""When concurrent calls leave, with the test as the stream."""

import math
import random
from concurrent.futures import Future

import pytest

from tokend_client import pipeline
from tokend_client.proto import wire_pb2 as wire


class Stream:
    """Like a real one, it asks for messages only when woken."""

    def __init__(self):
        self.pipeline, self.sent = pipeline.Pipeline(), []
        self.pipeline.duplex = self

    def wake(self):
        for data in iter(self.pipeline.next_message, None):
            self.sent.append([request.tag for request in wire.EncodeStreamRequest.FromString(data).requests])

    def submit(self, count=1, now=0):
        for _ in range(count):
            self.pipeline.submit(False, b"", now, math.inf, None, waiter := Future())
        return waiter

    def answer(self, *tags):
        answers = [wire.TaggedResponse(tag=tag, encode=b"ids") for tag in tags]
        self.pipeline.on_message(wire.EncodeStreamResponse(responses=answers).SerializeToString())


def test_calls_gather_while_the_server_is_behind():
    stream = Stream()
    stream.submit(5)
    assert stream.sent == [[1], [2]]
    stream.answer(1)
    assert stream.sent[2:] == [[3, 4, 5]]


def test_a_full_message_a_cancellation_and_the_last_message_never_wait():
    stream = Stream()
    stream.submit(2 + 64 + 1)
    assert list(map(len, stream.sent)) == [1, 1, 64]
    stream.pipeline.cancel(1)
    stream.submit(now=math.inf)
    assert stream.sent[3:] == [[67], [68]]


@pytest.mark.parametrize("seed", range(20))
def test_answers_in_any_order_leave_no_call_behind(seed):
    rng, stream, waiters, answered = random.Random(seed), Stream(), [], set()
    while len(waiters) < 200 or len(answered) < sum(map(len, stream.sent)):
        waiters += [stream.submit() for _ in range(rng.randrange(4) * (len(waiters) < 200))]
        unanswered = [tag for message in stream.sent for tag in message if tag not in answered]
        tags = rng.sample(unanswered, rng.randint(0, len(unanswered)))
        answered.update(tags)
        stream.answer(*tags)
    assert all(waiter.done() for waiter in waiters)
