"""Takes a call to the server: directly or on a shared stream, within its deadline, with retries."""

import contextlib
import math
import threading
from collections.abc import Callable
from time import monotonic

import grpc

from tokend_client import errors, lifetime, retries
from tokend_client.asyncio_backend import AsyncioBackend, AsyncioStream
from tokend_client.channels import Channels, Headers, Tls, header
from tokend_client.connections import DISCOVERY_TIMEOUT, Connection, Connections, Discovery
from tokend_client.decode_protocol import DecodeProtocol, Operation, SequenceState
from tokend_client.encode_protocol import MAX_REQUEST_BYTES, TAGGED_FIELDS, EncodeProtocol, TaggedCall
from tokend_client.errors import DeadlineExceeded, InvalidArgument, TokendError, Unavailable
from tokend_client.proto import wire_pb2 as wire
from tokend_client.protocol import R, Resend
from tokend_client.requests import Requests
from tokend_client.retries import Tries
from tokend_client.tracing import trace_headers
from tokend_client.turns import AsyncioResult, AsyncioTurns

# gRPC takes a far longer timeout for one that has passed.
_FOREVER = 365 * 86400
# How long a call that lost its connection waits for its turn, for one worker to answer, and for the
# replacement of the worker that it last went to.
_TURN_SECONDS, _PING_SECONDS, _REPLACEMENT_SECONDS = 2.0, 1.0, 4.0
_POLL_SECONDS = 0.01


