"""A worker's HTTP server, on a socket that the supervisor opened and that every worker shares.

It accepts connections itself and hands them to uvicorn's protocol. uvicorn's own server could not
count or time those that are still in their TLS handshake.
"""

import asyncio
import contextlib
import resource
import socket
from time import monotonic

from uvicorn import Config
from uvicorn.server import ServerState

from tokend.scheduling.service import Service
from tokend.transport.access import Access
from tokend.transport.http.app import App
from tokend.transport.http.connection import Connection

MAX_CONNECTIONS = 4096
_MONITOR_SHARE = 8
# When a worker stops, how long an idle connection stays open for a request that is already on its way.
_LINGER_SECONDS = 0.25
# At capacity, a caller who has kept the worker waiting this long may lose the connection.
_STALLED_SECONDS = 0.5
_ACCEPT_PAUSE_SECONDS = 0.1
_A_YEAR = 365 * 86400


class HttpServer:
    def __init__(
        self, service: Service, access: Access, timeout: float, *, monitor_only: bool = False
    ) -> None:
        """With `monitor_only`, it serves health and metrics alone, without TLS. A timeout of 0 is none."""
        self._timeout = timeout or _A_YEAR
        self._tls = None if monitor_only or access.tls is None else access.tls.context
        self._config = Config(
            App(service, access, monitor_only),
            http="httptools",
            ws="none",
            lifespan="off",
            interface="asgi3",
            log_config=None,
            access_log=False,
            proxy_headers=False,
        )
        self._config.load()
        self._state = ServerState()
        self._connections: set[Connection] = self._state.connections  # type: ignore[assignment]
        self._opening: dict[Connection, asyncio.Task[None]] = {}
        # Half of the descriptors stay free for gRPC.
        self._capacity = min(MAX_CONNECTIONS, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2)
        if monitor_only:
            self._capacity //= _MONITOR_SHARE
        self._loop = asyncio.get_running_loop()

    async def start(self, listener: socket.socket) -> None:
        listener.setblocking(False)
        self._listener = listener
        self._listen()
        self._sweeper = asyncio.create_task(self._sweep())

    async def stop(self, grace: float) -> None:
        """Takes no new connections, and gives accepted requests up to `grace` seconds."""
        started = monotonic()
        self._state.lame_duck = True
        self._loop.remove_reader(self._listener.fileno())
        # If every worker is stopping, nobody else will answer those that have already connected.
        while self._count() < self._capacity and self._accept():
            pass
        self._listener.close()
        for connection in self._connections:
            connection.retire(within=0)
        while self._count() and monotonic() < started + grace:
            await asyncio.sleep(0.01)
            for connection in list(self._connections):
                if (
                    connection.is_idle
                    and monotonic() > max(started, connection.waiting_since) + _LINGER_SECONDS
                ):
                    connection.close()
        self._sweeper.cancel()
        for connection in [*self._opening, *self._connections]:
            self._drop(connection)

    def _count(self) -> int:
        return len(self._connections) + len(self._opening)

    def _listen(self) -> None:
        if not self._state.lame_duck:
            self._loop.add_reader(self._listener.fileno(), self._accept)

    def _accept(self) -> bool:
        """One for each turn of the loop, so that the least busy worker gets the most."""
        if self._count() >= self._capacity and not self._make_room():
            return self._pause()
        try:
            accepted, _ = self._listener.accept()
        except (BlockingIOError, ConnectionAbortedError):
            return False
        except OSError:  # Out of descriptors or memory.
            return self._pause()
        connection = Connection(self._config, self._state, accepted, self._timeout)
        self._opening[connection] = asyncio.create_task(self._open(connection, accepted))
        return True

    def _pause(self) -> bool:
        """New connections wait in the kernel's queue, where another worker may find them."""
        self._loop.remove_reader(self._listener.fileno())
        self._loop.call_later(_ACCEPT_PAUSE_SECONDS, self._listen)
        return False

    def _make_room(self) -> bool:
        """Drops a connection whose caller is idle, or else one who is slow, so that probes still get in."""
        since = monotonic() - _STALLED_SECONDS
        stalled = [each for each in (*self._opening, *self._connections) if each.waiting_since < since]
        if stalled:
            self._drop(min(stalled, key=lambda each: (each.is_serving, each.waiting_since)))
        return bool(stalled)

    def _drop(self, connection: Connection) -> None:
        if connection in self._opening:
            self._opening.pop(connection).cancel()
        else:
            connection.transport.abort()

    async def _open(self, connection: Connection, accepted: socket.socket) -> None:
        timeout = self._timeout if self._tls else None
        try:
            with contextlib.suppress(OSError):  # A failed handshake is the caller's to report.
                await self._loop.connect_accepted_socket(
                    lambda: connection,
                    accepted,
                    ssl=self._tls,
                    ssl_handshake_timeout=timeout,
                    ssl_shutdown_timeout=timeout,
                )
        finally:
            self._opening.pop(connection, None)

    async def _sweep(self) -> None:
        """One timer for all connections costs less than several for each request."""
        while True:
            await asyncio.sleep(min(1.0, self._timeout / 4))
            overdue = monotonic() - self._timeout
            for connection in [each for each in self._connections if each.waiting_since < overdue]:
                connection.expire()
