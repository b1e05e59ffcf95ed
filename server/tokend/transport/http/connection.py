"""One HTTP connection: uvicorn's protocol, with the bounds that it lacks.

Whenever the next move is the caller's, a clock runs: to start a request, to finish sending it, and
to read the reply. Single bytes do not reset it, so dribbling gains nothing.
"""

import asyncio
import contextlib
import math
import socket
from http import HTTPStatus
from time import monotonic
from typing import Any

import httptools
from uvicorn import Config
from uvicorn.protocols.http.flow_control import FlowControl
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol
from uvicorn.server import ServerState

from tokend.scheduling.limits import KIB
from tokend.transport.http.replies import BadHttp, error_reply

MAX_HEADER_BYTES = 64 * KIB
MAX_HEADERS = 256
MAX_PIPELINED = 64
_WRITE_BUFFER_BYTES = 64 * KIB


class _Flow(FlowControl):
    """uvicorn reads on while pipelined requests wait, and would queue any number of them."""

    waiting: Any

    def resume_reading(self) -> None:
        if not self.waiting:
            super().resume_reading()


class Connection(HttpToolsProtocol):
    def __init__(self, config: Config, state: ServerState, accepted: socket.socket, timeout: float) -> None:
        super().__init__(config, state, {})
        self.app = self._serve
        self._socket, self._timeout = accepted, timeout
        self._task: asyncio.Task[Any] | None = None
        self._receiving = False
        # Bytes since the last that were a body's: headers, trailers or chunk extensions.
        self._framing_bytes = 0
        # Since when the next move has been the caller's; infinite while it is the server's.
        self.waiting_since = monotonic()

    @property
    def is_serving(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete

    @property
    def is_idle(self) -> bool:
        return not (self._receiving or self.is_serving)

    def close(self) -> None:
        """What has been written is still sent."""
        if not self.transport.is_closing():
            self.transport.close()
        if self.scheme == "https":  # Or TLS would wait for a farewell that an idle caller never sends.
            with contextlib.suppress(OSError):
                self._socket.shutdown(socket.SHUT_RD)

    def expire(self) -> None:
        if self.transport.is_closing() or self.flow.write_paused:
            self.transport.abort()
        elif self._receiving:
            self._refuse(
                408, f"the request took over {self._timeout:g} s; send it faster, or raise --http-timeout"
            )
        else:
            self.close()

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        transport.set_write_buffer_limits(_WRITE_BUFFER_BYTES)
        self.flow = flow = _Flow(transport)
        flow.waiting = self.pipeline

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        # Both refer back to this object, and a request's buffers should not wait for the collector.
        self.pipeline.clear()
        self.app = self.config.loaded_app
        if self._task is not None:
            self._task.cancel()  # And with it the job that it awaits.

    def data_received(self, data: bytes) -> None:
        self._framing_bytes += len(data)
        try:
            while rest := self._parse(data):
                data = rest
        except httptools.HttpParserError:
            self._refuse(400, "the request is not valid HTTP/1.1; check the port, and whether it expects TLS")
        if self._framing_bytes > MAX_HEADER_BYTES:
            self._refuse_headers()

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._receiving = True
        if not self.is_serving:
            self.waiting_since = monotonic()

    def on_header(self, name: bytes, value: bytes) -> None:
        super().on_header(name, value)
        if len(self.headers) > MAX_HEADERS:
            self._refuse_headers()
            raise _Refused

    def on_headers_complete(self) -> None:
        if self._framing_bytes > MAX_HEADER_BYTES:  # It may count the start of the body too.
            size = len(self.url) + sum(len(name) + len(value) for name, value in self.headers)
            if size > MAX_HEADER_BYTES:
                self._refuse_headers()
                raise _Refused
        if len(self.pipeline) >= MAX_PIPELINED:
            self.transport.abort()
            raise _Refused
        if self.parser.get_method() == b"CONNECT":
            raise _Refused
        if self.parser.should_upgrade():
            return
        self._framing_bytes = 0
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._framing_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        if self.parser.should_upgrade():
            return
        super().on_message_complete()
        self._receiving = False
        if self.is_serving and not (self.pipeline or self.flow.write_paused):
            self.waiting_since = math.inf
        # Only a connection that is being read shows that its caller has left.
        self.flow.resume_reading()

    def pause_writing(self) -> None:
        super().pause_writing()
        self.waiting_since = min(self.waiting_since, monotonic())

    def on_response_complete(self) -> None:
        self.waiting_since = monotonic()
        super().on_response_complete()
        self._unset_keepalive_if_required()  # The server's sweep does that timer's job.

    def _parse(self, data: bytes) -> bytes:
        """Java's client offers HTTP/2 on every call, and the parser stops at such an offer, before the
        body. This gives the request back without the offer, to be parsed again."""
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserUpgrade as stop:
            start = b"%b %b HTTP/1.1" % (self.parser.get_method(), self.url)
            lines = [b"%b: %b" % header for header in self.headers if header[0] != b"upgrade"]
            self.parser = httptools.HttpRequestParser(self)
            return b"\r\n".join([start, *lines, b"", data[stop.args[0] :]])
        return b""

    async def _serve(self, scope: Any, receive: Any, send: Any) -> None:
        self._task = asyncio.current_task()
        try:
            if not self.transport.is_closing():
                await self.config.loaded_app(scope, receive, send)
                return
        except asyncio.CancelledError:
            pass
        finally:
            self._task = None
        # Or uvicorn would log the missing reply as a fault.
        send.__self__.disconnected = True

    def _refuse_headers(self) -> None:
        self._refuse(431, f"the headers are over {MAX_HEADER_BYTES} bytes or {MAX_HEADERS} lines; send fewer")

    def _refuse(self, status: int, message: str) -> None:
        """Ends the connection, with a reply unless that could be taken for part of another."""
        if self.transport.is_closing():
            return
        answers_another = self.is_serving and (self.cycle.response_started or not self.cycle.more_body)
        if not (answers_another or self.pipeline):
            body = error_reply(BadHttp(status, message)).body
            head = f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\ncontent-type: application/json\r\n"
            self.transport.write(
                f"{head}content-length: {len(body)}\r\nconnection: close\r\n\r\n".encode() + body
            )
        self.waiting_since = min(self.waiting_since, monotonic())
        self.close()


class _Refused(Exception):
    """Raised in a callback, it stops the parser."""
