"""One gRPC call on one HTTP/2 stream."""

import asyncio
import contextlib
import math
from functools import partial
from time import monotonic
from typing import Protocol

from tokend.errors import InvalidInput, OverLimit, RequestError, Unimplemented
from tokend.scheduling.call import SMALL_BYTES, Call, Caller, Headers
from tokend.scheduling.service import Service
from tokend.transport.compression import inflate
from tokend.transport.rpc.http2 import framing
from tokend.transport.rpc.http2.framing import PREFIX, Fields
from tokend.transport.rpc.http2.reader import MessageReader
from tokend.transport.rpc.methods import (
    TOKENLESS_BYTES,
    Method,
    Methods,
    StreamHandler,
    UnaryHandler,
    max_message_bytes,
)

_PREFIX_BYTES = PREFIX.size
_RETRY_SECONDS = 0.01
# A stream's window can hold 50,000 messages, and reading them never has to wait.
_MESSAGES_PER_TURN = 8
_TOKENLESS_HEADERS = (b"grpc-timeout", b"grpc-encoding")


class Streams(Protocol):
    """What a call needs of its connection."""

    service: Service
    caller: Caller
    methods: Methods

    def acknowledge(self, stream_id: int, size: int) -> None: ...

    def send_reply(self, stream_id: int, headers: Fields, data: bytes) -> None: ...

    def send_message(self, stream_id: int, data: bytes, with_headers: bool) -> bool: ...

    def send_trailers(self, stream_id: int, trailers: Fields) -> None: ...

    def send_only_trailers(self, stream_id: int, fields: Fields) -> None: ...


def open_rpc(connection: Streams, stream_id: int, headers: Headers) -> "Rpc":
    """The call that a new stream is. It has been answered already if it is refused."""
    method = connection.methods.by_path.get(headers.get(b":path", b""))
    content_type = headers.get(b"content-type", b"")
    is_grpc = content_type == framing.CONTENT_TYPE or content_type.startswith(framing.CONTENT_TYPE)
    if not is_grpc or headers[b":method"] != b"POST":
        connection.service.count_refusal("protocol")
        error = Unimplemented("this port serves gRPC; the HTTP routes are on the address of --http")
        # Not 200, which a plain HTTP client would take for success.
        (rpc := Rpc(connection, stream_id)).refuse(error, b"405" if is_grpc else b"415")
        return rpc
    if method is None:
        connection.service.count_refusal("unknown_method")
        error = Unimplemented("there is no such method; check its name, or upgrade the server")
        (rpc := Rpc(connection, stream_id)).refuse(error)
        return rpc
    if method.unary is not None:
        unary = UnaryRpc(connection, stream_id)
        unary.handler = method.unary
        unary.open(method.name, headers)
        return unary
    assert method.stream is not None
    stream = StreamRpc(connection, stream_id)
    stream.open(method.name, headers)
    stream.start(method, method.stream)
    return stream


class Rpc:
    __slots__ = ("_connection", "_id", "_reader", "call", "is_answered", "unread_since")

    def __init__(self, connection: Streams, stream_id: int) -> None:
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
            connection = self._connection
            if not name:
                headers = {key: headers[key][:16] for key in _TOKENLESS_HEADERS if key in headers}
            elif connection.methods.token is not None:
                connection.methods.token.check(connection.caller, name, headers)
            call = self.call = Call(connection.caller, name, headers, self.respond)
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
    __slots__ = ("_arrived", "handler")

    handler: UnaryHandler
    _arrived: int

    def on_data(self, data: bytes, is_last: bool) -> None:
        call, size = self.call, len(data) - _PREFIX_BYTES
        if call is None:
            super().on_data(data, is_last)
        elif self._reader is not None:
            self._reader.feed(data, is_last)
            self._charge(call, len(data), is_last)
        elif is_last and size >= 0 and PREFIX.unpack_from(data) == (0, size):
            # Nearly every short call: one whole message in one frame.
            self._connection.acknowledge(self._id, len(data))
            try:
                call.receive(size, True)
            except RequestError as error:
                call.fail(error)
            else:
                call.run(self.handler(self._connection.service, call, data[_PREFIX_BYTES:]))
        else:
            reader = self._new_reader()
            reader.feed(data, is_last)
            self._arrived = -PREFIX.size
            self._charge(call, len(data), is_last)
            if not call.ended:
                call.run(self._read_and_handle(call, reader))

    def _charge(self, call: Call, size: int, is_last: bool) -> None:
        self._arrived += size
        try:
            _admit(call, max(self._arrived, 0), is_last)
        except RequestError as error:
            call.fail(error)

    @property
    def waiting_since(self) -> float:
        """The whole request is due within the timeout, against slowloris."""
        if self.call is not None and (self._reader is None or not self._reader.is_ended):
            return self.call.started
        return self.unread_since

    def respond(self, outcome: bytes | RequestError | None) -> None:
        if type(outcome) is bytes:
            self._finish()
            headers = framing.BRIEF_RESPONSE if self._reader is None else framing.RESPONSE
            self._connection.send_reply(self._id, headers, outcome)
        else:
            super().respond(outcome)

    async def _read_and_handle(self, call: Call, reader: MessageReader) -> bytes:
        if (prefix := await reader.prefix()) is None:
            raise Unimplemented("the call has no message; send exactly one")
        is_compressed, length = prefix
        call.expect(length)
        data = await reader.body(length)
        if await reader.prefix() is not None:
            raise Unimplemented("the call has a second message; send exactly one, or use a stream")
        if is_compressed:
            _check_encoding(call)
            data = await inflate(data, partial(_admit, call))
        return await self.handler(self._connection.service, call, data)


