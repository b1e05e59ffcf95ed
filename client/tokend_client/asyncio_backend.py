"""The I/O of the asyncio client: `grpc.aio`. `thread_backend` has the same methods."""

import asyncio
import contextlib
import math
from collections.abc import Callable, Coroutine, Sequence
from time import monotonic
from typing import Any, Generic, TypeVar

import grpc

from tokend_client import errors
from tokend_client.channels import Headers
from tokend_client.connections import Connection
from tokend_client.deadlines import Deadlines
from tokend_client.errors import TokendError
from tokend_client.protocol import Call, R, StreamProtocol

P = TypeVar("P", bound=StreamProtocol[Any])
Work = Callable[..., Coroutine[Any, Any, None]]

# gRPC reports the end of cancelled calls from a thread of its own, and gives nothing to wait on. If
# the loop has closed by then, the process's next loop logs a traceback for each.
_SETTLE_SECONDS = 0.02


class AsyncioBackend:
    library: Any = grpc.aio
    deadlines: Deadlines

    def __init__(self, address: str) -> None:
        self.address = address
        self._loop: asyncio.AbstractEventLoop | None = None
        self._tasks: set[asyncio.Task[None]] = set()

    def enter(self) -> None:
        if self._loop is None:
            self._loop = asyncio.get_running_loop()
            self.deadlines = Deadlines(self._loop)
        elif not self._loop.is_running():  # Asking which loop runs would cost a system call.
            raise TokendError("this AsyncClient belongs to another event loop; make one for each loop")

    def can_stream(self) -> bool:
        return True

    async def unary(
        self, method: Any, request: bytes, now: float, deadline: float, headers: Headers
    ) -> bytes:
        timeout = None if deadline == math.inf else deadline - now
        try:
            rpc = method(request, timeout=timeout, metadata=headers or None)
        except grpc.aio.UsageError as error:
            raise errors.cut_off(self.address, error) from None
        try:
            # Unlike `await rpc`, this raises CancelledError only for the task, and not for a closed channel.
            code = await rpc.code()
        except asyncio.CancelledError:
            _cancel_cleanly(rpc)
            raise
        if code is not grpc.StatusCode.OK:
            raise errors.from_code(code, await rpc.details(), self.address, monotonic() - now)
        reply: bytes = await rpc
        return reply

    def stream(self, protocol: P, connection: Connection, headers: Headers) -> "AsyncioStream[P]":
        try:
            return AsyncioStream(protocol, connection.stream(protocol.method)(metadata=headers), self)
        except grpc.aio.UsageError as error:
            raise errors.cut_off(self.address, error) from None

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    def spawn(self, work: Work, *arguments: object) -> asyncio.Task[None]:
        self._tasks.add(task := asyncio.create_task(work(*arguments)))
        task.add_done_callback(self._tasks.discard)
        return task

    def spawn_from_finalizer(self, work: Callable[[], None]) -> None:
        """The collector may run on any thread. A closed loop has already cancelled the streams."""
        if self._loop is not None:
            with contextlib.suppress(RuntimeError):
                self._loop.call_soon_threadsafe(work)

    def disconnect(self, connection: Connection) -> None:
        self.spawn(connection.channel.close)

    async def join(self) -> None:
        loop = asyncio.get_running_loop()
        while tasks := [task for task in self._tasks if task.get_loop() is loop]:
            await asyncio.wait(tasks)
        await asyncio.sleep(_SETTLE_SECONDS)


class AsyncioStream(Generic[P]):
    """Drives a protocol, on the event loop."""

    def __init__(self, protocol: P, rpc: Any, backend: AsyncioBackend) -> None:
        self.protocol, self._rpc = protocol, rpc
        self._address, self._deadlines = backend.address, backend.deadlines
        self._wakeup = asyncio.Event()
        self.wake = self._wakeup.set
        self._connecting = backend.spawn(self._connect)
        backend.spawn(self._send)
        backend.spawn(self._receive)

    async def exchange(self, call: Call[R]) -> R:
        call.waiter = waiter = self._deadlines.watch(call.deadline)
        try:
            if self.protocol.submit(call):
                self.wake()
            await waiter
            return call.take()
        except BaseException:
            self.protocol.withdraw(call)
            self.wake()
            raise
        finally:
            self._deadlines.forget(waiter)

    def retire(self) -> None:
        self.protocol.ending = True
        self.wake()

    def close(self, error: TokendError) -> None:
        _resume(self.protocol.on_close(error))
        self.wake()
        self._connecting.cancel()
        self._rpc.cancel()

    async def _connect(self) -> None:
        """`write` would wait for this too, but for ever if the stream is cancelled before it connects."""
        with contextlib.suppress(grpc.RpcError):
            await self._rpc.wait_for_connection()

    async def _send(self) -> None:
        # Why a write failed is for the receiving side to learn.
        with contextlib.suppress(grpc.RpcError, grpc.aio.BaseError, asyncio.InvalidStateError):
            while True:
                self._wakeup.clear()
                if (data := self.protocol.next_message(monotonic())) is not None:
                    await self._connecting
                    await self._rpc.write(data)
                elif self.protocol.ending:
                    break
                else:
                    await self._wakeup.wait()
            await self._rpc.done_writing()

    async def _receive(self) -> None:
        reason: TokendError = errors.cut_off(self._address, "the stream ended")
        try:
            while isinstance(data := await self._rpc.read(), bytes):
                self._on_message(data)
        except grpc.RpcError as error:
            reason = errors.from_rpc(error, self._address)
        finally:
            self.close(reason)

    def _on_message(self, data: bytes) -> None:
        """Not inline: between messages, a local would keep the last calls' client from being collected."""
        answered = self.protocol.on_message(data)
        if self.protocol.has_backlog():
            self.wake()
        _resume(answered)


def _resume(calls: Sequence[Call[Any]]) -> None:
    for call in calls:
        if not call.waiter.done():
            call.waiter.set_result(None)


def _cancel_cleanly(rpc: Any) -> None:
    """`rpc.cancel()` also stops the task that would free the call's buffers, which grpcio then leaks."""
    if hasattr(rpc, "_cancel"):
        rpc._cancel("the caller cancelled the call")
    else:
        rpc.cancel()
