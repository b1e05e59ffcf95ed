"""One HTTP/1.1 connection: llhttp parses, and replies leave in the order of their requests.

Whenever the next move is the caller's, a deadline runs: to start a request, to finish sending it, and to
read the reply. Each is for the whole of that, against slowloris.
"""

import contextlib
import math
import socket
from collections import deque
from email.utils import formatdate
from functools import lru_cache
from http import HTTPStatus
from time import monotonic, time
from urllib.parse import unquote

import httptools

from tokend.errors import Overloaded
from tokend.scheduling.bound import Holding
from tokend.transport.acceptor import (
    MAX_HEADER_BYTES,
    MAX_HEADERS,
    WRITE_BYTES,
    WRITES_PER_TURN,
    Acceptor,
    Connection,
)
from tokend.transport.http.app import METHODS, App, Exchange
from tokend.transport.http.replies import BadHttp, Reply, error_reply

MAX_PIPELINED = 64
# HTTP/1.1 can announce a close only in a reply. So a worker that stops keeps a connection for its next
# request, until it has been idle this long, and in any case for one that may already be on its way.
_IDLE_SECONDS, _LINGER_SECONDS = 10.0, 0.25
# A read with more chunks or requests than this is the connection's last in that turn of the loop.
_PIECES_PER_TURN = 32
# Copying this much costs less than a write of two buffers does.
_JOINED_BYTES = 16 << 10
_PLAIN_PATHS = {path.encode(): path for path in METHODS}
_STATUS_LINES = {
    int(status): b"HTTP/1.1 %d %b\r\n" % (status, status.phrase.encode()) for status in HTTPStatus
}


