"""One HTTP/1.1 connection: llhttp parses, and replies leave in the order of their requests.

Whenever the next move is the caller's, a deadline runs: to start a request, to finish sending it, and to
read the reply. Each is for the whole of that, against slowloris.
"""

import math
import socket
from collections import deque
from http import HTTPStatus
from time import monotonic
from urllib.parse import unquote

import httptools

from tokend.transport.acceptor import MAX_HEADER_BYTES, MAX_HEADERS, WRITE_BYTES, Acceptor, Connection
from tokend.transport.http.app import App, Exchange
from tokend.transport.http.replies import BadHttp, Reply, error_reply

MAX_PIPELINED = 64
# When a worker stops, how long an idle connection stays open for a request that is already on its way.
_LINGER_SECONDS = 0.25
_STATUS_LINES = {
    int(status): b"HTTP/1.1 %d %b\r\n" % (status, status.phrase.encode()) for status in HTTPStatus
}


class HttpConnection(Connection):
    def __init__(self, app: App, acceptor: Acceptor, accepted: socket.socket) -> None:
        super().__init__(acceptor, accepted)
        self._app = app
        self._parser = httptools.HttpRequestParser(self)
        self._url = b""
        self._headers: list[tuple[bytes, bytes]] = []
        # Bytes since the last that were a body's: headers, trailers or chunk extensions.
        self._framing_bytes = 0
        self._incoming: Exchange | None = None
        self._exchanges: deque[Exchange] = deque()
        # What is left to write of the reply in hand.
        self._rest = memoryview(b"")
        self._is_receiving = self._is_parsing = self._is_last = False

    @property
    def is_serving(self) -> bool:
        return bool(self._exchanges or self._rest or self.is_paused)

    def check_timeouts(self, now: float) -> None:
        if self.waiting_since > now - self.acceptor.timeout:
            return
        if self.is_paused:
            self.service.count_refusal("timeout")
            self.transport.abort()
        elif self._is_receiving:
            advice = (
                f"the request took over {self.acceptor.timeout:g} s; send it faster, or raise --http-timeout"
            )
            if self._incoming is not None and self._incoming.call is not None:
                self._incoming.keep_alive = False
                self._incoming.call.fail(BadHttp(408, advice))
                self.close()
            else:
                self._refuse("timeout", 408, advice)
        else:
            self.close()

    def drain(self, since: float) -> None:
        is_idle = not (self._is_receiving or self.is_serving)
        if is_idle and monotonic() > max(since, self.waiting_since) + _LINGER_SECONDS:
            self.close()

    def connection_lost(self, exc: Exception | None) -> None:
        self._exchanges.clear()
        super().connection_lost(exc)
        # The parser refers back to this object, and buffers should not wait for the collector.
        self._incoming, self._rest = None, memoryview(b"")

    def data_received(self, data: bytes) -> None:
        self._framing_bytes += len(data)
        self._is_parsing = True
        try:
            while rest := self._parse(data):
                data = rest
        except httptools.HttpParserError:
            # Whatever follows a request that ends the connection is ignored.
            if not (self._is_last or (self._exchanges and not self._exchanges[-1].keep_alive)):
                advice = "the request is not valid HTTP/1.1; check the port, and whether it expects TLS"
                self._refuse("protocol", 400, advice)
        self._is_parsing = False
        if self._framing_bytes > MAX_HEADER_BYTES:
            self._refuse_headers()
        self._flush()

    def resume_writing(self) -> None:
        self.is_paused = False
        self._flush()

    # The parser's callbacks.

    def on_message_begin(self) -> None:
        self._url, self._headers, self._is_receiving = b"", [], True
        if not self._exchanges and not self.is_paused:
            self.waiting_since = monotonic()

    def on_url(self, url: bytes) -> None:
        self._url += url

    def on_header(self, name: bytes, value: bytes) -> None:
        self._headers.append((name.lower(), value))
        if len(self._headers) > MAX_HEADERS:
            self._refuse_headers()
            raise _Refused

    def on_headers_complete(self) -> None:
        parser, method = self._parser, self._parser.get_method()
        if self._framing_bytes > MAX_HEADER_BYTES:  # It may count the start of the body too.
            size = len(self._url) + sum(len(name) + len(value) for name, value in self._headers)
            if size > MAX_HEADER_BYTES:
                self._refuse_headers()
                raise _Refused
        if len(self._exchanges) > MAX_PIPELINED:
            self.service.count_refusal("capacity")
            self.transport.abort()
        if method == b"CONNECT" or self._is_last or self.transport.is_closing():
            raise _Refused
        if parser.should_upgrade():
            return
        self._framing_bytes = 0
        headers = dict(self._headers)
        keep_alive = parser.should_keep_alive() and parser.get_http_version() != "1.0"
        exchange = self._incoming = Exchange(self._app, method, _path_of(self._url), keep_alive, self._flush)
        self._exchanges.append(exchange)
        exchange.open(self.caller, headers)
        if b"expect" in headers and exchange.call and len(self._exchanges) == 1 and not self._rest:
            self.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")

    def on_body(self, body: bytes) -> None:
        self._framing_bytes = 0
        if self._incoming is not None:
            self._incoming.on_body(body)

    def on_message_complete(self) -> None:
        if (exchange := self._incoming) is None:
            return
        self._incoming, self._is_receiving = None, False
        if self._exchanges and not self.is_paused:
            self.waiting_since = math.inf
        exchange.on_end()

    def _parse(self, data: bytes) -> bytes:
        """Java's client offers HTTP/2 on every call, and the parser stops at such an offer, before the
        body. This gives the request back without the offer, to be parsed again."""
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserUpgrade as stop:
            start = b"%b %b HTTP/1.1" % (self._parser.get_method(), self._url)
            lines = [b"%b: %b" % header for header in self._headers if header[0] != b"upgrade"]
            self._parser = httptools.HttpRequestParser(self)
            return b"\r\n".join([start, *lines, b"", data[stop.args[0] :]])
        return b""

    def _flush(self) -> None:
        exchanges, transport = self._exchanges, self.transport
        if self._is_parsing or transport.is_closing():
            return
        while not self.is_paused:
            if self._rest:
                piece, self._rest = self._rest[:WRITE_BYTES], self._rest[WRITE_BYTES:] or memoryview(b"")
                transport.write(piece)
            elif exchanges and exchanges[0].call is None and not self._is_last:
                self._send(exchanges.popleft())
            else:
                break
            if transport.is_closing():
                return
        if self.is_paused or self.caller.unsent:
            waiting = sum([len(each.reply.body) for each in exchanges if each.reply])
            self.caller.set_unsent(waiting + len(self._rest.obj) if self.is_paused else 0)  # type: ignore[arg-type]
        if self.is_paused:
            return
        # Closing on unread bytes would reset the connection, and the caller might never see why.
        if self._is_last and self._incoming is None:
            self.close()
        elif exchanges and exchanges[0].is_received:
            self.waiting_since = math.inf

    def _send(self, exchange: Exchange) -> None:
        reply = exchange.take_reply()
        if exchange.request_id:  # The parser has refused any line break in it.
            reply = reply._replace(headers=(*reply.headers, (b"x-request-id", exchange.request_id)))
        is_draining = self.service.draining or self.acceptor.is_stopping
        self._is_last = is_draining or not (exchange.keep_alive and exchange.is_received)
        self.waiting_since = monotonic()
        head = _head(reply, self._is_last)
        if exchange.method == b"HEAD":
            self.transport.write(head)
        elif len(reply.body) <= WRITE_BYTES:
            self.transport.writelines((head, reply.body))
        else:
            self._rest = memoryview(reply.body)
            self.transport.write(head)

    def _refuse_headers(self) -> None:
        advice = f"the headers are over {MAX_HEADER_BYTES} bytes or {MAX_HEADERS} lines; send fewer"
        self._refuse("protocol", 431, advice)

    def _refuse(self, reason: str, status: int, message: str) -> None:
        """Ends the connection, with a reply unless that could be taken for another request's."""
        if self.transport.is_closing():
            return
        self.service.count_refusal(reason)
        if not (self._is_last or self._rest or any(each.is_received for each in self._exchanges)):
            reply = error_reply(BadHttp(status, message))
            self.transport.write(_head(reply, is_last=True) + reply.body)
        self.close()


def _path_of(url: bytes) -> str:
    if not url.startswith(b"/"):  # A proxy may send the whole URL.
        url = httptools.parse_url(url).path or b"/"
    path = url.partition(b"?")[0].decode("latin-1")
    return unquote(path) if "%" in path else path


def _head(reply: Reply, is_last: bool) -> bytes:
    return b"%bcontent-type: %b\r\ncontent-length: %d\r\n%b%b\r\n" % (
        _STATUS_LINES.get(reply.status) or b"HTTP/1.1 %d Error\r\n" % reply.status,
        reply.content_type,
        len(reply.body),
        b"".join([b"%b: %b\r\n" % header for header in reply.headers]) if reply.headers else b"",
        b"connection: close\r\n" if is_last else b"",
    )


class _Refused(Exception):
    """Raised in a callback, it stops the parser."""
