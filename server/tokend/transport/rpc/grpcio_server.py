"""The gRPC methods on grpcio's server: the fallback, and the reference for tokend's own.

It reads a whole message before Python sees it, so it gives no back-pressure, and it sheds a flood by itself,
where no metric counts it.
"""

import asyncio
import math
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

import grpc

from tokend.errors import RequestError, Status
from tokend.scheduling.admission import Caller
from tokend.scheduling.call import Call, Respond, as_request_error
from tokend.scheduling.limits import KIB, MIB, Limits
from tokend.transport.rpc.grpcio_tls import credentials
from tokend.transport.rpc.methods import Method, Methods, StreamHandler, UnaryHandler
from tokend.transport.tls import Tls

Context = grpc.aio.ServicerContext[bytes, bytes]

_CODES = {status: grpc.StatusCode[status.name] for status in Status}
# A reply this large may have to wait for the caller to read.
_LARGE_REPLY_BYTES = 64 * KIB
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
        # A refusal costs Python as much as a short answer, so only gRPC can shed a flood of those.
        ("grpc.server_max_unrequested_time_in_server", math.ceil(limits.max_queue_ms / 1000)),
        ("grpc.enable_channelz", 0),
        ("grpc.max_connection_age_ms", min(int(max_connection_age * 1000) or _NEVER, _NEVER)),
    ]


class GrpcioServer(grpc.GenericRpcHandler):
    def __init__(self, methods: Methods, tls: Tls | None, max_connection_age: float) -> None:
        self._methods, self._service, self._tls = methods, methods.service, tls
        self._handlers = {path: self._handler(method) for path, method in methods.by_path.items()}
        self._server = grpc.aio.server(
            handlers=[self], options=_options(self._service.limits, max_connection_age)
        )

    def service(self, handler_call_details: grpc.HandlerCallDetails) -> Any:
        return self._handlers.get(handler_call_details.method)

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

    def _unary(self, name: str, handler: UnaryHandler) -> Callable[[bytes, Context], Awaitable[bytes]]:
        async def handle(data: bytes, context: Context) -> bytes:
            caller = Caller(self._service.admission, context.peer())
            outcomes: asyncio.Queue[bytes | RequestError] = asyncio.Queue()
            try:
                call = _open(caller, name, context, outcomes.put_nowait)
                try:
                    call.receive(len(data), is_whole=True)
                    call.run(handler(self._service, call, data))
                except RequestError as error:
                    call.fail(error)
                outcome = await outcomes.get()
            except RequestError as error:
                outcome = error
            finally:
                caller.close()
            if isinstance(outcome, RequestError):
                _set_status(context, outcome)
                return b""
            if len(outcome) >= _LARGE_REPLY_BYTES:
                caller.set_unsent(len(outcome))
                context.add_done_callback(lambda _: caller.close())  # type: ignore[arg-type]
            return outcome

        return handle

    def _stream(self, name: str, handler: StreamHandler) -> Callable[[object, Context], Awaitable[None]]:
        async def handle(_requests: object, context: Context) -> None:
            caller = Caller(self._service.admission, context.peer())
            try:
                with _open(caller, name, context, None) as opening:
                    await self._methods.serve_stream(handler, opening, _Channel(opening, context))
            except RequestError as error:
                _set_status(context, error)
            finally:
                caller.close()

        return handle


class _Channel:
    def __init__(self, opening: Call, context: Context) -> None:
        self._opening, self._context = opening, context
        self._message = opening.allocate()

    async def read(self) -> bytes | None:
        self._message.resize(0)
        try:
            data = await self._context.read()
        except grpc.aio.BaseError:  # The caller has gone.
            raise asyncio.CancelledError from None
        if not isinstance(data, bytes):
            return None
        self._message.resize(len(data))
        return data

    async def write(self, data: bytes) -> None:
        self._opening.caller.set_unsent(len(data))
        try:
            await self._context.write(data)
        except grpc.aio.BaseError:
            raise asyncio.CancelledError from None
        finally:
            self._opening.caller.set_unsent(0)


def _open(caller: Caller, name: str, context: Context, respond: Respond | None) -> Call:
    metadata: dict[str, Any] = dict(iter(context.invocation_metadata() or ()))
    headers = {key.encode(): value.encode() for key, value in metadata.items() if isinstance(value, str)}
    call = caller.open(name, headers, respond)
    if (remaining := context.time_remaining()) is not None and respond is not None:
        call.expire_after(remaining)
    return call


def _set_status(context: Context, error: RequestError) -> None:
    """Not `context.abort`, whose exception ties the request's bytes into a reference cycle."""
    context.set_code(_CODES[as_request_error(error).status])
    context.set_details(error.detail)
