"""The ASGI application: admits each request, runs its route, and turns errors into replies."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from typing import Any

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from tokend.errors import RequestError, Status, status_of
from tokend.scheduling.calls import Call
from tokend.scheduling.limits import KIB
from tokend.scheduling.service import Service
from tokend.transport.access import Access
from tokend.transport.http import routes
from tokend.transport.http.body import Body, Receive
from tokend.transport.http.replies import TEXT, BadHttp, Reply, error_reply, to_json

logger = logging.getLogger(__name__)

Send = Callable[[dict[str, Any]], Awaitable[None]]

# The values of the metrics' method label.
METHODS = tuple(routes.ROUTES)

# A larger reply goes out in pieces, as the caller reads, and counts against the budget meanwhile.
_PIECE_BYTES = 64 * KIB


class App:
    def __init__(self, service: Service, access: Access, monitor_only: bool) -> None:
        self._service, self._token = service, access.token
        self._routes = {} if monitor_only else routes.ROUTES
        self._open_routes: dict[str, Callable[[], Reply]] = {
            "/metrics": lambda: Reply(service.metrics.render(), 200, CONTENT_TYPE_PLAIN_0_0_4.encode()),
            "/healthz": lambda: Reply(b"ok\n", 200, TEXT),
            "/readyz": self._readiness,
            "/health": self._readiness,
        }

    async def __call__(self, scope: dict[str, Any], receive: Receive, send: Send) -> None:
        path, headers = scope["path"], dict(scope["headers"])
        body = Body(self._service, headers, receive)
        method, route = self._routes.get(path, ("GET", None))
        if route is None and path not in self._open_routes:
            known = ", ".join([*self._routes, *self._open_routes])
            reply = error_reply(BadHttp(404, f"there is no such route; choose from: {known}"))
        elif scope["method"] != method and (scope["method"], method) != ("HEAD", "GET"):
            reply = error_reply(BadHttp(405, f"{path} takes {method}; use that method"))
            reply = reply._replace(headers=((b"allow", method.encode()),))
        elif route is None:
            reply = self._open_routes[path]()
        else:
            reply = await self._call(Call(path), route, headers, body)
        await self._send(reply, body, send)

    def _readiness(self) -> Reply:
        return Reply(b"ready\n", 200, TEXT) if self._service.ready else Reply(b"not ready\n", 503, TEXT)

    async def _call(self, call: Call, route: routes.Route, headers: dict[bytes, bytes], body: Body) -> Reply:
        service = self._service
        call.request_id = headers.get(b"x-request-id", b"").decode("latin-1")
        call.traceparent = headers.get(b"traceparent", b"").decode("latin-1")
        try:
            if self._token is not None:
                self._token.check(headers.get(b"authorization", b"").decode("latin-1"))
            data = await body.read()
            call.size = len(data)
            # The batcher counts the job made from the body, but the body itself lives as long.
            service.budget.hold(call.size)
            try:
                reply = Reply(to_json(await route(service, call, data)))
            finally:
                service.budget.release(call.size)
        except BaseException as error:
            service.calls.end(call, status_of(error))
            if isinstance(error, RequestError):
                # A route's frame may hold the error, and that cycle would keep the body in memory.
                return error_reply(error.with_traceback(None), call.method)
            if not isinstance(error, Exception):
                raise
            logger.error("an HTTP route failed", exc_info=error)
            return error_reply(RequestError("tokend failed; see the server's log"), call.method)
        service.calls.end(call, Status.OK)
        return reply

    async def _send(self, reply: Reply, body: Body, send: Send) -> None:
        size = len(reply.body)
        headers = [(b"content-type", reply.content_type), (b"content-length", b"%d" % size), *reply.headers]
        if body.unread or self._service.draining:
            headers.append((b"connection", b"close"))
        start = {"type": "http.response.start", "status": reply.status, "headers": headers}
        if size <= _PIECE_BYTES and not body.unread:
            await send(start)
            await send({"type": "http.response.body", "body": reply.body})
            return
        self._service.budget.hold(size)
        try:
            await send(start)
            for count, offset in enumerate(range(0, size, _PIECE_BYTES), 1):
                piece = memoryview(reply.body)[offset : offset + _PIECE_BYTES]
                await send({"type": "http.response.body", "body": piece, "more_body": True})
                if count % 16 == 0:  # A quick reader never makes `send` wait.
                    await asyncio.sleep(0)
            # Closing on unread bytes would reset the connection, and the caller might never see why.
            await body.discard()
            await send({"type": "http.response.body"})
        finally:
            self._service.budget.release(size)
