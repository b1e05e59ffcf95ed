"""A worker's HTTP server: uvicorn, on a socket that the supervisor opened."""

import asyncio
import contextlib
import socket
import ssl
from collections.abc import Iterator

import uvicorn

from tokend.scheduling.service import Service
from tokend.transport.access import Access
from tokend.transport.http.app import App


class _EmbeddedServer(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """The worker handles signals."""
        yield


class HttpServer:
    def __init__(
        self, service: Service, access: Access, timeout: float, *, monitor_only: bool = False
    ) -> None:
        """With `monitor_only`, it serves health and metrics alone, without TLS."""
        config = uvicorn.Config(
            App(service, access, monitor_only),
            http="httptools",
            ws="none",
            lifespan="off",
            interface="asgi3",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            date_header=False,
        )
        config.load()
        context: ssl.SSLContext | None = None if monitor_only or access.tls is None else access.tls.context
        config.ssl = context
        self._server = _EmbeddedServer(config)

    async def start(self, listener: socket.socket) -> None:
        self._serving = asyncio.create_task(self._server.serve([listener]))
        while not self._server.started:
            await asyncio.wait([self._serving], timeout=0.002)
            if self._serving.done():
                self._serving.result()

    async def stop(self, grace: float) -> None:
        self._server.should_exit = True
        await asyncio.wait([self._serving], timeout=grace)
