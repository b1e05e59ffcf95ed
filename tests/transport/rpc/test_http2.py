"""tokend's own gRPC server, against gRPC's specification of its use of HTTP/2."""

import contextlib
import gzip
import random
import socket
import ssl
import struct
import zlib

import grpc
import pytest
import trustme
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2
from hyperframe.frame import Frame, GoAwayFrame, PingFrame, WindowUpdateFrame

from tests.raw_grpc import channel, pb
from tests.serving import Server, wait_until
from tests.tokenizer_files import reference
from tests.transport.http.calling import connect, read_to_end, request
from tests.transport.rpc.raw_http2 import Peer, framed

MIB = 1 << 20
LIBRARY = reference("demo")
HELLO = pb.EncodeRequest(text="Hello")
COMPRESSORS = {"gzip": gzip.compress, "deflate": zlib.compress}
INVALID_ARGUMENT, DEADLINE_EXCEEDED, RESOURCE_EXHAUSTED, UNIMPLEMENTED, INTERNAL = 3, 4, 8, 12, 13


@contextlib.contextmanager
def serving(*flags):
    with Server("--grpc-server", "nghttp2", *flags) as server:
        yield server
    assert not [line for line in server.logs if line["level"] == "error"], server.output


@pytest.fixture(scope="module")
def server():
    with serving("--max-request-bytes", "1MiB", "--max-inflight-bytes", "3MiB") as server:
        yield server


@pytest.fixture(scope="module")
def impatient():
    with serving("--http-timeout", 1) as server:
        yield server


@pytest.fixture
def peer(server):
    with Peer(server.address) as peer:
        yield peer
    wait_until(lambda: held(server) == 0)


def held(server):
    return server.metric("tokend_inflight_bytes")


def ids_in(reply):
    assert reply.status == 0, reply.detail
    [message] = reply.messages
    return pb.EncodeResponse.FromString(message).ids


def tagged(tag, text):
    return pb.EncodeStreamRequest(requests=[{"tag": tag, "encode": {"text": text}}])


def answers_in(reply):
    messages = map(pb.EncodeStreamResponse.FromString, reply.messages)
    return {answer.tag: answer.encode.ids for message in messages for answer in message.responses}


def _damage(rng, data):
    position = rng.randrange(min(len(data), rng.choice([5, 12, len(data)])))
    return rng.choice(
        [
            data[:position],
            data[:position] + bytes([data[position] ^ 1 << rng.randrange(8)]) + data[position + 1 :],
            data + rng.randbytes(rng.randrange(1, 12)),
            rng.randbytes(rng.randrange(1, 40)),
        ]
    )


