"""More cancellations than a gRPC library could send in the time, written as raw HTTP/2 frames."""

import socket
import struct

from harness.server import Server
from loadtest.faults import probes
from loadtest.faults.trial import MIB, Trial
from tokend_client.proto import wire_pb2 as wire

_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
_DATA, _HEADERS, _RESET, _SETTINGS, _PING = 0, 1, 3, 4, 6
_END_STREAM, _ACK, _END_HEADERS, _CANCEL = 1, 1, 4, 8
_FIELDS = {
    b":method": b"POST",
    b":scheme": b"http",
    b":path": b"/tokend.v1.Tokenizer/Encode",
    b":authority": b"tokend",
    b"content-type": b"application/grpc",
    b"te": b"trailers",
    b"grpc-timeout": b"60S",
}
# HPACK's literal form, with no table.
_HEADER_BLOCK = b"".join(
    b"\0%c%b%c%b" % (len(name), name, len(value), value) for name, value in _FIELDS.items()
)
_WAVE = 100


def million_cancels(trial: Trial) -> None:
    """A million unary calls are cancelled on one connection: before their message, within it, or queued."""
    wanted = trial.amount(5000, 1_000_000)
    request = wire.EncodeRequest(text=b"the river " * 10).SerializeToString()
    message = struct.pack(">BI", 0, len(request)) + request
    with Server(trial.source, "--grpc-server", "nghttp2") as server:
        host, _, port = server.address.rpartition(":")
        with socket.create_connection((host, int(port)), 60) as peer, peer.makefile("rb") as incoming:
            peer.sendall(_PREFACE + _frame(_SETTINGS, 0, 0, b"") + _frame(_SETTINGS, _ACK, 0, b""))
            for start in range(0, wanted, _WAVE):
                if start == wanted // 5 // _WAVE * _WAVE:
                    warm = probes.heap(server)
                calls = [_cancelled_call(number, message) for number in range(start, start + _WAVE)]
                peer.sendall(b"".join(calls) + _frame(_PING, 0, 0, bytes(8)))
                kind = None
                while kind != _PING:
                    header = incoming.read(9)
                    kind = header[3]
                    incoming.read(int.from_bytes(header[:3]))
            growth = probes.heap(server) - warm
        trial.count("Calls counted", server.metric("tokend_requests_total"), least=wanted)
        trial.count(
            "Counted as cancelled",
            server.metric("tokend_requests_total", status="CANCELLED"),
            least=0.99 * wanted,
        )
        trial.measure("Growth in the server's memory after the first fifth", growth / MIB, "MiB", most=1)
        probes.require_nothing_held(trial, server)
        probes.require_unharmed(trial, server)


def _cancelled_call(number: int, message: bytes) -> bytes:
    stream = 2 * number + 1
    body = (b"", _frame(_DATA, 0, stream, message[:20]), _frame(_DATA, _END_STREAM, stream, message))
    opening = _frame(_HEADERS, _END_HEADERS, stream, _HEADER_BLOCK)
    return opening + body[number % 3] + _frame(_RESET, 0, stream, _CANCEL.to_bytes(4))


def _frame(kind: int, flags: int, stream: int, payload: bytes) -> bytes:
    return len(payload).to_bytes(3) + struct.pack(">BBI", kind, flags, stream) + payload
