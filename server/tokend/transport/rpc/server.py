"""A worker's gRPC server: admits each call, runs its method, and turns errors into statuses."""

import asyncio
import logging
import math
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from tokend.errors import Draining, Overloaded, RequestError, Status, status_of
from tokend.scheduling.calls import Call
from tokend.scheduling.limits import KIB, MIB, Limits
from tokend.scheduling.service import Service
from tokend.transport.access import Access
from tokend.transport.rpc import unary
from tokend.transport.rpc.decode_stream import DecodeStream
from tokend.transport.rpc.encode_stream import EncodeStream
from tokend.transport.rpc.stream import Context, Stream

logger = logging.getLogger(__name__)

UnaryMethod = Callable[[Service, Call, bytes], Awaitable[bytes]]

SERVICE = "tokend.v1.Tokenizer"
_UNARY: dict[str, UnaryMethod] = {
    "Encode": unary.encode,
    "EncodeBatch": unary.encode_batch,
    "EncodeChat": unary.encode_chat,
    "Render": unary.render,
    "Decode": unary.decode,
    "DecodeBatch": unary.decode_batch,
    "GetInfo": unary.get_info,
}
_STREAMS: dict[str, type[Stream]] = {"EncodeStream": EncodeStream, "DecodeStream": DecodeStream}
METHODS = (*_UNARY, *_STREAMS)

_CODES = {status: grpc.StatusCode[status.name] for status in Status}
# A reply this large may have to wait for the caller to read, so it counts against the budget.
_LARGE_REPLY_BYTES = 64 * KIB
# How long small replies get to leave once a draining worker has nothing else to do.
_LINGER_SECONDS = 1.0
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


class GrpcServer:
    def __init__(self, service: Service, access: Access, max_connection_age: float) -> None:
        self._service, self._access = service, access
        self._streams: set[Stream] = set()
        self._stopping = False
        self._stream_gauge = service.metrics.streams.series(service.worker)
        self._health = health.aio.HealthServicer()
        self._server = grpc.aio.server(options=_options(service.limits, max_connection_age))
        handlers: dict[str, grpc.RpcMethodHandler[Any, Any]] = {
            **{
                name: grpc.unary_unary_rpc_method_handler(self._unary(name, run))
                for name, run in _UNARY.items()
            },
            **{
                name: grpc.stream_stream_rpc_method_handler(self._stream(name, run))
                for name, run in _STREAMS.items()
            },
        }
        self._server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(SERVICE, handlers)])
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        reflection.enable_server_reflection(
            [SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME], self._server
        )

    async def start(self, addresses: Sequence[str]) -> None:
        await self.set_serving(False)
        for address in addresses:
            if self._access.tls is None:
                self._server.add_insecure_port(address)
            else:
                self._server.add_secure_port(address, self._access.tls.grpc_credentials())
        await self._server.start()

    async def set_serving(self, serving: bool) -> None:
        states = health_pb2.HealthCheckResponse
        for name in ("", SERVICE):
            await self._health.set(name, states.SERVING if serving else states.NOT_SERVING)

    async def stop(self, grace: float) -> None:
        """Takes no new calls, and gives accepted ones up to `grace` seconds."""
        stopping = asyncio.create_task(self._server.stop(grace))
        # Clients must hear that the connection is closing first, or they reopen their streams on it.
        await asyncio.wait([stopping], timeout=0.05)
        self._stopping = True
        for stream in self._streams:
            stream.drain()
        # Health watchers never end by themselves, and are not worth the whole grace period.
        while not stopping.done():
            idle = not self._service.budget.held
            await asyncio.wait([stopping], timeout=_LINGER_SECONDS)
            if idle and not self._service.budget.held:
                await self._server.stop(0)

    def _unary(self, name: str, method: UnaryMethod) -> Callable[[bytes, Context], Awaitable[bytes]]:
        service, budget, calls = self._service, self._service.budget, self._service.calls
        # Reading the headers costs more than encoding a short text, so it waits for a reason.
        needs_headers = self._access.token is not None or calls.log_every_request

        async def handle(data: bytes, context: Context) -> bytes:
            call = Call(name, len(data))
            try:
                if needs_headers:
                    self._authorize(call, context)
                service.check_size(call.size)
                reply = await method(service, call, data)
            except BaseException as error:
                _read_headers(call, context)
                calls.end(call, status_of(error))
                _set_status(context, error)
                return b""
            if (size := len(reply)) >= _LARGE_REPLY_BYTES:
                budget.hold(size)
                context.add_done_callback(lambda _: budget.release(size))  # type: ignore[arg-type]
            calls.end(call, Status.OK)
            return reply

        return handle

    def _stream(self, name: str, kind: type[Stream]) -> Callable[[object, Context], Awaitable[None]]:
        async def handle(_requests: object, context: Context) -> None:
            opening = Call(name)
            try:
                self._admit_stream(opening, context)
            except RequestError as error:
                self._service.calls.end(opening, error.status)
                _set_status(context, error)
                return
            self._streams.add(stream := kind(self._service, opening, context))
            self._stream_gauge.add()
            try:
                await stream.serve()
            except Exception as error:
                _set_status(context, error)
            finally:
                self._streams.remove(stream)
                self._stream_gauge.add(-1)

        return handle

    def _admit_stream(self, opening: Call, context: Context) -> None:
        self._authorize(opening, context)
        if self._stopping:
            raise Draining("the worker is shutting down; connect again")
        if len(self._streams) >= (limit := self._service.limits.max_streams):
            raise Overloaded(
                f"the worker has {limit} open streams; close some, or raise the server's --max-streams"
            )

    def _authorize(self, call: Call, context: Context) -> None:
        authorization = _read_headers(call, context)
        if self._access.token is not None:
            self._access.token.check(authorization)


def _read_headers(call: Call, context: Context) -> str:
    """Notes the caller's ids for the log, and gives the authorization header."""
    headers: dict[str, Any] = dict(iter(context.invocation_metadata() or ()))
    call.request_id, call.traceparent = headers.get("x-request-id", ""), headers.get("traceparent", "")
    return str(headers.get("authorization", ""))


def _set_status(context: Context, error: BaseException) -> None:
    """Not `context.abort`, whose exception ties the request's bytes into a reference cycle."""
    if isinstance(error, RequestError):
        context.set_code(_CODES[error.status])
        context.set_details(error.detail)
    elif not isinstance(error, Exception):
        raise error
    elif isinstance(error, grpc.aio.BaseError):  # The caller has gone, so there is no status to send.
        raise asyncio.CancelledError from None
    else:
        logger.error("a gRPC method failed", exc_info=error)
        context.set_code(grpc.StatusCode.INTERNAL)
        context.set_details("tokend failed; see the server's log")
    error.__traceback__ = error.__context__ = None