class HttpConnection(Connection):
    def __init__(self, app: App, acceptor: Acceptor, accepted: socket.socket) -> None:
        super().__init__(acceptor, accepted)
        self._app = app
        # The parser's callback for each chunk of a body, of which one read can hold 40,000.
        self._chunks: list[bytes] = []
        self.on_body = self._chunks.append
        self._pieces = 0
        self._parser = httptools.HttpRequestParser(self)
        self._url = b""
        self._headers: list[tuple[bytes, bytes]] = []
        # Bytes since the last that were a body's: headers, trailers or chunk extensions.
        self._framing_bytes = 0
        self._incoming: Exchange | None = None
        self._exchanges: deque[Exchange] = deque()
        # What is left to write of the reply in hand.
        self._rest = memoryview(b"")
        self._unread: Holding | None = None
        self._is_receiving = self._is_parsing = self._is_last = False
        self._draining_since = math.inf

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
        self._draining_since = since
        is_idle = not (self._is_receiving or self.is_serving)
        closing_at = max(since + _LINGER_SECONDS, self.waiting_since + _IDLE_SECONDS)
        if is_idle and monotonic() > closing_at and not self._has_input():
            self.close()

    def connection_lost(self, exc: Exception | None) -> None:
        self._exchanges.clear()
        super().connection_lost(exc)
        # The parser refers back to this object, and buffers should not wait for the collector.
        self._incoming, self._rest = None, memoryview(b"")

    def data_received(self, data: bytes) -> None:
        self._framing_bytes += len(data)
        if len(data) < WRITE_BYTES // 2:  # The loop reads again at once only after a full buffer.
            self._pieces = 0
        self._is_parsing = True
        try:
            while True:
                try:
                    self._parser.feed_data(data)
                    break
                except httptools.HttpParserUpgrade as stop:
                    data = self._without_upgrade(data[stop.args[0] :])
        except httptools.HttpParserError:
            # Whatever follows a request that ends the connection is ignored.
            if not (self._is_last or (self._exchanges and not self._exchanges[-1].keep_alive)):
                advice = "the request is not valid HTTP/1.1; check the port, and whether it expects TLS"
                self._refuse("protocol", 400, advice)
        if self._chunks:
            self._take_body()
        self._is_parsing = False
        if self._pieces > _PIECES_PER_TURN and not self.transport.is_closing():
            self._pieces = 0
            self.transport.pause_reading()
            self.service.admission.loop.call_soon(self._read_on)
        if self._framing_bytes > MAX_HEADER_BYTES:
            self._refuse_headers()
        # The usual request has only begun, and flushes when it ends.
        if len(self._exchanges) != 1 or self._exchanges[0].call is None or self._is_last or self._rest:
            self._flush()

    def resume_writing(self) -> None:
        self.is_paused = False
        self._flush()

    # The parser's callbacks.

    def on_url(self, url: bytes) -> None:
        """It stands for on_message_begin too, which would be one more call."""
        if self._is_receiving:
            self._url += url
            return
        self._url, self._headers, self._is_receiving = url, [], True
        if not self._exchanges and not self.is_paused:
            self.waiting_since = monotonic()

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
        path = _PLAIN_PATHS.get(self._url)
        if path is None:
            path, headers[b":query"] = _split_url(self._url)
        exchange = self._incoming = Exchange(self._app, self.caller, method, path, headers, self._flush)
        exchange.keep_alive = keep_alive
        self._exchanges.append(exchange)
        if b"expect" in headers and parser.get_http_version() != "1.0":
            is_next = exchange.call and len(self._exchanges) == 1 and not self._rest
            if is_next and headers[b"expect"].strip().lower() == b"100-continue":
                self.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")

    def on_message_complete(self) -> None:
        if self._chunks:
            self._take_body()
        if (exchange := self._incoming) is None:
            return
        self._incoming, self._is_receiving = None, False
        if self._exchanges and not self.is_paused:
            self.waiting_since = math.inf
        exchange.on_end()

    def _take_body(self) -> None:
        self._framing_bytes = 0
        self._pieces += len(self._chunks)
        if self._incoming is not None:
            self._incoming.on_body(b"".join(self._chunks))
        self._chunks.clear()

    def _read_on(self) -> None:
        if not self.transport.is_closing():
            self.transport.resume_reading()

    def _has_input(self) -> bool:
        with contextlib.suppress(OSError):
            return bool(self._socket.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT))
        return False

    def _without_upgrade(self, rest: bytes) -> bytes:
        """Java's client offers HTTP/2 on every call, and the parser stops at such an offer, before the
        body. This gives the request back without the offer, to be parsed again."""
        start = b"%b %b HTTP/1.1" % (self._parser.get_method(), self._url)
        lines = [b"%b: %b" % header for header in self._headers if header[0] != b"upgrade"]
        self._parser, self._is_receiving = httptools.HttpRequestParser(self), False
        return b"\r\n".join([start, *lines, b"", rest])

    def _flush(self) -> None:
        exchanges, transport = self._exchanges, self.transport
        if self._is_parsing or transport.is_closing():
            return
        writes = 0
        while not self.is_paused:
            if self._rest:
                if (writes := writes + 1) > WRITES_PER_TURN:
                    self.service.admission.loop.call_soon(self._flush)
                    break
                self._write_piece()
            elif exchanges and exchanges[0].call is None and not self._is_last:
                self._send(exchanges.popleft())
            else:
                break
            if transport.is_closing():
                return
        for each in exchanges:
            if each.reply is not None and each.unread is None:
                each.unread = self.caller.hold_reply(len(each.reply.body), self._give_way)
        if self.is_paused or self._rest:
            return
        # Closing on unread bytes would reset the connection, and the caller might never see why.
        if self._is_last and self._incoming is None:
            self.close()
        elif exchanges and exchanges[0].is_received:
            self.waiting_since = math.inf

    def _send(self, exchange: Exchange) -> None:
        reply = exchange.reply or self._app.without_route(exchange.method, exchange.path)
        if request_id := exchange.headers.get(
            b"x-request-id"
        ):  # The parser has refused any line break in it.
            reply.headers += ((b"x-request-id", request_id),)
        self._is_last = not (exchange.keep_alive and exchange.is_received)
        if self.service.draining or self.acceptor.is_stopping:
            # Requests that are pipelined behind this one are answered too, unless they never end.
            has_more = self._exchanges or self._is_receiving or self._has_input()
            self._is_last |= not has_more or monotonic() > self._draining_since + _IDLE_SECONDS
        if exchange.unread is not None:
            self.caller.release_reply(exchange.unread)
        self.waiting_since = monotonic()
        head = _head(reply, self._is_last)
        if exchange.method == b"HEAD":
            self.transport.write(head)
        elif len(reply.body) <= _JOINED_BYTES:
            self.transport.write(head + reply.body)
        elif len(reply.body) <= WRITE_BYTES:
            self.transport.writelines((head, reply.body))
        else:
            self._rest = memoryview(reply.body)
            self._unread = self.caller.hold_reply(len(reply.body), self._give_way)
            self._unread.transfer(0)
            self.transport.write(head)

    def _write_piece(self) -> None:
        assert self._unread is not None
        piece, self._rest = self._rest[:WRITE_BYTES], self._rest[WRITE_BYTES:] or memoryview(b"")
        self._unread.transfer(len(piece))
        if not self._rest:
            self.caller.release_reply(self._unread)
            piece = memoryview(bytes(piece))  # Or the transport would keep the whole reply, uncharged.
        self.transport.write(piece)

    def _give_way(self, _: Overloaded) -> None:
        """A reply cannot be taken back, nor left out of the order."""
        if not self.transport.is_closing():
            self.service.count_refusal("capacity")
            self.transport.abort()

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


def _split_url(url: bytes) -> tuple[str, bytes]:
    """The path, with no slash at its end, and the query. A proxy may send the whole URL."""
    url, _, query = url.partition(b"?")
    if not url.startswith(b"/"):
        url = httptools.parse_url(url).path or b"/"
    return unquote(url.decode("latin-1")).rstrip("/"), query


@lru_cache(maxsize=1)
def _date(seconds: float) -> bytes:
    return formatdate(seconds, usegmt=True).encode()


def _head(reply: Reply, is_last: bool) -> bytes:
    return b"%bdate: %b\r\ncontent-type: %b\r\ncontent-length: %d\r\n%b%b\r\n" % (
        _STATUS_LINES.get(reply.status) or b"HTTP/1.1 %d Error\r\n" % reply.status,
        _date(time() // 1),
        reply.content_type,
        len(reply.body),
        b"".join([b"%b: %b\r\n" % header for header in reply.headers]) if reply.headers else b"",
        b"connection: close\r\n" if is_last else b"",
    )


class _Refused(Exception):
    """Raised in a callback, it stops the parser."""
