"""The I/O of the blocking client: grpcio's threaded API. `asyncio_backend` has the same methods."""

import _thread
import math
import queue
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from time import monotonic
from typing import Any, Generic, TypeVar

import grpc

from tokend_client import errors
from tokend_client.channels import Headers
from tokend_client.connections import Connection
from tokend_client.errors import TokendError
from tokend_client.protocol import Call, R, StreamProtocol

P = TypeVar("P", bound=StreamProtocol[Any])


class ThreadBackend:
    library: Any = grpc

    def __init__(self, address: str) -> None:
        self._address = address

    def enter(self) -> None:
        """Any thread may call."""

    def can_stream(self) -> bool:
        """Under gevent, gRPC's streams block every greenlet for good, unless gRPC has been told of it."""
        monkey = sys.modules.get("gevent.monkey")
        if monkey is None or not monkey.is_module_patched("threading"):
            return True
        # gRPC has no public way to ask.
        return bool(getattr(sys.modules.get("grpc._cython.cygrpc"), "g_gevent_activated", True))

    def unary(self, method: Any, request: bytes, now: float, deadline: float, headers: Headers) -> bytes:
        try:
            reply: bytes = method(request, None if deadline == math.inf else deadline - now, headers or None)
        except grpc.RpcError as error:
            raise errors.from_rpc(error, self._address, monotonic() - now) from None
        except ValueError as error:  # gRPC's word for a channel that has been closed meanwhile.
            raise errors.cut_off(self._address, error) from None
        return reply

    def stream(self, protocol: P, connection: Connection, headers: Headers) -> "ThreadStream[P]":
        return ThreadStream(protocol, connection.stream(protocol.method), headers, self._address)

    def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    def spawn(self, work: Callable[..., None], *arguments: object) -> None:
        _start_thread(work, *arguments)

    def spawn_from_finalizer(self, work: Callable[[], None]) -> None:
        """The collector may run on one of gRPC's threads, which closing a channel waits for."""
        _start_thread(work)

    def disconnect(self, connection: Connection) -> None:
        connection.channel.close()

    def join(self) -> None:
        """The threads end by themselves, once their channel is closed."""


class ThreadStream(Generic[P]):
    """Drives a protocol, under one lock."""

    def __init__(self, protocol: P, method: Any, headers: Headers, address: str) -> None:
        self.protocol, self._address = protocol, address
        self._lock = threading.Lock()
        self._wakeups: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._rpc: Any = None
        self._is_closed = False
        # Its own thread opens it: Ctrl-C in the middle of that would leave the channel stuck for good.
        _start_thread(self._run, method, headers)

    def exchange(self, call: Call[R]) -> R:
        call.waiter = waiter = threading.Lock()
        waiter.acquire()
        try:
            with self._lock:
                should_wake = self.protocol.submit(call)
            if should_wake:
                self.wake()
            waiter.acquire(True, -1 if call.deadline == math.inf else max(call.deadline - monotonic(), 0))
            return call.take()
        except BaseException:
            with self._lock:
                self.protocol.withdraw(call)
            self.wake()
            raise

    def wake(self) -> None:
        if self._wakeups.empty():
            self._wakeups.put(None)

    def retire(self) -> None:
        """The calls that it has are still sent and answered."""
        with self._lock:
            self.protocol.ending = True
        self.wake()

    def close(self, error: TokendError) -> None:
        with self._lock:
            self._is_closed = True
            _resume(self.protocol.on_close(error))
        self.wake()
        if self._rpc is not None:
            self._rpc.cancel()

    def _run(self, method: Any, headers: Headers) -> None:
        reason: TokendError = errors.cut_off(self._address, "the stream ended")
        try:
            self._rpc = method(self._outgoing(), metadata=headers)
            for data in () if self._is_closed else self._rpc:
                with self._lock:
                    _resume(self.protocol.on_message(data))
                    if self.protocol.has_backlog():
                        self.wake()
        except grpc.RpcError as error:
            reason = errors.from_rpc(error, self._address)
        except ValueError as error:
            reason = errors.cut_off(self._address, error)
        finally:
            self.close(reason)

    def _outgoing(self) -> Iterator[bytes]:
        while True:
            with self._lock:
                ending = self.protocol.ending
                data = self.protocol.next_message(monotonic())
            if data is not None:
                yield data
            elif ending:
                return
            else:
                self._wakeups.get()


def _start_thread(work: Callable[..., None], *arguments: object) -> None:
    """`Thread.start` waits on a condition, which is unsafe under Ctrl-C and in a finalizer. This does not."""
    thread = threading.Thread(target=work, args=arguments, name="tokend-client", daemon=True)
    _thread.start_new_thread(thread.start, ())


def _resume(calls: Sequence[Call[Any]]) -> None:
    for call in calls:
        call.waiter.release()
