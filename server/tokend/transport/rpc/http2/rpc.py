"""One gRPC call on one HTTP/2 stream."""

import asyncio
import contextlib
import math
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING

from tokend.errors import OverLimit, Overloaded, RequestError, Unimplemented
from tokend.scheduling.call import SMALL_BYTES, Call, Headers
from tokend.transport.compression import inflate
from tokend.transport.rpc.http2 import framing
from tokend.transport.rpc.http2.framing import PREFIX
from tokend.transport.rpc.http2.reader import MessageReader
from tokend.transport.rpc.methods import Method, StreamHandler, UnaryHandler, max_message_bytes

if TYPE_CHECKING:
    from tokend.transport.rpc.http2.connection import Http2Connection

_RETRY_SECONDS = 0.01


class Rpc:
    __slots__ = ("_connection", "_id", "_reader", "call", "is_answered", "unread_since")

    def __init__(self, connection: "Http2Connection", stream_id: int) -> None:
        self._connection, self._id = connection, stream_id
        self._reader: MessageReader | None = None
        self.call: Call | None = None
        self.is_answered = False
        # Since when the peer has had a reply to read.
        self.unread_since = math.inf

    @property
    def waiting_since(self) -> float:
        """Since when the next move has been the peer's."""
        return min(self.unread_since, self._reader.waiting_since if self._reader else math.inf)

    def open(self, name: str, headers: Headers) -> None:
        try:
            call = self.call = self._connection.caller.open(name, headers, self.respond)
            if b"grpc-timeout" in headers:
                call.expire_after(framing.seconds_of(headers[b"grpc-timeout"]))
            if b"grpc-encoding" in headers and headers[b"grpc-encoding"] not in framing.ENCODINGS:
                raise Unimplemented("the grpc-encoding is not supported; use gzip, deflate or none")
        except RequestError as error:
            self.fail(error)

    def fail(self, error: RequestError) -> None:
        if self.call is not None:
            self.call.fail(error)
        elif not self.is_answered:
            self.respond(error)

    def refuse(self, error: RequestError, http_status: bytes = b"200") -> None:
        """Before the call has been opened."""
        self._finish()
        self._connection.send_only_trailers(self._id, framing.only_trailers(error, http_status))

    def on_data(self, data: bytes, is_last: bool) -> None:
        """What comes after the answer is dropped."""
        self._connection.acknowledge(self._id, len(data))

    def on_writable(self) -> None:
        self.unread_since = math.inf

    def respond(self, outcome: bytes | RequestError | None) -> None:
        assert isinstance(outcome, RequestError)
        self.refuse(outcome)

    def _finish(self) -> None:
        self.call, self.is_answered, self.unread_since = None, True, monotonic()
        if self._reader is not None:
            self._reader.discard()

    def _new_reader(self) -> MessageReader:
        self._reader = MessageReader(partial(self._connection.acknowledge, self._id))
        return self._reader


class UnaryRpc(Rpc):
    __slots__ = ("handler",)

    handler: UnaryHandler

    def on_data(self, data: bytes, is_last: bool) -> None:
        call, size = self.call, len(data) - PREFIX.size
        if call is None:
            super().on_data(data, is_last)
        elif self._reader is not None:
            self._reader.feed(data, is_last)
        elif is_last and size >= 0 and PREFIX.unpack_from(data) == (0, size):
            # Nearly every short call: one whole message in one frame.
            self._connection.acknowledge(self._id, len(data))
            try:
                call.receive(size, True)
            except RequestError as error:
                call.fail(error)
            else:
                call.run(self.handler(self._connection.service, call, data[PREFIX.size :]))
        else:
            reader = self._new_reader()
            reader.feed(data, is_last)
            call.run(self._read_and_handle(call, reader))

    @property
    def waiting_since(self) -> float:
        """The whole request is due within the timeout, against slowloris."""
        if self.call is not None and (self._reader is None or not self._reader.is_ended):
            return self.call.started
        return self.unread_since

    def respond(self, outcome: bytes | RequestError | None) -> None:
        if isinstance(outcome, bytes):
            self._finish()
            headers = framing.BRIEF_RESPONSE if self._reader is None else framing.RESPONSE
            self._connection.send_reply(self._id, headers, outcome)
        else:
            super().respond(outcome)

    async def _read_and_handle(self, call: Call, reader: MessageReader) -> bytes:
        if (prefix := await reader.prefix()) is None:
            raise Unimplemented("the call has no message; send exactly one")
        is_compressed, length = prefix
        call.receive(length)
        data = await reader.body(length)
        if await reader.prefix() is not None:
            raise Unimplemented("the call has a second message; send exactly one, or use a stream")
        if is_compressed:
            _check_encoding(call)
            data = await inflate(data, call.receive)
        return await self.handler(self._connection.service, call, data)


