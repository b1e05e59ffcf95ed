"""One HTTP/2 connection. This is the only file that knows the binding to libnghttp2, which is young."""

import contextlib
import math
import socket
from time import monotonic
from typing import TYPE_CHECKING, Any

import ngh2
from ngh2 import DataReceived, ErrorCode, RequestReceived, Setting, StreamClosed

from tokend.errors import Expired
from tokend.scheduling.limits import KIB, MIB
from tokend.transport.acceptor import MAX_HEADER_BYTES, MAX_HEADERS, WRITE_BYTES, Acceptor, Connection
from tokend.transport.rpc.http2 import framing
from tokend.transport.rpc.http2.framing import PREFIX, Fields
from tokend.transport.rpc.http2.rpc import Rpc

if TYPE_CHECKING:
    from tokend.transport.rpc.http2.server import Http2Server

# Calls that are open at once, on one connection and on all of a worker's together.
MAX_CALLS = 16384
_CALLS_PER_TURN, _PARSE_BYTES = 128, 32 * KIB
# What a call may send before any of it is admitted. Most prompts then need no round trip.
_STREAM_WINDOW = 256 * KIB
_CONFIGURATION = ngh2.Configuration(
    auto_window_update=False,
    max_inbound_header_list_size=MAX_HEADER_BYTES,
    max_inbound_header_count=MAX_HEADERS,
    # An honest client may cancel every call. A cancelled call costs less than an answered one, and frees all.
    stream_reset_rate_limit=(1 << 40, 1 << 40),
    glitch_rate_limit=(1 << 40, 1 << 40),
)
_SETTINGS = {
    Setting.MAX_CONCURRENT_STREAMS: MAX_CALLS,
    Setting.INITIAL_WINDOW_SIZE: _STREAM_WINDOW,
    Setting.MAX_HEADER_LIST_SIZE: MAX_HEADER_BYTES,
}
# Back-pressure is for each call, so that one which waits holds up no other.
_CONNECTION_WINDOW = 1 << 30
# A peer that is silent this long is pinged, and loses its connection if it then stays silent.
_KEEPALIVE_SECONDS, _KEEPALIVE_TIMEOUT = 30.0, 20.0
# Calls that a peer began before it saw the first GOAWAY have arrived once it answers this ping, or by then.
_GOAWAY_PING, _GOAWAY_SECONDS = b"goodbye!", 1.0
# After the last reply, the socket stays open until its peer closes it, or is silent this long.
_LINGER_SECONDS = 1.0


