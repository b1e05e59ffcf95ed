"""The gRPC methods on grpcio's server: the fallback, and the reference for tokend's own.

It reads a whole message before Python sees it, so it gives no back-pressure, and an unfinished upload is
charged to nobody. It cannot take back a reply that is not being read. It sheds a flood by itself, where no
metric counts it.
"""

import asyncio
import contextlib
import logging
import math
from collections.abc import Awaitable, Callable, Hashable, Iterable, Sequence
from typing import Any

import grpc

from tokend.errors import Overloaded, RequestError, Status, checked
from tokend.scheduling.bound import Holding
from tokend.scheduling.call import SMALL_BYTES, Call, Caller, Headers, Respond, as_request_error
from tokend.scheduling.limits import KIB, MIB, Limits
from tokend.transport.rpc.grpcio_tls import credentials
from tokend.transport.rpc.methods import Method, Methods, StreamHandler, UnaryHandler
from tokend.transport.tls import Tls

Context = grpc.aio.ServicerContext[bytes, bytes]

_CODES = {status: grpc.StatusCode[status.name] for status in Status}
# A reply this large may have to wait for the caller to read.
_LARGE_REPLY_BYTES = 64 * KIB
_UNARY_CALLS_EACH = 1024
_NEVER = 2**31 - 1


def _options(limits: Limits, max_connection_age: float) -> list[tuple[str, int]]:
    return [
        ("grpc.so_reuseport", 1),
        # Above the limit, so that most requests over it get tokend's refusal, which names the flag.
        ("grpc.max_receive_message_length", min(2 * limits.max_request_bytes + MIB, _NEVER)),
        ("grpc.max_send_message_length", -1),
        # Clients may ping as often as they like, even when idle.
        ("grpc.http2.max_ping_strikes", 0),
        ("grpc.keepalive_permit_without_calls", 1),
        # And a peer that answers no ping loses its connection, with all that was held for it.
        ("grpc.keepalive_time_ms", 30_000),
        ("grpc.keepalive_timeout_ms", 20_000),
        ("grpc.http2.ping_timeout_ms", 20_000),
        ("grpc.http2.max_pings_without_data", 0),
        # Left alone, gRPC cancels calls once a burst of 1,000 is waiting for Python to pick it up.
        ("grpc.server.max_pending_requests", 16_384),
        ("grpc.server.max_pending_requests_hard_limit", 16_384),
        # Those wait in order of arrival, so one connection must not have many. Its client queues the rest.
        ("grpc.max_concurrent_streams", limits.max_streams + _UNARY_CALLS_EACH),
        # A refusal costs Python as much as a short answer, so only gRPC can shed a flood of those.
        ("grpc.server_max_unrequested_time_in_server", math.ceil(limits.max_queue_ms / 1000)),
        ("grpc.enable_channelz", 0),
        ("grpc.max_connection_age_ms", min(int(max_connection_age * 1000) or _NEVER, _NEVER)),
    ]


