"""Raw HTTP/2, for what no gRPC library would send."""

import functools
import struct
from collections import Counter

from loadtest.faults.plain_clients import open_socket

DATA, HEADERS, RESET, SETTINGS, PING, _WINDOW_UPDATE = 0, 1, 3, 4, 6, 8
END_STREAM = _ACK = 1
_END_HEADERS = _INITIAL_WINDOW_SIZE = 4
_DEFAULT_WINDOW, _FRAME_BYTES = 65_535, 16_384
# Round trips that bring no window, after which the server is taken to have stopped reading.
_PATIENCE = 10
_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"


def frame(kind: int, flags: int, stream: int, payload: bytes) -> bytes:
    return len(payload).to_bytes(3) + struct.pack(">BBI", kind, flags, stream) + payload


def message_prefix(length: int) -> bytes:
    return struct.pack(">BI", 0, length)


@functools.cache
def _header_block(path: str) -> bytes:
    """HPACK's literal form, with no table."""
    fields = {
        b":method": b"POST",
        b":scheme": b"http",
        b":path": path.encode(),
        b":authority": b"tokend",
        b"content-type": b"application/grpc",
        b"te": b"trailers",
        b"grpc-timeout": b"60S",
    }
    return b"".join(b"\0%c%b%c%b" % (len(name), name, len(value), value) for name, value in fields.items())


def opening(stream: int, path: str) -> bytes:
    return frame(HEADERS, _END_HEADERS, stream, _header_block(path))


class RawPeer:
    def __init__(self, address: str) -> None:
        self._socket = open_socket(address)
        self._incoming = self._socket.makefile("rb")
        self._initial_window = _DEFAULT_WINDOW
        # By stream, with 0 for the connection: what the server has granted, less what has been uploaded.
        self._credit: Counter[int] = Counter()
        self.send(_PREFACE + frame(SETTINGS, 0, 0, b""))

    def send(self, frames: bytes) -> None:
        """Returns once the server has read them, and raises ConnectionError if it hangs up first."""
        self._socket.sendall(frames + frame(PING, 0, 0, bytes(8)))
        while len(header := self._incoming.read(9)) == 9:
            kind, is_ack = header[3], header[4] & _ACK
            payload = self._incoming.read(int.from_bytes(header[:3]))
            if kind == PING and is_ack:
                return
            if kind == _WINDOW_UPDATE:
                self._credit[int.from_bytes(header[5:])] += int.from_bytes(payload)
            if kind == SETTINGS:
                settings = dict(struct.iter_unpack(">HI", payload))
                self._initial_window = settings.get(_INITIAL_WINDOW_SIZE, self._initial_window)
            if kind in (PING, SETTINGS) and not is_ack:
                self._socket.sendall(frame(kind, _ACK, 0, payload if kind == PING else b""))
        raise ConnectionError("the server hung up")

    def upload(self, stream: int, data: bytes) -> None:
        """As much of it as flow control allows."""
        rest, refusals = memoryview(data), 0
        while rest and refusals < _PATIENCE:
            window = min(self._initial_window + self._credit[stream], _DEFAULT_WINDOW + self._credit[0])
            part, rest = rest[: max(window, 0)], rest[max(window, 0) :]
            self._credit.subtract({0: len(part), stream: len(part)})
            starts = range(0, len(part), _FRAME_BYTES)
            self.send(b"".join(frame(DATA, 0, stream, bytes(part[at : at + _FRAME_BYTES])) for at in starts))
            refusals = 0 if part else refusals + 1

    def close(self) -> None:
        self._incoming.close()
        self._socket.close()
