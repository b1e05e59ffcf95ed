"""More cancellations than a gRPC library could send in the time, written as raw HTTP/2 frames."""

from contextlib import closing

from harness.server import Server
from loadtest.faults import probes
from loadtest.faults.frames import DATA, END_STREAM, RESET, RawPeer, frame, message_prefix, opening
from loadtest.faults.plain_clients import SERVICE
from loadtest.faults.trial import MIB, Trial
from tokend_client.proto import wire_pb2 as wire

_CANCEL = 8
_WAVE = 100


def million_cancels(trial: Trial) -> None:
    """A million unary calls are cancelled on one connection: before their message, within it, or queued."""
    wanted = trial.amount(5000, 1_000_000)
    request = wire.EncodeRequest(text=b"the river " * 10).SerializeToString()
    message = message_prefix(len(request)) + request
    # Otherwise a whole message would be answered at once, and never be queued.
    with Server(trial.source, "--grpc-server", "nghttp2", "--inline-bytes", 0) as server:
        with closing(RawPeer(server.address)) as peer:
            for start in range(0, wanted, _WAVE):
                if start == wanted // 5 // _WAVE * _WAVE:
                    warm = probes.heap(server)
                calls = [_cancelled_call(number, message) for number in range(start, start + _WAVE)]
                peer.send(b"".join(calls))
            growth = probes.heap(server) - warm
        trial.count("Calls counted", server.metric("tokend_requests_total"), least=wanted)
        trial.count(
            "Counted as cancelled",
            server.metric("tokend_requests_total", status="CANCELLED"),
            least=0.99 * wanted,
        )
        trial.count("Growth in the server's memory after the first fifth", growth / MIB, "MiB", most=1)
        probes.require_nothing_held(trial, server)
        probes.require_unharmed(trial, server)


def _cancelled_call(number: int, message: bytes) -> bytes:
    stream = 2 * number + 1
    body = (b"", frame(DATA, 0, stream, message[:20]), frame(DATA, END_STREAM, stream, message))
    return (
        opening(stream, SERVICE + "Encode") + body[number % 3] + frame(RESET, 0, stream, _CANCEL.to_bytes(4))
    )
