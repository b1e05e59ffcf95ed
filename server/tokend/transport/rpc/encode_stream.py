"""EncodeStream: many tagged requests in each message, answered as they finish."""

import asyncio
from collections import deque
from dataclasses import dataclass, field
from functools import partial

from tokend.errors import InvalidInput, RequestError
from tokend.scheduling.bound import Holding
from tokend.scheduling.call import Call
from tokend.scheduling.service import Service
from tokend.transport.rpc import messages, unary
from tokend.transport.rpc.fields import in_parts
from tokend.transport.rpc.stream import Channel, Stream
from tokend_client.proto import wire_pb2 as wire

# Reading pauses at either bound, which is how a caller that does not read is slowed down. Request
# bytes are left to the queue's bound: counted here, one long prompt would hold up the short ones.
_MAX_UNANSWERED = 1024
_MAX_UNSENT_BYTES = 1 << 20
# Replies are split here, well below the 4 MB that gRPC clients accept by default.
_REPLY_BYTES = 1 << 20
_TAG_BYTES = 16
_REQUESTS_PER_TURN = 256
_UNCHARGED_BYTES = 4096


@dataclass(slots=True)
class _Reply:
    """Answers that will leave in one message."""

    holding: Holding
    message: wire.EncodeStreamResponse = field(default_factory=wire.EncodeStreamResponse)
    # A last answer that is too long for protobuf to copy on the event loop, as serialized parts.
    long_answer: list[bytes] | None = None
    size: int = 0


class EncodeStream(Stream):
    def __init__(self, render: unary.Handler, service: Service, opening: Call, channel: Channel) -> None:
        super().__init__(service, opening, channel)
        # By the field that holds a tagged request, and then its answer.
        self._methods = {"encode": unary.encode, "chat": unary.encode_chat, "render": render}
        self._calls: dict[int, Call] = {}
        self._replies: deque[_Reply] = deque()
        self._unsent_bytes = self._requests = 0
        self._has_room, self._has_news = asyncio.Event(), asyncio.Event()

    async def _read(self) -> None:
        while (data := await self._next_message()) is not None:
            await self._accept(data)
            del data  # An idle stream should not keep its last message.

    async def _accept(self, data: bytes) -> None:
        try:
            for part in in_parts(data):
                message = messages.parse(wire.EncodeStreamRequest, part)
                for tagged in message.requests:
                    while len(self._calls) >= _MAX_UNANSWERED or self._unsent_bytes >= _MAX_UNSENT_BYTES:
                        self._has_room.clear()
                        await self._has_room.wait()
                    self._submit(tagged)
                    self._requests += 1
                    if not self._requests % _REQUESTS_PER_TURN:
                        await asyncio.sleep(0)
                self._service.limits.check(
                    "max_batch_items", len(message.cancel), "a list of {} tags to cancel"
                )
                for tag in message.cancel:
                    if tag in self._calls:
                        self._calls[tag].cancel()
                if part is not data:
                    await asyncio.sleep(0)
        except RequestError as error:
            self._count_refusal(error)
            raise

    def _submit(self, tagged: wire.TaggedRequest) -> None:
        tag, kind = tagged.tag, tagged.WhichOneof("request")
        if tag in self._calls:
            error = InvalidInput(f"tag {tag} belongs to a request that is still unanswered; use another")
            self._count_refusal(error)
            self._queue_answer(tag, "", error)
            return
        call = self._calls[tag] = self._opening.child(partial(self._answer, tag, kind))
        if request_id := tagged.request_id:
            call.headers = {**call.headers, b"x-request-id": request_id.encode()}
        if traceparent := tagged.traceparent:
            context = {b"traceparent": traceparent.encode(), b"tracestate": tagged.tracestate.encode()}
            call.headers = {**call.headers, **context}
        if timeout_ms := tagged.timeout_ms:
            call.expire_after(timeout_ms / 1000)
        try:
            if kind is None:
                raise InvalidInput(f"a tagged request is empty; set one of: {', '.join(self._methods)}")
            data = getattr(tagged, kind)
            call.receive(len(data), is_whole=True)
        except RequestError as error:
            call.fail(error)
        else:
            call.run(self._methods[kind](self._service, call, data))

    def _answer(self, tag: int, kind: str | None, outcome: bytes | RequestError) -> None:
        del self._calls[tag]
        self._queue_answer(tag, kind or "", outcome)

    def _queue_answer(self, tag: int, kind: str, outcome: bytes | RequestError) -> None:
        if self._opening.ended:
            return
        if not self._replies or self._replies[-1].size >= _REPLY_BYTES:
            budget, opening = self._service.admission.budget, self._opening
            self._replies.append(_Reply(Holding(budget, opening.caller.key, opening.fail, is_message=True)))
            self._has_news.set()
        reply = self._replies[-1]
        if not isinstance(outcome, bytes):
            size = reply.message.responses.add(tag=tag, error=messages.error_reply(outcome)).ByteSize()
        elif (size := len(outcome) + _TAG_BYTES) < _REPLY_BYTES:
            setattr(reply.message.responses.add(tag=tag), kind, outcome)
        else:
            answer = messages.field(wire.TaggedResponse.DESCRIPTOR.fields_by_name[kind].number, [outcome])
            reply.long_answer = messages.field(
                wire.EncodeStreamResponse.RESPONSES_FIELD_NUMBER,
                [wire.TaggedResponse(tag=tag).SerializeToString(), *answer],
            )
        reply.size += size
        self._unsent_bytes += size
        # Not for each short answer, to keep its path short.
        if reply.size - reply.holding.size > _UNCHARGED_BYTES:
            reply.holding.resize(reply.size)

    async def _write(self, reader: asyncio.Task[None]) -> None:
        reader.add_done_callback(lambda _: self._has_news.set())
        while self._replies or self._calls or not reader.done():
            if not self._replies:
                self._has_news.clear()
                await self._has_news.wait()
                continue
            self._has_room.set()
            size = self._replies[0].size
            await self._channel.write(await self._serialize(self._replies.popleft()))
            self._unsent_bytes -= size
            self._has_room.set()

    async def _serialize(self, reply: _Reply) -> bytes:
        """The channel takes over the charge."""
        try:
            data = reply.message.SerializeToString()
            return (
                await asyncio.to_thread(b"".join, [data, *reply.long_answer]) if reply.long_answer else data
            )
        finally:
            reply.holding.free()

    def _close(self) -> None:
        for call in list(self._calls.values()):
            call.cancel()
        while self._replies:
            self._replies.pop().holding.free()
