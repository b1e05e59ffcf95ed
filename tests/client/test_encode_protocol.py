"""The encode stream's state machine, with the test as its backend and its server."""

import math

from tokend_client.encode_protocol import EncodeProtocol, TaggedCall
from tokend_client.proto import wire_pb2 as wire


class Stream:
    """Like a real one, it asks for messages only when woken."""

    def __init__(self, protocol=EncodeProtocol):
        self.protocol, self.sent = protocol(0), []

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
