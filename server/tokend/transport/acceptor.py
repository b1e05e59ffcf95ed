"""Accepts connections and bounds them, for HTTP/1.1 and gRPC alike: their number, TLS, timeouts and drain."""

import asyncio
import contextlib
import resource
import socket
import ssl
from abc import ABC, abstractmethod
from collections.abc import Callable
from time import monotonic
from typing import cast

from tokend.scheduling.call import Caller
from tokend.scheduling.limits import KIB
from tokend.scheduling.service import Service

MAX_CONNECTIONS = 4096
MAX_HEADER_BYTES = 64 * KIB
MAX_HEADERS = 256
# What goes to a transport at once. It takes no more until the peer has read most of it.
WRITE_BYTES = 256 * KIB
# A peer that reads as fast as it is written to never pauses the transport, and must not keep the loop.
WRITES_PER_TURN = 8
# At capacity, a peer that has kept the worker waiting this long may lose its connection.
_STALLED_SECONDS = 0.5
_ACCEPT_PAUSE_SECONDS = 0.1
_A_YEAR = 365 * 86400


class Connection(asyncio.Protocol, ABC):
    transport: asyncio.Transport
    caller: Caller

    def __init__(self, acceptor: "Acceptor", accepted: socket.socket) -> None:
        self.acceptor, self.service = acceptor, acceptor.service
        self._socket = accepted
        self.is_paused = False
        # Since when the next move has been the peer's; infinite while it is the server's.
        self.waiting_since = monotonic()

    @property
    @abstractmethod
    def is_serving(self) -> bool: ...

    @abstractmethod
    def check_timeouts(self, now: float) -> None:
        """Called every second, or more often: one timer for all costs less than several for each request."""

    @abstractmethod
    def drain(self, since: float) -> None:
        """Called over and over while the worker stops. It closes once it has nothing left to finish."""

    def close(self) -> None:
        """What has been written is still sent."""
        self.waiting_since = min(self.waiting_since, monotonic())
        if not self.transport.is_closing():
            self.transport.close()
        if self.acceptor.tls:  # Or TLS would wait for a close_notify that an idle peer never sends.
            with contextlib.suppress(OSError):
                self._socket.shutdown(socket.SHUT_RD)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self.transport.set_write_buffer_limits(64 * KIB)
        self.caller = Caller(self.service.admission)
        if self.acceptor.tls:
            self.caller.certificate = transport.get_extra_info("ssl_object").getpeercert(True)
        self.acceptor.connections.add(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self.acceptor.connections.discard(self)
        self.caller.close()

    def pause_writing(self) -> None:
        self.is_paused = True


class Acceptor:
    def __init__(
        self,
        service: Service,
        connect: Callable[["Acceptor", socket.socket], Connection],
        tls: ssl.SSLContext | None,
        timeout: float,
        share: float = 1,
    ) -> None:
        """A timeout of 0 is none. `share` scales the number of connections."""
        self.service, self.tls, self.timeout = service, tls, timeout or _A_YEAR
        self.connections: set[Connection] = set()
        self.is_stopping = False
        self._connect = connect
        self._opening: dict[Connection, asyncio.Task[None]] = {}
        self._listeners: list[socket.socket] = []
        # Each protocol has half of the descriptors.
        self._capacity = share * min(MAX_CONNECTIONS, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2)
        self._loop = asyncio.get_running_loop()
        self._sweeper = asyncio.create_task(self._sweep())

    def listen(self, listener: socket.socket) -> None:
        listener.setblocking(False)
        self._listeners.append(listener)
        self._resume(listener)

    async def stop(self, grace: float) -> None:
        """Takes no new connections, and gives accepted requests up to `grace` seconds."""
        started, self.is_stopping = monotonic(), True
        for listener in self._listeners:
            self._loop.remove_reader(listener.fileno())
            # Nobody else may be there to answer those that have already connected.
            while self._count() < self._capacity and self._accept(listener):
                pass
            listener.close()
        while self._count() and monotonic() < started + grace:
            for connection in list(self.connections):
                connection.drain(started)
            await asyncio.sleep(0.01)
        self._sweeper.cancel()
        for connection in [*self._opening, *self.connections]:
            self._drop(connection)

    def _count(self) -> int:
        return len(self.connections) + len(self._opening)

    def _resume(self, listener: socket.socket) -> None:
        if not self.is_stopping:
            self._loop.add_reader(listener.fileno(), self._accept, listener)

    def _accept(self, listener: socket.socket) -> bool:
        """One for each turn of the loop, so that the least busy worker gets the most."""
        if self._count() >= self._capacity and not self._make_room():
            return self._pause(listener)
        try:
            accepted, _ = listener.accept()
        except (BlockingIOError, ConnectionAbortedError):
            return False
        except OSError:  # Out of descriptors or memory.
            return self._pause(listener)
        connection = self._connect(self, accepted)
        self._opening[connection] = asyncio.create_task(self._open(connection, accepted))
        return True

    def _pause(self, listener: socket.socket) -> bool:
        """New connections wait in the kernel's queue, where another worker may find them."""
        self._loop.remove_reader(listener.fileno())
        self._loop.call_later(_ACCEPT_PAUSE_SECONDS, self._resume, listener)
        return False

    def _make_room(self) -> bool:
        """Drops a connection whose peer is idle, or else one that is slow, so that probes still get in."""
        since = monotonic() - _STALLED_SECONDS
        stalled = [each for each in (*self._opening, *self.connections) if each.waiting_since < since]
        if stalled:
            self.service.count_refusal("capacity")
            self._drop(min(stalled, key=lambda each: (each.is_serving, each.waiting_since)))
        return bool(stalled)

    def _drop(self, connection: Connection) -> None:
        if connection in self._opening:
            self._opening.pop(connection).cancel()
        else:
            connection.transport.abort()

    async def _open(self, connection: Connection, accepted: socket.socket) -> None:
        timeout = self.timeout if self.tls else None
        try:
            await self._loop.connect_accepted_socket(
                lambda: connection,
                accepted,
                ssl=self.tls,
                ssl_handshake_timeout=timeout,
                ssl_shutdown_timeout=timeout,
            )
        except OSError:
            self.service.count_refusal("handshake")
        finally:
            self._opening.pop(connection, None)

    async def _sweep(self) -> None:
        while True:
            await asyncio.sleep(min(1.0, self.timeout / 4))
            now = monotonic()
            for connection in list(self.connections):
                if not connection.transport.is_closing():
                    connection.check_timeouts(now)
                elif connection.waiting_since < now - self.timeout:
                    connection.transport.abort()
