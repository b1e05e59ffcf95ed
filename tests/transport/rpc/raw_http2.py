"""gRPC frame by frame, on hyper-h2, which shares no code with the server and can be made to misbehave."""

import struct
from dataclasses import dataclass, field
from urllib.parse import unquote

import h2.config
import h2.connection
import h2.events
import h2.settings

from tests.transport.http.calling import connect


def framed(message, flag=0):
    data = message if isinstance(message, bytes) else message.SerializeToString()
    return struct.pack(">BI", flag, len(data)) + data


@dataclass
class Reply:
    headers: dict = field(default_factory=dict)
    body: bytes = b""
    header_blocks: int = 0
    is_ended: bool = False
    reset: int | None = None

    @property
    def status(self):
        return int(self.headers["grpc-status"])

    @property
    def detail(self):
        return unquote(self.headers["grpc-message"], errors="strict")

    @property
    def messages(self):
        found, rest = [], self.body
        while len(rest) >= 5 and len(rest) >= (end := 5 + struct.unpack(">I", rest[1:5])[0]):
            found.append(rest[5:end])
            rest = rest[end:]
        return found


class Peer:
    def __init__(self, address, tls=None, window=1 << 24, reads=True):
        """Unless it `reads`, it never opens its window again."""
        self.socket, self._reads = connect(address, tls), reads
        self.h2 = h2.connection.H2Connection(h2.config.H2Configuration(header_encoding="utf-8"))
        self.replies, self.events, self.is_closed = {}, [], False
        self.h2.initiate_connection()
        self.h2.update_settings({h2.settings.SettingCodes.INITIAL_WINDOW_SIZE: window})
        self.h2.increment_flow_control_window(1 << 30)
        self.sync()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.socket.close()

    def open(self, method, **headers):
        path = method if method.startswith("/") else f"/tokend.v1.Tokenizer/{method}"
        fields = {":method": "POST", ":scheme": "http", ":path": path, ":authority": "test"}
        fields |= {"te": "trailers", "content-type": "application/grpc"}
        fields |= {name.replace("_", "-"): value for name, value in headers.items()}
        stream = self.h2.get_next_available_stream_id()
        self.h2.send_headers(stream, list(fields.items()))
        self.replies[stream] = Reply()
        self.flush()
        return stream

    def send(self, stream, data, end=False):
        """Waits for the window, and stops early if the server has answered."""
        reply = self.replies[stream]
        while data and not reply.is_ended:
            self.wait(lambda: reply.is_ended or self.h2.local_flow_control_window(stream))
            data = data[self.send_some(stream, data, end) :]
            end = end and bool(data)
        if end and reply.reset is None:
            self.h2.end_stream(stream)
        self.flush()

    def send_some(self, stream, data, end=False):
        """As much as one frame and the window allow."""
        if self.replies[stream].reset is not None:
            return len(data)
        size = min(len(data), self.h2.local_flow_control_window(stream), self.h2.max_outbound_frame_size)
        self.h2.send_data(stream, data[:size], end and size == len(data))
        self.flush()
        return size

    def call(self, method, data, **headers):
        self.send(stream := self.open(method, **headers), data, end=True)
        return self.result(stream)

    def result(self, stream):
        self.wait(lambda: self.replies[stream].is_ended)
        return self.replies[stream]

    def sync(self):
        """Returns once the server has seen all that was sent."""
        answered = len(self.seen(h2.events.PingAckReceived))
        self.h2.ping(b"12345678")
        self.wait(lambda: len(self.seen(h2.events.PingAckReceived)) > answered)

    def seen(self, kind):
        return [event for event in self.events if isinstance(event, kind)]

    def flush(self):
        self.socket.sendall(self.h2.data_to_send())

    def wait(self, condition):
        while not condition():
            assert not self.is_closed
            self.flush()
            data = self.socket.recv(1 << 20)
            self.is_closed = not data
            for event in self.h2.receive_data(data):
                self._handle(event)

    def _handle(self, event):
        reply = self.replies.get(getattr(event, "stream_id", 0))
        match event:
            case h2.events.ResponseReceived() | h2.events.TrailersReceived():
                reply.headers |= dict(event.headers)
                reply.header_blocks += 1
            case h2.events.DataReceived():
                reply.body += event.data
                if self._reads:
                    self.h2.acknowledge_received_data(event.flow_controlled_length, event.stream_id)
            case h2.events.StreamEnded():
                reply.is_ended = True
            case h2.events.StreamReset():
                reply.is_ended, reply.reset = True, event.error_code
            case _:
                self.events.append(event)