class GrpcioServer(grpc.GenericRpcHandler):
    def __init__(self, methods: Methods, tls: Tls | None, max_connection_age: float) -> None:
        self._methods, self._service, self._tls = methods, methods.service, tls
        by_path = {path.decode(): method for path, method in methods.by_path.items()}
        self._handlers = {path: self._handler(method) for path, method in by_path.items()}
        self._refusals = {path: self._refusal(method.name) for path, method in by_path.items() if method.name}
        self._unread = _UnreadReplies()
        logging.getLogger("grpc._cython.cygrpc").addFilter(_is_not_a_departure)
        self._server = grpc.aio.server(
            handlers=[self], options=_options(self._service.limits, max_connection_age)
        )

    def service(self, handler_call_details: grpc.HandlerCallDetails) -> Any:
        path, token = handler_call_details.method, self._methods.token
        if (
            token
            and path in self._refusals
            and not token.admits(_headers(handler_call_details.invocation_metadata))
        ):
            return self._refusals[path]
        return self._handlers.get(path)

    async def start(self, addresses: Sequence[str]) -> None:
        for address in addresses:
            if (tls := self._tls) is None:
                self._server.add_insecure_port(address)
            else:
                self._server.add_secure_port(address, credentials(tls.key, tls.certificate, tls.client_ca))
        await self._server.start()

    async def stop(self, grace: float) -> None:
        """Takes no new calls, and gives accepted ones up to `grace` seconds."""
        stopping = asyncio.create_task(self._server.stop(grace))
        # Clients must hear that the connection is closing first, or they reopen their streams on it.
        await asyncio.wait([stopping], timeout=0.05)
        self._methods.drain()
        await stopping

    def _handler(self, method: Method) -> "grpc.RpcMethodHandler[Any, Any]":
        if method.stream is not None:
            return grpc.stream_stream_rpc_method_handler(self._stream(method.name, method.stream))
        assert method.unary is not None
        return grpc.unary_unary_rpc_method_handler(self._unary(method.name, method.unary))

    def _refusal(self, name: str) -> "grpc.RpcMethodHandler[Any, Any]":
        """For a wrong token. As a stream's handler, it runs before any message is read."""

        async def handle(_requests: object, context: Context) -> None:
            assert self._methods.token is not None
            try:
                caller = Caller(self._service.admission)
                self._methods.token.check(caller, name, _headers(context.invocation_metadata()))
            except RequestError as error:
                _set_status(context, error)

        return grpc.stream_stream_rpc_method_handler(handle)

    def _caller(self, context: Context) -> Caller:
        caller = Caller(self._service.admission, context.peer())
        caller.certificate = b"".join(context.auth_context().get("x509_pem_cert", ())) or None
        return caller

    def _unary(self, name: str, handler: UnaryHandler) -> Callable[[bytes, Context], Awaitable[bytes]]:
        async def handle(data: bytes, context: Context) -> bytes:
            caller = self._caller(context)
            outcomes: asyncio.Queue[bytes | RequestError] = asyncio.Queue()
            try:
                call = _open(caller, name, context, outcomes.put_nowait)
                if (remaining := context.time_remaining()) is not None:
                    call.expire_after(remaining)
                try:
                    self._unread.check(caller, len(data))
                    call.receive(len(data), is_whole=True)
                    call.run(handler(self._service, call, data))
                except RequestError as error:
                    call.fail(error)
                reply = checked(await outcomes.get())
            except RequestError as error:
                _set_status(context, error)
                return b""
            finally:
                caller.close()
            if len(reply) >= _LARGE_REPLY_BYTES:
                unread = self._unread.hold(caller, len(reply))
                context.add_done_callback(lambda _: self._unread.release(caller, unread))  # type: ignore[arg-type]
            return reply

        return handle

    def _stream(self, name: str, handler: StreamHandler) -> Callable[[object, Context], Awaitable[None]]:
        async def serve(opening: Call, channel: _Channel) -> None:
            with contextlib.suppress(Exception), opening:  # The call reports it.
                await self._methods.serve_stream(handler, opening, channel)

        async def handle(_requests: object, context: Context) -> None:
            caller = self._caller(context)
            outcomes: asyncio.Queue[RequestError | None] = asyncio.Queue()
            opening = _open(caller, name, context, outcomes.put_nowait)
            task = asyncio.create_task(serve(opening, channel := _Channel(opening, context, self._unread)))
            try:
                if error := await outcomes.get():
                    _set_status(context, error)
                    await channel.writing.acquire()  # grpcio fails if a status overtakes a message.
            finally:
                task.cancel()
                caller.close()

        return handle


class _UnreadReplies:
    """A reply that gives way stays in grpcio, so its caller may send nothing large until it has read it."""

    def __init__(self) -> None:
        self._overdue: dict[Hashable, set[Holding]] = {}

    def hold(self, caller: Caller, size: int) -> Holding:
        reply: Holding = caller.hold_reply(
            size, lambda _: self._overdue.setdefault(caller.key, set()).add(reply)
        )
        return reply

    def release(self, caller: Caller, reply: Holding) -> None:
        caller.release_reply(reply)
        if (overdue := self._overdue.pop(caller.key, None)) and (others := overdue - {reply}):
            self._overdue[caller.key] = others

    def check(self, caller: Caller, size: int) -> None:
        if size > SMALL_BYTES and caller.key in self._overdue:
            raise Overloaded("this caller's unread replies have filled --max-inflight-bytes; read them first")


class _Channel:
    def __init__(self, opening: Call, context: Context, unread: _UnreadReplies) -> None:
        self._opening, self._context, self._unread = opening, context, unread
        self.writing = asyncio.Lock()
        self._message = opening.allocate(is_message=True)

    async def read(self) -> bytes | None:
        self._message.resize(0)
        try:
            data = await self._context.read()
        except grpc.aio.BaseError:  # The caller has gone.
            raise asyncio.CancelledError from None
        if not isinstance(data, bytes):
            return None
        self._unread.check(self._opening.caller, len(data))
        self._message.resize(len(data))
        return data

    async def write(self, data: bytes) -> None:
        caller = self._opening.caller
        unread = self._unread.hold(caller, len(data)) if len(data) >= _LARGE_REPLY_BYTES else None
        try:
            async with self.writing:
                await self._context.write(data)
        except grpc.aio.BaseError:
            raise asyncio.CancelledError from None
        finally:
            if unread is not None:
                self._unread.release(caller, unread)


def _headers(metadata: Iterable[Any] | None) -> Headers:
    return {key.encode(): value.encode() for key, value in metadata or () if isinstance(value, str)}


def _open(caller: Caller, name: str, context: Context, respond: Respond) -> Call:
    return Call(caller, name, _headers(context.invocation_metadata()) if name else {}, respond)


def _set_status(context: Context, error: RequestError) -> None:
    """Not `context.abort`, whose exception ties the request's bytes into a reference cycle."""
    context.set_code(_CODES[as_request_error(error).status])
    context.set_details(error.detail)


def _is_not_a_departure(record: logging.LogRecord) -> bool:
    """grpcio logs an error when a caller leaves in the middle of a reply, so callers could fill the log."""
    return not (record.exc_info and type(record.exc_info[1]).__name__ == "ExecuteBatchError")
