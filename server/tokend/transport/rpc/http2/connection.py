"""One HTTP/2 connection. This is the only file that knows the binding to libnghttp2, which is young."""

import contextlib
import math
import random
import socket
from dataclasses import dataclass
from functools import partial
from itertools import chain
from time import monotonic
from typing import Any, NamedTuple

import ngh2
from ngh2 import DataReceived, ErrorCode, RequestReceived, Setting, StreamClosed

from tokend.errors import Expired, Overloaded
from tokend.scheduling.admission import ENDS_PER_TURN
from tokend.scheduling.bound import Bound, Holding
from tokend.scheduling.call import Call
from tokend.scheduling.limits import KIB, MIB
from tokend.transport.acceptor import (
    MAX_HEADER_BYTES,
    MAX_HEADERS,
    WRITE_BYTES,
    WRITES_PER_TURN,
    Acceptor,
    Connection,
)
from tokend.transport.rpc.http2 import framing
from tokend.transport.rpc.http2.framing import PREFIX, Fields
from tokend.transport.rpc.http2.lenient_headers import BrokenFrames, LenientHeaders
from tokend.transport.rpc.http2.rpc import Rpc, open_rpc
from tokend.transport.rpc.methods import MAX_CALLS, Methods

# Parsing stops for a turn of the loop after this many events, or this many bytes that may need rewriting.
_EVENTS_PER_TURN, _PARSE_BYTES, _LENIENT_BYTES = 256, 32 * KIB, 4 * KIB
_FEW_EVENTS = 4
# HPACK can send large headers in a few bytes, so a connection with many calls open is charged for them.
_CALLS_WITH_FREE_HEADERS, _FREE_HEADER_BYTES = 128, 2 * KIB
# Refusals wait in libnghttp2, uncharged, while their peer does not read.
_MAX_UNREAD_REFUSALS = 4096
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
_NOTHING = memoryview(b"")


class Shared(NamedTuple):
    """What a worker's connections have in common."""

    methods: Methods
    slots: Bound
    # For connections that have not yet made a call with a valid token.
    tokenless_slots: Bound
    max_age: float


@dataclass(slots=True)
class _Unread:
    """A message that its caller has not read in full."""

    holding: Holding
    # What libnghttp2 has yet to be given, and what then follows.
    rest: memoryview
    trailers: Fields | None
    left: int