class StreamRpc(Rpc):
    """It is also the stream's Channel."""

    __slots__ = (
        "_buffered",
        "_has_headers",
        "_limit",
        "_message",
        "_opening",
        "_reads",
        "_task",
        "_writable",
    )

    def __init__(self, connection: Streams, stream_id: int) -> None:
        super().__init__(connection, stream_id)
        self._task: asyncio.Task[None] | None = None
        self._writable: asyncio.Future[None] | None = None
        self._has_headers = False
        self._reads = 0

    def start(self, method: Method, handler: StreamHandler) -> None:
        if (call := self.call) is not None:
            self._opening, self._limit = call, max_message_bytes(self._connection.service.limits, method)
            self._message, self._buffered = call.allocate(is_message=True), call.allocate(is_message=True)
            self._new_reader()
            self._task = asyncio.create_task(self._serve(handler, call))

    def on_data(self, data: bytes, is_last: bool) -> None:
        if self.call is None or self._reader is None:
            super().on_data(data, is_last)
        else:
            self._reader.feed(data, is_last)
            self._buffered.resize(self._reader.size)
            if self._reader.waiting_since < math.inf:
                self._buffered.transfer(len(data))
            if not self.call.method and self._reader.size > TOKENLESS_BYTES + PREFIX.size:
                self.call.fail(_too_much_without_token())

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
        self._reads += 1
        if not self._reads % _MESSAGES_PER_TURN:
            await asyncio.sleep(0)
        if (prefix := await self._reader.prefix()) is None:
            return None
        is_compressed, length = prefix
        self._check_size(length)
        # Giving way would fail every other request of the stream, so a large message waits instead.
        while length > SMALL_BYTES and not self._buffered.could_grow(max(length - self._reader.size, 0)):
            await asyncio.sleep(_RETRY_SECONDS)
        self._buffered.resize(self._reader.size)
        self._buffered.transfer(0)
        data = await self._reader.body(length)
        self._buffered.end_transfer()
        self._buffered.resize(self._reader.size)
        self._message.resize(length)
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
            await self._connection.methods.serve_stream(handler, call, self)

    def _check_size(self, size: int) -> None:
        if size > self._limit:
            raise OverLimit(f"a stream's message of {size} bytes", self._limit, "--max-request-bytes")

    def _admit_inflated(self, size: int) -> None:
        self._check_size(size)
        self._message.resize(size)


def _admit(call: Call, size: int, is_whole: bool = True) -> None:
    if size > TOKENLESS_BYTES and not call.method:
        raise _too_much_without_token()
    call.receive(size, is_whole)


def _too_much_without_token() -> InvalidInput:
    return InvalidInput(f"health and reflection take {TOKENLESS_BYTES} bytes at a time; send less")


def _check_encoding(call: Call) -> None:
    if call.headers.get(b"grpc-encoding", b"identity") == b"identity":
        raise RequestError("a message is marked as compressed, but the call names no grpc-encoding")
