"""Routes HTTP requests."""

from typing import Any

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from tokend.scheduling.service import Service
from tokend.transport.access import Access

# The values of the metrics' method label.
METHODS: tuple[str, ...] = ()


class App:
    def __init__(self, service: Service, access: Access, monitor_only: bool) -> None:
        self._service = service

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        status, body, kind = 404, b"not found\n", "text/plain"
        if scope["path"] == "/metrics":
            status, body, kind = 200, self._service.metrics.render(), CONTENT_TYPE_PLAIN_0_0_4
        elif scope["path"] == "/healthz":
            status, body = 200, b"ok\n"
        elif scope["path"] == "/readyz":
            status, body = (200, b"ready\n") if self._service.ready else (503, b"not ready\n")
        headers = [(b"content-type", kind.encode()), (b"content-length", b"%d" % len(body))]
        await send({"type": "http.response.start", "status": status, "headers": headers})
        await send({"type": "http.response.body", "body": body})