class AsyncDispatcher:
    """It never refers to its client, so a client that is dropped can be collected, and close it."""

    def __init__(
        self,
        address: str,
        requests: Requests,
        *,
        owner: int,
        timeout: float | None,
        max_retries: int,
        token: str | None,
        tls: Tls | None,
        connections: int | None,
        coalesce: bool,
    ) -> None:
        self._requests, self._owner, self._max_retries = requests, owner, max_retries
        self._timeout = math.inf if timeout is None else timeout
        self._tagged_fields = TAGGED_FIELDS if coalesce else {}
        self._headers: Headers = (("authorization", header(f"Bearer {token}", "token")),) if token else ()
        self.backend = AsyncioBackend(address)
        self.connections = Connections(
            Channels(self.backend.library, address, tls),
            connections,
            lambda discovery: self.backend.spawn(self._discover, discovery),
            self.backend.disconnect,
        )
        self._reset()
        lifetime.watch_forks(self)

    def _reset(self) -> None:
        self._decoders: dict[str, AsyncioStream[DecodeProtocol]] = {}
        self._opening = threading.Lock()
        # For second tries after a lost connection, and for last ones.
        self._turns = AsyncioTurns(), AsyncioTurns()
        # One entry for each call in progress; a list because its append and pop are atomic.
        self._in_progress: list[None] = []

    def end_streams(self) -> bool:
        """Before a fork, while no call is in progress. grpc.aio does not survive one anyway."""
        if self.backend.library is not grpc:
            return False
        streams = [*self._decoders.values(), *(each.encoder for each in self.connections.in_use())]
        streams = [stream for stream in streams if stream and not stream.protocol.ending]
        for stream in streams:
            stream.close(Resend("the stream was ended for a fork"))
        return bool(streams)

    def start_afresh(self) -> object:
        """In a forked child. Its sequences reopen from their checkpoints."""
        was_open, inherited = self.connections.is_open, (self._decoders, self.connections.start_afresh())
        self._reset()
        return inherited if was_open else None

    def deadline(self, timeout: float | None) -> float:
        seconds = self._timeout if timeout is None else timeout
        return monotonic() + seconds if seconds < _FOREVER else math.inf

    @lifetime.between_forks
    async def call(self, method: str, request: bytes, timeout: float | None, request_id: str | None) -> bytes:
        """A lone call goes directly, which is quickest. So does a retry."""
        deadline = self.deadline(timeout)
        request_id = header(request_id, "request_id") if request_id else None
        trace = trace_headers()
        headers = (
            (*self._headers, *trace, ("x-request-id", request_id)) if request_id else self._headers + trace
        )
        field = (
            self._tagged_fields.get(method)
            if self._in_progress and len(request) <= MAX_REQUEST_BYTES
            else None
        )
        self.backend.enter()
        self._in_progress.append(None)
        try:
            connection = self.connections.pick(now := monotonic())
            if field and (stream := self._encoder(connection, now)):
                return await stream.exchange(TaggedCall(field, request, deadline, request_id, trace))
            return await self.backend.unary(connection.unary(method), request, now, deadline, headers)
        except retries.RETRIED as error:
            return await self._retry(
                lambda to: self.backend.unary(to.unary(method), request, monotonic(), deadline, headers),
                error,
                deadline,
            )
        finally:
            self._in_progress.pop()

    @lifetime.between_forks
    async def decode(self, operation: Operation) -> list[str]:
        self.backend.enter()
        if operation.is_blocked():
            await self.backend.sleep(0)  # A call that has just been cancelled needs a turn to leave.
            if operation.is_blocked():
                raise InvalidArgument("a decode stream has a call in progress; make one at a time on each")
        model = operation.sequences[0]._model
        try:
            operation.begin()
            try:
                return await self._decoder(model).exchange(operation)
            except retries.RETRIED as error:
                return await self._retry(
                    lambda to: self._decoder(model, to).exchange(operation), error, operation.deadline, model
                )
        except TokendError:
            raise
        except BaseException:
            operation.defer()
            raise
        finally:
            operation.end()

    def release(self, sequence: SequenceState) -> None:
        """Has the server free a sequence, without waiting."""
        if sequence._drop() and not self.connections.refusal and sequence._model in self._decoders:
            self._decoders[sequence._model].wake()

    async def close(self) -> None:
        """Closing a connection ends its calls and streams, whose callers then find the client closed."""
        self.connections.close()
        await self.backend.join()

    def _encoder(self, connection: Connection, now: float) -> AsyncioStream[EncodeProtocol] | None:
        stream: AsyncioStream[EncodeProtocol] | None = connection.encoder
        if (stream is None or stream.protocol.is_expired(now)) and self.backend.can_stream():
            with self._opening:
                if connection.encoder is stream:
                    if stream is not None:
                        stream.retire()
                    connection.encoder = self.backend.stream(EncodeProtocol(now), connection, self._headers)
                stream = connection.encoder
        return stream

    def _decoder(self, model: str, connection: Connection | None = None) -> AsyncioStream[DecodeProtocol]:
        """The model's stream, which opens on `connection` if there is none."""
        stream, now = self._decoders.get(model), monotonic()
        if stream and not (
            stream.protocol.ending or stream.protocol.is_stalled(now) or self.connections.refusal
        ):
            return stream
        connection = connection or self.connections.pick(now)
        if not self.backend.can_stream():
            raise TokendError(
                "under gevent, a decode stream would block the process; call "
                "grpc.experimental.gevent.init_gevent() after monkey-patching, before making the client"
            )
        with self._opening:
            stream = self._decoders.get(model)
            if stream is not None and stream.protocol.is_stalled(now):
                stream.close(Resend("the decode stream stopped answering; check the server's load"))
            if stream is None or stream.protocol.ending:
                protocol = DecodeProtocol(self._owner, *self._requests.choose(model))
                stream = self.backend.stream(protocol, connection, self._headers)
                live = {name: each for name, each in self._decoders.items() if not each.protocol.ending}
                self._decoders = live | {model: stream}
        return stream

    async def _retry(
        self,
        send: Callable[[Connection], AsyncioResult[R]],
        error: TokendError,
        deadline: float,
        stream_model: str | None = None,
    ) -> R:
        """Goes on from a first try that failed with `error`."""
        tries = Tries(self._max_retries)
        while True:
            tries.count(error)
            is_often = isinstance(error, Unavailable) and tries.failures >= retries.PROBE_AFTER_FAILURES
            if (
                is_often
                and stream_model is not None
                and (reason := await self._probe(stream_model, deadline))
            ):
                error, tries.losses = reason, 0  # The stream was refused, and no worker died of it.
            self.connections.check_usable()
            if isinstance(error, Unavailable):
                self.connections.note_failure()
            await self.backend.sleep(tries.delay(error, deadline - monotonic()))
            try:
                if not tries.losses:
                    return await send(self.connections.pick(monotonic()))
                return await self._send_in_turn(send, tries, deadline)
            except retries.RETRIED as again:
                error = again.with_traceback(None)

    async def _send_in_turn(
        self, send: Callable[[Connection], AsyncioResult[R]], tries: Tries, deadline: float
    ) -> R:
        """For a call that may have killed a worker: see `retries`."""
        # Not for long on the second try, since the call whose turn it is may have frozen its worker.
        time_left = deadline - monotonic()
        patience = time_left if tries.is_last else min(_TURN_SECONDS, time_left / 2)
        turns = self._turns[tries.is_last]
        has_turn = await turns.take(min(patience, _FOREVER))
        try:
            return await send(await self._live_connection(tries, deadline))
        finally:
            if has_turn:
                turns.give_back()

    async def _live_connection(self, tries: Tries, deadline: float) -> Connection:
        """One whose worker has just answered. A worker that was already dead or frozen proves nothing."""
        any_will_do_at = monotonic()
        if tries.is_last and tries.worker:
            any_will_do_at += min(_REPLACEMENT_SECONDS, (deadline - any_will_do_at) / 2)
        while (now := monotonic()) < deadline:
            connection, until = self.connections.pick(now), min(deadline, now + _PING_SECONDS)
            try:
                reply = await self.backend.unary(connection.unary("GetInfo"), b"", now, until, self._headers)
                info = wire.GetInfoResponse.FromString(reply)
                if (worker := (info.server_id, info.worker)) == tries.worker or now >= any_will_do_at:
                    tries.worker = worker
                    return connection
            except (DeadlineExceeded, Unavailable) as error:
                if isinstance(error, Unavailable) and now >= any_will_do_at:
                    tries.worker = None
                    raise Unavailable(str(error)) from None  # It is not the call that was lost.
            self.connections.note_failure()  # So that discovery looks for the replacement.
            await self.backend.sleep(max(0, min(_POLL_SECONDS, deadline - monotonic())))
        raise errors.timed_out()

    async def _probe(self, model: str, deadline: float) -> TokendError | None:
        """Some proxies pass on only the reset of a refused stream. A unary call gets the reason."""
        request, now = self._requests.decode((), True, model), monotonic()
        with contextlib.suppress(TokendError):
            try:
                method, deadline = (
                    self.connections.pick(now).unary("Decode"),
                    min(deadline, now + DISCOVERY_TIMEOUT),
                )
                await self.backend.unary(method, request, now, deadline, self._headers)
            except errors.WRONG_SETTINGS as refusal:
                return refusal
        return None

    @lifetime.between_forks
    async def _discover(self, discovery: Discovery) -> None:
        reply = None
        with contextlib.suppress(StopIteration):
            while True:
                method, reply, now = discovery.send(reply).unary("GetInfo"), None, monotonic()
                with contextlib.suppress(TokendError):
                    reply = await self.backend.unary(method, b"", now, now + DISCOVERY_TIMEOUT, self._headers)