class Http2Connection(Connection):
    def __init__(self, server: "Http2Server", acceptor: Acceptor, accepted: socket.socket) -> None:
        super().__init__(acceptor, accepted)
        self.server = server
        self._h2 = ngh2.Connection(ngh2.Role.SERVER, _CONFIGURATION)
        self._rpcs: dict[int, Rpc] = {}
        self._blocked: set[int] = set()
        self._unparsed = b""
        self._will_flush = self._is_pinged = self._is_greeted = self._is_lingering = False
        self._heard_at = monotonic()
        self._retire_at = self._heard_at + server.connection_age()
        self._goaway_at = math.inf
        self.has_sent_goaway = False

    @property
    def is_serving(self) -> bool:
        return bool(self._rpcs)

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._h2.initiate_connection(_SETTINGS)
        self._h2.set_local_window_size(_CONNECTION_WINDOW)
        self._flush()

    def connection_lost(self, exc: Exception | None) -> None:
        self.server.open_calls -= len(self._rpcs)
        self._rpcs.clear()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._heard_at, self._is_pinged = monotonic(), False
        if self._unparsed:  # TLS can deliver more after a pause.
            self._unparsed += data
        else:
            self._parse(data)

    def pause_writing(self) -> None:
        super().pause_writing()
        self.waiting_since = monotonic()

    def resume_writing(self) -> None:
        self.is_paused = False
        self._flush_soon()

    def acknowledge(self, stream_id: int, size: int) -> None:
        if not self.transport.is_closing():
            self._h2.acknowledge_received_data(size, stream_id)
            if not self._will_flush:
                self._flush_soon()

    def send_reply(self, stream_id: int, headers: Fields, data: bytes) -> None:
        if stream_id in self._rpcs:
            try:
                self._h2.send_response(stream_id, headers)
                self._send_framed(stream_id, data)
                self._h2.send_trailers(stream_id, framing.OK)
            except ngh2.NGH2Error:  # The peer has reset it, in bytes whose events are still to come.
                return
            if not self._will_flush:
                self._flush_soon()

    def send_message(self, stream_id: int, data: bytes, with_headers: bool) -> bool:
        """False if flow control holds some of it back. The call then hears when that is over."""
        with contextlib.suppress(ngh2.NGH2Error):
            if with_headers:
                self._h2.send_response(stream_id, framing.RESPONSE)
            self._send_framed(stream_id, data)
        self._write()
        self._flush_soon()
        if self._h2.queued_body_size(stream_id):
            self._blocked.add(stream_id)
        return stream_id not in self._blocked

    def send_trailers(self, stream_id: int, trailers: Fields) -> None:
        with contextlib.suppress(ngh2.NGH2Error):
            self._h2.send_trailers(stream_id, trailers)
        self._flush_soon()

    def send_only_trailers(self, stream_id: int, fields: Fields) -> None:
        with contextlib.suppress(ngh2.NGH2Error):
            self._h2.send_response(stream_id, fields, end_stream=True)
        self._flush_soon()

    def check_timeouts(self, now: float) -> None:
        if self._is_lingering:
            self.drain(now)
            return
        overdue, silence = now - self.acceptor.timeout, now - self._heard_at
        is_stalled = (self.is_paused or not self._is_greeted) and self.waiting_since < overdue
        if is_stalled or silence > _KEEPALIVE_SECONDS + _KEEPALIVE_TIMEOUT:
            self._abort("timeout")
            return
        if silence > _KEEPALIVE_SECONDS and not self._is_pinged:
            self._is_pinged = True
            self._h2.ping()
        for stream_id, rpc in list(self._rpcs.items()):
            if rpc.waiting_since < overdue:
                self._time_out(stream_id, rpc)
        if now > self._retire_at:
            self.drain(now)
        self._flush_soon()

    def drain(self, since: float) -> None:
        """HTTP/2's graceful shutdown: a warning, a round trip, and then the last call that counts."""
        if self.transport.is_closing():
            return
        if self._is_lingering:
            now = monotonic()
            if now > min(self._heard_at + _LINGER_SECONDS, self.waiting_since + self.acceptor.timeout):
                self.close()
        elif self._goaway_at == math.inf:
            self._goaway_at = monotonic() + _GOAWAY_SECONDS
            self._h2.send_shutdown_notice()
            self._h2.ping(_GOAWAY_PING)
            self._flush_soon()
        elif monotonic() >= self._goaway_at:
            self._send_goaway()

    def _parse(self, data: bytes) -> None:
        """A read can hold thousands of calls. A turn of the loop takes a few, so others get theirs."""
        loop, most = self.service.admission.loop, len(self._rpcs) + _CALLS_PER_TURN
        self._will_flush = True
        for start in range(0, len(data), _PARSE_BYTES):
            if self._is_lingering or self.transport.is_closing():
                return
            if len(self._rpcs) > most:
                self._unparsed = data[start:]
                self.transport.pause_reading()
                break
            try:
                self._h2.receive_data(data[start : start + _PARSE_BYTES])
            except ngh2.NGH2Error:
                self._abort("protocol")
                return
            self._handle_events()
        # After the batch that these events have scheduled, so that one write carries all its replies.
        loop.call_soon(self._flush)
        if self._unparsed:
            loop.call_soon(self._parse_rest)

    def _parse_rest(self) -> None:
        data, self._unparsed = self._unparsed, b""
        self._parse(data)
        if not self._unparsed and not self.transport.is_closing():
            self.transport.resume_reading()

    def _send_goaway(self) -> None:
        if not self.has_sent_goaway:
            self.has_sent_goaway = True
            self._h2.send_goaway()
            self._flush_soon()

    def _time_out(self, stream_id: int, rpc: Rpc) -> None:
        if rpc.is_answered:
            self.service.count_refusal("timeout")
            self._h2.reset_stream(stream_id, ErrorCode.CANCEL)
        else:
            rpc.fail(
                Expired(
                    f"a message took over {self.acceptor.timeout:g} s to send or to read; "
                    "keep up, or raise the server's --http-timeout"
                )
            )

    def _handle_events(self) -> None:
        rpcs, server = self._rpcs, self.server
        event: Any
        for event in self._h2.events():
            kind = type(event)
            if kind is RequestReceived:
                rpcs[event.stream_id] = rpc = server.new_rpc(self, event.stream_id, dict(event.headers))
                if event.end_stream:
                    rpc.on_data(b"", True)
            elif kind is DataReceived:
                rpcs[event.stream_id].on_data(event.data, event.end_stream)
            elif kind is StreamClosed:
                if (closed := rpcs.pop(event.stream_id, None)) is not None:
                    server.open_calls -= 1
                    if closed.call is not None:
                        closed.call.cancel()
            else:
                self._handle_rare(event)
        if not self.is_paused and self._is_greeted and not self.transport.is_closing():
            self.waiting_since = math.inf if rpcs else self._heard_at

    def _handle_rare(self, event: ngh2.Event) -> None:
        match event:
            case ngh2.SettingsReceived():
                self._is_greeted = True
            case ngh2.TrailersReceived(stream_id):
                self._rpcs[stream_id].on_data(b"", True)
            case ngh2.PingAcknowledged(data) if data == _GOAWAY_PING and self._goaway_at < math.inf:
                self._send_goaway()
            case ngh2.ConnectionClosed(ErrorCode.NO_ERROR):
                self._linger()
            case ngh2.ConnectionClosed():
                self.service.count_refusal("protocol")
                self.close()

    def _linger(self) -> None:
        """A window update that met a closed socket would reset it, and destroy the replies still in it."""
        self._is_lingering = True
        self._heard_at = self.waiting_since = monotonic()
        if not self.transport.is_closing():
            self.transport.write(self._h2.data_to_send())
            if self.transport.can_write_eof():
                self.transport.write_eof()

    def _send_framed(self, stream_id: int, data: bytes) -> None:
        prefix = PREFIX.pack(0, len(data))
        if len(data) < 16 * KIB:
            self._h2.send_data(stream_id, prefix + data)
            return
        self._h2.send_data(stream_id, prefix)
        for start in range(0, len(data), MIB):  # In parts, so that what has been sent is freed.
            self._h2.send_data(stream_id, data[start : start + MIB])

    def _flush_soon(self) -> None:
        if not self._will_flush:
            self._will_flush = True
            self.service.admission.loop.call_soon(self._flush)

    def _write(self) -> None:
        transport = self.transport
        while not (self.is_paused or transport.is_closing()) and (data := self._h2.data_to_send(WRITE_BYTES)):
            transport.write(data)
            if len(data) < WRITE_BYTES:
                break

    def _flush(self) -> None:
        self._will_flush = False
        if self._is_lingering or self.transport.is_closing():
            return
        self._write()
        self._handle_events()
        if self.transport.is_closing():
            return
        self.caller.set_unsent(self._h2.queued_body_size())
        if self._blocked:
            for stream_id in [each for each in self._blocked if not self._h2.queued_body_size(each)]:
                self._blocked.remove(stream_id)
                if stream_id in self._rpcs:
                    self._rpcs[stream_id].on_writable()

    def _abort(self, reason: str) -> None:
        self.service.count_refusal(reason)
        self.transport.abort()