class StreamRpc(Rpc):
    """It is also the stream's Channel."""

    __slots__ = ("_buffered", "_has_headers", "_limit", "_message", "_opening", "_task", "_writable")

    def __init__(self, connection: "Http2Connection", stream_id: int) -> None:
        super().__init__(connection, stream_id)
        self._task: asyncio.Task[None] | None = None
        self._writable: asyncio.Future[None] | None = None
        self._has_headers = False

    def start(self, method: Method, handler: StreamHandler) -> None:
        if (call := self.call) is not None:
            self._opening, self._limit = call, max_message_bytes(self._connection.service.limits, method)
            self._message, self._buffered = call.allocate(), call.allocate()
            self._new_reader()
            self._task = asyncio.create_task(self._serve(handler, call))

    def on_data(self, data: bytes, is_last: bool) -> None:
        if self.call is None or self._reader is None:
            super().on_data(data, is_last)
        else:
            self._reader.feed(data, is_last)
            self._buffered.resize(self._reader.unacknowledged)

    def on_writable(self) -> None:
        super().on_writable()
        if self._writable is not None and not self._writable.done():
            self._writable.set_result(None)

    def respond(self, outcome: bytes | RequestError | None) -> None:
        self._finish()
        if self._task is not None:
            self._task.cancel()
            self._task = None
        trailers = framing.trailers_of(outcome) if isinstance(outcome, RequestError) else framing.OK
        if self._has_headers:
            self._connection.send_trailers(self._id, trailers)
        else:
            self._connection.send_only_trailers(self._id, framing.RESPONSE + trailers)

    async def read(self) -> bytes | None:
        assert self._reader is not None
        self._message.resize(0)
        if (prefix := await self._reader.prefix()) is None:
            return None
        is_compressed, length = prefix
        self._check_size(length)
        while not self._has_room(length):  # A refusal would fail every other request of the stream.
            await asyncio.sleep(_RETRY_SECONDS)
        self._message.resize(length)
        self._buffered.resize(0)
        data = await self._reader.body(length)
        self._buffered.resize(self._reader.unacknowledged)
        if is_compressed:
            _check_encoding(self._opening)
            data = await inflate(data, self._admit_inflated)
        return data

    async def write(self, data: bytes) -> None:
        if self.is_answered:
            return
        is_taken = self._connection.send_message(self._id, data, with_headers=not self._has_headers)
        self._has_headers = True
        del data
        if not is_taken:
            self._writable, self.unread_since = asyncio.get_running_loop().create_future(), monotonic()
            await self._writable

    async def _serve(self, handler: StreamHandler, call: Call) -> None:
        with contextlib.suppress(Exception), call:  # The call reports it.
            await self._connection.server.methods.serve_stream(handler, call, self)

    def _check_size(self, size: int) -> None:
        if size > self._limit:
            raise OverLimit(f"a stream's message of {size} bytes", self._limit, "--max-request-bytes")

    def _has_room(self, size: int) -> bool:
        try:
            if size > SMALL_BYTES:
                self._opening.make_room(size, headroom=size)
        except Overloaded:
            return False
        return True

    def _admit_inflated(self, size: int) -> None:
        self._check_size(size)
        self._opening.make_room(0, headroom=size + SMALL_BYTES)
        self._message.resize(size)


def _check_encoding(call: Call) -> None:
    if call.headers.get(b"grpc-encoding", b"identity") == b"identity":
        raise RequestError("a message is marked as compressed, but the call names no grpc-encoding")