class Http2Connection(Connection):
    def __init__(self, shared: Shared, acceptor: Acceptor, accepted: socket.socket) -> None:
        super().__init__(acceptor, accepted)
        self._shared, self.methods = shared, shared.methods
        self._h2 = ngh2.Connection(ngh2.Role.SERVER, _CONFIGURATION)
        self._rpcs: dict[int, Rpc] = {}
        # The most calls that have been open at once since the last sweep, so that few calls have to ask.
        self._slots = Holding(shared.tokenless_slots, id(self), self._give_up_slot)
        self._is_trusted = False
        self._unread: dict[int, _Unread] = {}
        # Streams that were answered since the last flush, and those that are over but for their peer's side.
        self._answered: list[int] = []
        self._refused: set[int] = set()
        self._lenient: LenientHeaders | None = LenientHeaders()
        self._events = 0
        self._unparsed = b""
        self._will_flush = self._is_pinged = self._is_greeted = self._is_lingering = False
        self._heard_at = monotonic()
        # With jitter, so that clients which came together do not all leave together.
        self._retire_at = self._heard_at + shared.max_age * random.uniform(0.9, 1.1)
        self._goaway_at = math.inf
        self.has_sent_goaway = False

    @property
    def is_serving(self) -> bool:
        return self._is_trusted and bool(self._rpcs)

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._h2.initiate_connection(_SETTINGS)
        self._h2.set_local_window_size(_CONNECTION_WINDOW)
        self._flush()

    def connection_lost(self, exc: Exception | None) -> None:
        self._slots.free()
        self._rpcs.clear()
        self._unread.clear()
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
                if len(data) > WRITE_BYTES:
                    self._send_in_parts(stream_id, data, framing.OK)
                else:
                    self._h2.send_data(stream_id, PREFIX.pack(0, len(data)) + data)
                    self._h2.send_trailers(stream_id, framing.OK)
                    self._answered.append(stream_id)
            except ngh2.NGH2Error:  # The peer has reset it, in bytes whose events are still to come.
                return
            if not self._will_flush:
                self._flush_soon()

    def send_message(self, stream_id: int, data: bytes, with_headers: bool) -> bool:
        """False if flow control holds some of it back. The call then hears when that is over."""
        with contextlib.suppress(ngh2.NGH2Error):
            if with_headers:
                self._h2.send_response(stream_id, framing.RESPONSE)
            if len(data) > WRITE_BYTES:
                self._send_in_parts(stream_id, data, None)
            else:
                self._h2.send_data(stream_id, PREFIX.pack(0, len(data)) + data)
                self._write()
                self._hold_if_unread(stream_id)
        self._flush_soon()
        return stream_id not in self._unread

    def send_trailers(self, stream_id: int, trailers: Fields) -> None:
        if (unread := self._unread.get(stream_id)) and unread.rest:
            unread.trailers = trailers
            return
        with contextlib.suppress(ngh2.NGH2Error):
            self._h2.send_trailers(stream_id, trailers)
        self._flush_soon()

    def send_only_trailers(self, stream_id: int, fields: Fields) -> None:
        """The call gives up its slot at once, whether or not its peer ever closes the stream."""
        self._rpcs.pop(stream_id, None)
        with contextlib.suppress(ngh2.NGH2Error):
            self._h2.send_response(stream_id, fields, end_stream=True)
            self._refused.add(stream_id)
        if self.is_paused and len(self._refused) > _MAX_UNREAD_REFUSALS:
            self._abort("capacity")
        self._flush_soon()

    def check_timeouts(self, now: float) -> None:
        if self._is_lingering:
            self.drain(now)
            return
        self._slots.resize(len(self._rpcs))
        overdue, silence = now - self.acceptor.timeout, now - self._heard_at
        is_stalled = (self.is_paused or not self._is_greeted) and self.waiting_since < overdue
        if is_stalled or silence > _KEEPALIVE_SECONDS + _KEEPALIVE_TIMEOUT:
            self._abort("timeout")
            return
        if silence > _KEEPALIVE_SECONDS and not self._is_pinged:
            self._is_pinged = True
            self._h2.ping()
        late = [(stream_id, rpc) for stream_id, rpc in self._rpcs.items() if rpc.waiting_since < overdue]
        for stream_id, rpc in late[:ENDS_PER_TURN]:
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
        loop, start = self.service.admission.loop, 0
        self._will_flush = True
        while start < len(data):
            if self._is_lingering or self.transport.is_closing():
                return
            if self._events > _EVENTS_PER_TURN:
                self._unparsed = data[start:]
                self.transport.pause_reading()
                break
            try:
                if self._lenient is None:
                    self._h2.receive_data(data[start : (start := start + _PARSE_BYTES)])
                else:
                    self._h2.receive_data(self._lenient.feed(data[start : (start := start + _LENIENT_BYTES)]))
                    self._events += _EVENTS_PER_TURN // 8
                    if self._lenient.is_needed is False:
                        self._lenient = None
            except (ngh2.NGH2Error, BrokenFrames):
                self._abort("protocol")
                return
            self._handle_events()
        if self.caller.calls or self._unparsed or self._events > _FEW_EVENTS:
            # After the batch that these events have scheduled, so that one write carries all its replies.
            loop.call_soon(self._flush)
        else:
            self._flush()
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
        rpcs, events = self._rpcs, self._h2.events()
        self._events += len(events)
        event: Any
        for event in events:
            kind = type(event)
            if kind is RequestReceived:
                rpc = open_rpc(self, event.stream_id, dict(event.headers))
                if (call := rpc.call) is None:
                    continue
                rpcs[event.stream_id] = rpc
                if (
                    (calls := len(rpcs)) > self._slots.size
                    or calls > _CALLS_WITH_FREE_HEADERS
                    or not self._is_trusted
                ):
                    self._admit(event.stream_id, call, event.headers)
                if event.end_stream:
                    rpc.on_data(b"", True)
            elif kind is DataReceived:
                if event.stream_id in rpcs:
                    rpcs[event.stream_id].on_data(event.data, event.end_stream)
                else:
                    self.acknowledge(event.stream_id, len(event.data))
            elif kind is StreamClosed:
                if (closed := rpcs.pop(event.stream_id, None)) is not None and closed.call is not None:
                    closed.call.cancel()
                if self._refused or self._unread:
                    self._refused.discard(event.stream_id)
                    self._release(event.stream_id)
            else:
                self._handle_rare(event)
        # A connection with no valid token counts as idle, and so gives way to new ones.
        if self._is_trusted and not self.is_paused and not self.transport.is_closing():
            self.waiting_since = math.inf if rpcs else self._heard_at

    def _admit(self, stream_id: int, call: Call, headers: Fields) -> None:
        if call.method and not self._is_trusted:
            self._is_trusted = True
            self._slots.free()
            self._slots = Holding(self._shared.slots, id(self), self._give_up_slot)
        try:
            if len(self._rpcs) > self._slots.size:
                self._slots.reserve(len(self._rpcs) - self._slots.size)
            if len(self._rpcs) > _CALLS_WITH_FREE_HEADERS and call.method:
                size = sum(map(len, chain.from_iterable(headers)))
                if size > _FREE_HEADER_BYTES:
                    call.allocate().reserve(size)
        except Overloaded as error:
            self._evict(stream_id, error)

    def _give_up_slot(self, error: Overloaded) -> None:
        if len(self._rpcs) >= self._slots.size:
            self._evict(next(reversed(self._rpcs)), error)
        self._slots.resize(len(self._rpcs))

    def _evict(self, stream_id: int, error: Overloaded) -> None:
        """Ends a call in any state, and frees what libnghttp2 holds for it."""
        rpc = self._rpcs.pop(stream_id, None)
        if rpc is None or rpc.call is None or not rpc.call.is_counted:
            self.service.count_refusal("capacity")
        if rpc is not None:
            rpc.fail(error)
        if self.transport.is_closing():
            return
        if stream_id not in self._unread and not self._h2.queued_body_size(stream_id):
            self._refused.add(stream_id)
        elif self.is_paused:  # Not even a reset can leave.
            self.transport.abort()
        else:
            with contextlib.suppress(ngh2.NGH2Error):
                self._h2.reset_stream(stream_id, ErrorCode.ENHANCE_YOUR_CALM)
        self._release(stream_id)
        self._flush_soon()

    def _handle_rare(self, event: ngh2.Event) -> None:
        match event:
            case ngh2.SettingsReceived():
                self._is_greeted = True
            case ngh2.TrailersReceived(stream_id) if stream_id in self._rpcs:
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

    def _send_in_parts(self, stream_id: int, data: bytes, trailers: Fields | None) -> None:
        """libnghttp2 copies what it is given, so it gets a part in each turn of the loop."""
        self._h2.send_data(stream_id, PREFIX.pack(0, len(data)))
        self._give_part(stream_id, self._hold(stream_id, memoryview(data), trailers))

    def _give_part(self, stream_id: int, unread: _Unread) -> None:
        part, unread.rest = unread.rest[:MIB], unread.rest[MIB:] or _NOTHING
        with contextlib.suppress(ngh2.NGH2Error):
            self._h2.send_data(stream_id, part)
            if unread.trailers and not unread.rest:
                self._h2.send_trailers(stream_id, unread.trailers)

    def _hold_if_unread(self, stream_id: int) -> None:
        if stream_id in self._rpcs and self._h2.queued_body_size(stream_id):
            self._hold(stream_id, _NOTHING, None)

    def _hold(self, stream_id: int, rest: memoryview, trailers: Fields | None) -> _Unread:
        size = len(rest) + self._h2.queued_body_size(stream_id)
        holding = self.caller.hold_reply(size, partial(self._evict, stream_id))
        holding.transfer(0)
        unread = self._unread[stream_id] = _Unread(holding, rest, trailers, size)
        return unread

    def _release(self, stream_id: int) -> None:
        if unread := self._unread.pop(stream_id, None):
            self.caller.release_reply(unread.holding)

    def _follow_unread(self) -> None:
        parts = 0
        for stream_id, unread in list(self._unread.items()):
            queued = self._h2.queued_body_size(stream_id)
            if (left := queued + len(unread.rest)) < unread.left:
                unread.holding.transfer(unread.left - left)
                unread.left = left
            if not left:
                self._release(stream_id)
                if stream_id in self._rpcs:
                    self._rpcs[stream_id].on_writable()
            elif unread.rest and queued < WRITE_BYTES and parts < WRITES_PER_TURN:
                parts += 1
                self._give_part(stream_id, unread)
                self._flush_soon()

    def _flush_soon(self) -> None:
        if not self._will_flush:
            self._will_flush = True
            self.service.admission.loop.call_soon(self._flush)

    def _write(self) -> bool:
        """Whether all has gone that flow control lets go."""
        transport, writes = self.transport, 0
        while not (self.is_paused or transport.is_closing()):
            if data := self._h2.data_to_send(WRITE_BYTES):
                transport.write(data)
            if len(data) < WRITE_BYTES:
                return True
            if (writes := writes + 1) == WRITES_PER_TURN:
                self._flush_soon()
                break
        return False

    def _flush(self) -> None:
        self._will_flush = False
        if self._is_lingering or self.transport.is_closing():
            return
        # A reset that is queued beside a refusal would overtake it.
        told = list(self._refused) if self._write() and self._refused else ()
        self._handle_events()
        self._events = 0
        if self._is_lingering or self.transport.is_closing():
            return
        for stream_id in told:
            if stream_id in self._refused:
                self._refused.remove(stream_id)
                with contextlib.suppress(ngh2.NGH2Error):
                    self._h2.reset_stream(stream_id, ErrorCode.NO_ERROR)
                self._flush_soon()
        if self._h2.queued_body_size():
            for stream_id in self._answered:
                self._hold_if_unread(stream_id)
        self._answered.clear()
        if self._unread:
            self._follow_unread()

    def _abort(self, reason: str) -> None:
        if not self.transport.is_closing():
            self.service.count_refusal(reason)
            self.transport.abort()