@pytest.mark.parametrize("seed", range(12))
def test_valid_split_and_damaged_messages_side_by_side(server, peer, seed):
    """However the frames fall and interleave, a valid call is exact, and a damaged one ends, alone."""
    rng, frames, expected = random.Random(seed), {}, {}
    for _ in range(40):
        is_stream, encoding = rng.random() < 0.4, rng.choice([None, None, *COMPRESSORS])
        words = [rng.choice([0, 1, 5, 50, 6000]) for _ in range(rng.randrange(1, 4) if is_stream else 1)]
        texts = ["".join(rng.choices(["the ", "€", "river", "🙂"], k=count)) for count in words]
        data = b""
        for tag, text in enumerate(texts):
            message = (tagged(tag, text) if is_stream else pb.EncodeRequest(text=text)).SerializeToString()
            is_compressed = encoding and rng.random() < 0.7
            data += framed(COMPRESSORS[encoding](message), 1) if is_compressed else framed(message)
        headers = {"grpc_encoding": encoding} if encoding else {}
        number = peer.open("EncodeStream" if is_stream else "Encode", **headers)
        if rng.random() < 0.35:
            data = _damage(rng, data)
        else:
            ids = [LIBRARY.encode(text).ids for text in texts]
            expected[number] = dict(enumerate(ids)) if is_stream else ids[0]
        cuts = sorted(rng.randint(0, rng.choice([8, len(data)])) for _ in range(rng.choice([0, 0, 1, 3, 9])))
        frames[number] = [data[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
    while frames:
        number = rng.choice(list(frames))
        peer.send(number, frames[number].pop(0), end=not frames[number])
        if not frames[number]:
            del frames[number]
        if rng.random() < 0.2:
            peer.sync()
    for number in peer.replies:
        reply = peer.result(number)
        assert reply.status == 0 or "see the server's log" not in reply.detail
        if number in expected:
            assert (answers_in if isinstance(expected[number], dict) else ids_in)(reply) == expected[number]
            assert reply.status == 0


@pytest.mark.parametrize("seed", range(10))
def test_damaged_frames_cost_only_their_connection(server, peer, seed):
    rng = random.Random(seed)
    for _ in range(10):
        with Peer(server.address) as vandal:
            vandal.flush = lambda: None
            for _ in range(3):
                vandal.send(vandal.open(rng.choice(["Encode", "EncodeStream"])), framed(HELLO), end=True)
            data = bytearray(vandal.h2.data_to_send())
            for _ in range(rng.randrange(1, 4)):
                data[rng.randrange(len(data))] = rng.randrange(256)
            vandal.socket.sendall(data)
            assert ids_in(peer.call("Encode", framed(HELLO))) == LIBRARY.encode("Hello").ids
    assert server.metric("tokend_worker_restarts_total") == 0


@pytest.mark.parametrize(
    ("name", "data", "headers", "status", "words"),
    [
        ("Encode", b"", {}, UNIMPLEMENTED, "no message"),
        ("Encode", framed(HELLO) * 2, {}, UNIMPLEMENTED, "second message"),
        ("Encode", framed(HELLO)[:-1], {}, INVALID_ARGUMENT, "middle of a message"),
        ("Encode", framed(HELLO, 2), {}, INVALID_ARGUMENT, "prefix"),
        ("Encode", framed(HELLO, 1), {}, INTERNAL, "names no grpc-encoding"),
        ("Encode", framed(HELLO, 1), {"grpc_encoding": "gzip"}, INVALID_ARGUMENT, "gzip"),
        ("Encode", framed(HELLO, 1), {"grpc_encoding": "snappy"}, UNIMPLEMENTED, "use gzip"),
        ("Encode", framed(HELLO), {"grpc_timeout": "1 s"}, INVALID_ARGUMENT, "grpc-timeout"),
        ("Encode", framed(HELLO), {"grpc_timeout": "1n"}, DEADLINE_EXCEEDED, "deadline"),
        ("Encode", framed(pb.EncodeRequest(model="50% é\n")), {}, 5, "'50% é\\n'"),
        ("Encode", framed(gzip.compress(bytes(99 * MIB)), 1), {"grpc_encoding": "gzip"}, 3, "--max-request"),
        ("DecodeStream", struct.pack(">BI", 0, 99 * MIB), {}, INVALID_ARGUMENT, "--max-request-bytes"),
        ("EncodeStream", framed(b"\xff"), {}, INVALID_ARGUMENT, "not a valid"),
    ],
    ids=range(13),
)
def test_a_refusal_is_only_trailers_and_is_counted(server, peer, name, data, headers, status, words):
    labels = {
        "method": name,
        "status": next(code.name for code in grpc.StatusCode if code.value[0] == status),
    }
    counted = server.metric("tokend_requests_total", **labels)
    reply = peer.call(name, data, **headers)
    assert (reply.status, reply.header_blocks, reply.headers[":status"]) == (status, 1, "200")
    assert words in reply.detail and reply.headers["grpc-message"].isascii()
    assert "gzip" in reply.headers["grpc-accept-encoding"]
    assert server.metric("tokend_requests_total", **labels) == counted + 1


def test_what_is_no_call_at_all_is_counted_too(server, peer):
    def counts():
        return [
            server.metric("tokend_refusals_total", reason=each) for each in ("unknown_method", "protocol")
        ]

    unknown, protocol = counts()
    assert peer.call("Tokenize", framed(HELLO)).status == UNIMPLEMENTED
    assert peer.call("Encode", b"{}", content_type="application/json").headers[":status"] == "415"
    with connect(server.address) as plain:
        plain.sendall(request("/tokenize", {"prompt": "a" * 100}))
        read_to_end(plain)
    with Peer(server.address) as verbose:
        verbose.open("Encode", **{f"x{number}": "" for number in range(300)})
        read_to_end(verbose.socket)
    assert counts() == [unknown + 1, protocol + 3]


def test_a_length_is_checked_before_its_body(peer):
    peer.send(too_large := peer.open("Encode"), struct.pack(">BI", 0, MIB + 1))
    assert "--max-request-bytes" in peer.result(too_large).detail


@pytest.mark.parametrize(
    "headers", [{":authority": "/run/tokend.sock"}, {"x-request-id": " a "}, {"x-note": "\t" + "a" * 20_000}]
)
def test_headers_that_only_grpc_allows(server, headers):
    text = "the river " * 10_000
    with Peer(server.address) as peer:
        peer.h2.config.normalize_outbound_headers = False
        for each in (headers, {}, headers):
            reply = peer.call("Encode", framed(pb.EncodeRequest(text=text)), **each)
            assert ids_in(reply) == LIBRARY.encode(text).ids


def test_an_unread_reply_is_held_and_then_dropped(impatient):
    with Peer(impatient.address, window=1000, reads=False) as peer:
        peer.send(unary := peer.open("Encode"), framed(pb.EncodeRequest(text="1" * 200_000)), end=True)
        peer.send(streamed := peer.open("EncodeStream"), framed(tagged(1, "1" * 200_000)))
        wait_until(lambda: held(impatient) > 1_500_000)
        assert peer.result(unary).reset and peer.result(streamed).reset
        wait_until(lambda: held(impatient) == 0)


def test_stalled_peers_time_out_but_idle_ones_stay(impatient):
    with Peer(impatient.address) as peer, connect(impatient.address) as silent:
        idle, no_body = peer.open("EncodeStream"), peer.open("Encode")
        peer.send(half_unary := peer.open("Encode"), framed(HELLO)[:-1])
        peer.send(half_streamed := peer.open("EncodeStream"), framed(tagged(1, "a"))[:-1])
        for stalled in (no_body, half_unary, half_streamed):
            assert "--http-timeout" in peer.result(stalled).detail
        read_to_end(silent)
        peer.send(idle, framed(tagged(1, "a")), end=True)
        assert answers_in(peer.result(idle)) == {1: LIBRARY.encode("a").ids}


def test_a_deadline_ends_a_call_that_its_client_does_not_cancel(peer):
    assert peer.result(peer.open("DecodeStream", grpc_timeout="50m")).status == DEADLINE_EXCEEDED


def test_a_client_may_cancel_any_number_of_calls(server, peer):
    before = server.metric("tokend_requests_total", status="CANCELLED")
    for _ in range(3000):
        peer.h2.reset_stream(peer.open("Encode"))
    assert ids_in(peer.call("Encode", framed(HELLO)))
    assert server.metric("tokend_requests_total", status="CANCELLED") == before + 3000


@pytest.mark.parametrize("version", ["v1", "v1alpha"])
def test_reflection(peer, version):
    asked = [{"list_services": ""}, {"file_containing_symbol": "tokend.v1.Tokenizer"}]
    asked.append({"file_containing_symbol": "tokend.v1.Tokenizer.Encode"})
    data = b"".join(framed(reflection_pb2.ServerReflectionRequest(**each)) for each in asked)
    reply = peer.call(f"/grpc.reflection.{version}.ServerReflection/ServerReflectionInfo", data)
    listed, described, by_method = map(reflection_pb2.ServerReflectionResponse.FromString, reply.messages)
    assert "tokend.v1.Tokenizer" in [each.name for each in listed.list_services_response.service]
    assert b"EncodeChatRequest" in described.file_descriptor_response.file_descriptor_proto[0]
    assert by_method.file_descriptor_response == described.file_descriptor_response
    assert by_method.original_request.file_containing_symbol.endswith(".Encode")


def frames_from(sock):
    """hyper-h2 takes any GOAWAY for the end, so a graceful one is read by hand."""
    with sock.makefile("rb") as incoming:
        while header := incoming.read(9):
            frame, length = Frame.parse_frame_header(memoryview(header))
            frame.parse_body(memoryview(incoming.read(length)))
            yield frame


def test_an_old_connection_gets_two_goaways_and_its_calls_finish():
    with serving("--max-connection-age", 1) as server, Peer(server.address) as peer:
        first, last_calls, body = peer.open("Encode"), [], {}
        for frame in frames_from(peer.socket):
            if isinstance(frame, PingFrame):
                # Begun before the warning was seen, so it must still be served.
                peer.send(late := peer.open("Encode"), framed(HELLO), end=True)
                peer.socket.sendall(PingFrame(0, frame.opaque_data, flags=["ACK"]).serialize())
            elif isinstance(frame, GoAwayFrame):
                last_calls.append(frame.last_stream_id)
                if len(last_calls) == 2:
                    peer.send(first, framed(HELLO), end=True)
            elif frame.type == 0:
                body[frame.stream_id] = pb.EncodeResponse.FromString(frame.data[5:]).ids
        assert last_calls == [2**31 - 1, late]
        assert body == dict.fromkeys([first, late], LIBRARY.encode("Hello").ids)


def test_the_last_reply_survives_what_its_caller_sends_meanwhile():
    text = "the river " * 20_000
    with serving() as server, Peer(server.address) as peer:
        # Most of the reply then waits in the server's socket, where a reset would destroy it.
        peer.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        peer.send(stream := peer.open("Encode"), framed(pb.EncodeRequest(text=text)))
        server.process.terminate()
        frames, body, goaways = frames_from(peer.socket), b"", 0
        while goaways < 2:
            goaways += isinstance(next(frames), GoAwayFrame)
        peer.send(stream, b"", end=True)
        for frame in frames:
            body += frame.data if frame.type == 0 else b""
            peer.socket.sendall(WindowUpdateFrame(0, 1).serialize())
        assert pb.EncodeResponse.FromString(body[5:]).ids == LIBRARY.encode(text).ids


def test_a_health_watch_sees_the_drain_and_does_not_delay_it():
    with Server("--drain-timeout", 100) as server, channel(server.address) as connection:
        stub, states = health_pb2_grpc.HealthStub(connection), health_pb2.HealthCheckResponse
        watch, other = (stub.Watch(health_pb2.HealthCheckRequest(service=name)) for name in ("", "other"))
        assert next(other).status == states.SERVICE_UNKNOWN
        wait_until(lambda: next(watch).status == states.SERVING)
        server.process.terminate()
        assert next(watch).status == states.NOT_SERVING
        assert server.process.wait(30) == 0


def check_burst(peer):
    """More calls in one write than the server parses in a turn of its loop, or reads at once."""
    peer.flush = lambda: None
    texts = {peer.open("Encode"): f"the river {number} " * 12 for number in range(2000)}
    for number, text in texts.items():
        peer.send(number, framed(pb.EncodeRequest(text=text)), end=True)
    del peer.flush
    for number, text in texts.items():
        assert ids_in(peer.result(number)) == LIBRARY.encode(text).ids
    assert ids_in(peer.call("Encode", framed(HELLO))) == LIBRARY.encode("Hello").ids


def test_a_burst_of_calls_is_answered_whole(peer):
    check_burst(peer)


def test_tls_offers_h2(tmp_path):
    authority, tls = trustme.CA(), ssl.create_default_context()
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem := tmp_path / "pem")
    authority.configure_trust(tls)
    tls.set_alpn_protocols(["http/1.1", "h2"])
    with serving("--tls-cert", pem, "--tls-key", pem) as server, Peer(server.address, tls) as peer:
        assert peer.socket.selected_alpn_protocol() == "h2"
        text = "the river " * 200_000
        assert ids_in(peer.call("Encode", framed(pb.EncodeRequest(text=text)))) == LIBRARY.encode(text).ids
        check_burst(peer)
        with connect(server.http, tls) as plain:
            assert plain.selected_alpn_protocol() == "http/1.1"
