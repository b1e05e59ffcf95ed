"""Which reply a request gets: a probe's at once, or a route's through a call."""

import asyncio
from collections.abc import Callable

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from tokend.errors import OverLimit, RequestError
from tokend.scheduling.bound import Holding
from tokend.scheduling.call import Call, Caller, Headers
from tokend.scheduling.render import LARGE_BODY_BYTES
from tokend.scheduling.service import Service
from tokend.transport.compression import inflate
from tokend.transport.credentials import BearerToken
from tokend.transport.http.replies import TEXT, BadHttp, Reply, error_reply
from tokend.transport.http.routes import ROUTES, Route, routes_of
from tokend.upstream.engines import Engines

# The values of the metrics' method label.
METHODS = tuple(ROUTES)

_CODINGS = {b"": False, b"identity": False, b"gzip": True, b"x-gzip": True, b"deflate": True}


class App:
    def __init__(
        self, service: Service, engines: Engines, token: BearerToken | None, monitor_only: bool
    ) -> None:
        self.service, self.token, self._engines = service, token, engines
        routes = {} if monitor_only else routes_of(service, engines)
        self.routes = {(ROUTES[path].encode(), path): route for path, route in routes.items()}
        self.routes |= {(b"HEAD", path): route for path, route in routes.items() if ROUTES[path] == "GET"}
        self._methods = {path: ROUTES[path] for path in routes}
        self._probes: dict[str, Callable[[], Reply]] = {
            "/metrics": lambda: Reply(service.metrics.render(), 200, CONTENT_TYPE_PLAIN_0_0_4.encode()),
            "/healthz": lambda: Reply(b"ok\n", 200, TEXT),
            "/readyz": self._readiness,
            "/health": self._readiness,
        }
        self._methods |= dict.fromkeys(self._probes, "GET")

    def without_route(self, method: bytes, path: str) -> Reply:
        if path in self._probes and method in (b"GET", b"HEAD"):
            return self._probes[path]()
        self.service.count_refusal("unknown_method")
        if path not in self._methods:
            return error_reply(
                BadHttp(404, f"there is no such route; choose from: {', '.join(self._methods)}")
            )
        reply = error_reply(BadHttp(405, f"{path} takes {self._methods[path]}; use that method"))
        reply.headers = ((b"allow", self._methods[path].encode()),)
        return reply

    def _readiness(self) -> Reply:
        is_ready = self.service.ready and self._engines.are_known
        return Reply(b"ready\n", 200, TEXT) if is_ready else Reply(b"not ready\n", 503, TEXT)


class Exchange:
    """One request and its reply."""

    __slots__ = (
        "_app", "_length", "_on_reply", "_parts", "_received", "_route", "call", "headers", "is_received",
        "keep_alive", "method", "path", "reply", "unread",
    )  # fmt: skip

    def __init__(
        self,
        app: App,
        caller: Caller,
        method: bytes,
        path: str,
        headers: Headers,
        on_reply: Callable[[], None],
    ) -> None:
        self._app, self._on_reply = app, on_reply
        self._route = app.routes.get((method, path))
        self._parts: list[bytes] = []
        self._length = self._received = 0
        self.method, self.path, self.headers = method, path, headers
        self.call: Call | None = None
        self.reply: Reply | None = None
        # What the reply holds, if it has had to wait for its caller.
        self.unread: Holding | None = None
        self.keep_alive = self.is_received = False
        if self._route is None:
            return
        try:
            if app.token is not None:
                app.token.check(caller, path, headers)
            call = self.call = Call(caller, path, headers, self._respond)
            if b"content-length" in headers:
                self._length = int(headers[b"content-length"].lstrip(b"0").strip() or 0)
                call.expect(self._length)
            if b"content-encoding" in headers and headers[b"content-encoding"].lower() not in _CODINGS:
                raise BadHttp(415, "the Content-Encoding is not supported; use gzip, deflate or none")
        except RequestError as error:
            self._refuse(error)

    def on_body(self, data: bytes) -> None:
        """The budget is charged as bytes arrive: a Content-Length alone must not tie it up."""
        if (call := self.call) is not None:
            self._received += len(data)
            try:
                call.receive(self._received, self._received == self._length)
            except RequestError as error:
                self._refuse(error)
                return
            if len(data) < 256 and self._parts and len(self._parts[-1]) < 4096:
                self._parts[-1] += data  # Or tiny chunks would each cost an object that nothing counts.
            else:
                self._parts.append(data)

    def on_end(self) -> None:
        self.is_received = True
        if self.call is not None and self._route is not None:
            data = b"".join(self._parts)
            self._parts.clear()
            if self._received != self._length:
                self.call.hold(0).end_transfer()
            if len(data) > LARGE_BODY_BYTES or b"content-encoding" in self.headers:
                self.call.run(self._unpack_and_route(self._route, self.call, data))
            else:
                self.call.run(self._route(self._app.service, self.call, data))

    async def _unpack_and_route(self, route: Route, call: Call, data: bytes) -> bytes:
        if _CODINGS[call.headers.get(b"content-encoding", b"").lower()]:
            try:
                data = await inflate(data, lambda size: call.receive(size, True))
            except OverLimit as error:
                raise _too_large(error) from None
        if len(data) > LARGE_BODY_BYTES:
            await asyncio.sleep(0)
        return await route(self._app.service, call, data)

    def _refuse(self, error: RequestError) -> None:
        if self.call is None:
            self._respond(error)
        else:
            self.call.fail(_too_large(error) if isinstance(error, OverLimit) else error)

    def _respond(self, outcome: bytes | RequestError) -> None:
        self.call = None
        self.reply = Reply(outcome) if isinstance(outcome, bytes) else error_reply(outcome, self.path)
        self._parts.clear()
        self._on_reply()


def _too_large(error: OverLimit) -> BadHttp:
    return BadHttp(413, str(error))
