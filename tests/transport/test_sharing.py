"""One caller fills a bound, and a polite one beside it is served."""

import contextlib
import struct
import time

import hpack
import pytest
from h2.settings import SettingCodes
from hyperframe.frame import HeadersFrame

from tests.raw_grpc import call as grpc_call
from tests.raw_grpc import pb
from tests.serving import Server, wait_until
from tests.transport.http.calling import call, connect, error_of, read_reply, read_to_end, request
from tests.transport.rpc.raw_http2 import Peer, framed
from tokend.scheduling.bound import STALL_SECONDS
from tokend.transport.rpc.methods import MAX_CALLS

MIB = 1 << 20
RESOURCE_EXHAUSTED, UNAUTHENTICATED = 8, 16
POLITE = "the river " * 3200
KEY = {"x-api-key": "key"}
WATCH, CHECK = "/grpc.health.v1.Health/Watch", "/grpc.health.v1.Health/Check"


@contextlib.contextmanager
def serving(grpc_server):
    flags = ["--max-request-bytes", "1MiB", "--max-inflight-bytes", "3MiB", "--max-streams", 4]
    with Server("--grpc-server", grpc_server, *flags, env={"TOKEND_TOKEN": "key"}) as server:
        yield server
        wait_until(lambda: held(server) == 0 and server.metric("tokend_open_streams") == 0)
    assert not [line for line in server.logs if line["level"] == "error"], server.output


@pytest.fixture(scope="module")
def own():
    with serving("nghttp2") as server:
        yield server


@pytest.fixture(scope="module")
def grpcio():
    with serving("grpcio") as server:
        yield server


@pytest.fixture(params=["own", "grpcio"])
def either(request):
    return request.getfixturevalue(request.param)


def held(server):
    return server.metric("tokend_inflight_bytes")


def assert_polite_is_served(server, text=POLITE):
    count = grpc_call(server, "Encode", pb.EncodeRequest(text=text), metadata=list(KEY.items())).count
    assert call(server.http, "/tokenize", {"prompt": text}, KEY).value["count"] == count > 0


def declare(size):
    return struct.pack(">BI", 0, size)


@pytest.mark.parametrize("method", ["Encode", "EncodeStream"])
def test_a_declared_length_reserves_nothing(own, method):
    with Peer(own.address) as peer:
        for _ in range(4):
            peer.send(peer.open(method, **KEY), declare(MIB) + bytes(100))
        peer.sync()
        assert held(own) == 400
        assert_polite_is_served(own, POLITE * 20)
        assert not any(reply.is_ended for reply in peer.replies.values())


@pytest.mark.parametrize("method", ["Encode", "EncodeStream"])
def test_the_largest_uploader_gives_way(own, method):
    with Peer(own.address) as greedy, Peer(own.address) as small:
        data = framed(pb.EncodeRequest(text="a" * 1000))
        small.send(slow := small.open("Encode", **KEY), data[:-1])
        for _ in range(3):
            greedy.send(greedy.open(method, **KEY), declare(MIB) + bytes(MIB - 1000))
        wait_until(lambda: held(own) > 3 * MIB - 3000)
        assert_polite_is_served(own)
        greedy.sync()
        [lost] = [reply for reply in greedy.replies.values() if reply.is_ended]
        assert lost.status == RESOURCE_EXHAUSTED and "--max-inflight-bytes" in lost.detail
        small.send(slow, data[-1:], end=True)
        assert small.result(slow).status == 0


def test_stalled_uploads_give_way_even_to_a_larger_one(own):
    with contextlib.ExitStack() as stack:
        stalled = [stack.enter_context(connect(own.http)) for _ in range(30)]
        for sock in stalled:
            sock.sendall(request("/tokenize", bytes(100_001), KEY)[:-1])
        wait_until(lambda: held(own) == 3_000_000)
        time.sleep(STALL_SECONDS + 0.1)
        assert_polite_is_served(own, POLITE * 20)
        assert "--max-inflight-bytes" in error_of(read_reply(stalled[0]), 429)["message"]


def test_a_reply_over_the_bound_shuts_out_nobody_and_is_lost_only_if_it_stalls(own):
    with connect(own.http, receive_buffer=4096) as sock:
        body = {"prompt": "1" * 900_000, "return_token_offsets": True}
        sock.sendall(request("/v1/completions/render", body, KEY))
        wait_until(lambda: held(own) > 10 * MIB)
        assert_polite_is_served(own)
        assert_polite_is_served(own, POLITE * 9)
        assert held(own) == 0 and len(read_to_end(sock)) < 10 * MIB


@pytest.mark.parametrize("size", [20_000, 200_000])
def test_unread_grpc_replies_give_way(either, size):
    with Peer(either.address, window=1000, reads=False) as greedy:
        data = framed(pb.EncodeRequest(text="1" * size, options={"offsets": "OFFSET_UNIT_BYTES"}))
        for _ in range(8 * MIB // (12 * size)):
            greedy.send(stream := greedy.open("Encode", **KEY), data, end=True)
            greedy.wait(lambda reply=greedy.replies[stream]: reply.header_blocks or reply.is_ended)
        wait_until(lambda: held(either) > MIB)
        assert_polite_is_served(either)
        assert held(either) <= 3 * MIB * 5 / 4
        greedy.send(greedy.open("Encode", **KEY), framed(pb.EncodeRequest(text="1" * 900_000)), end=True)
        greedy.wait(lambda: any(reply.is_ended for reply in greedy.replies.values()))
        # grpcio logs an error of its own for a peer that leaves in the middle of a reply.
        greedy.h2.update_settings({SettingCodes.INITIAL_WINDOW_SIZE: 1 << 26})
        greedy.wait(lambda: all(reply.is_ended for reply in greedy.replies.values()))


def test_the_caller_with_most_streams_gives_way(either):
    step = framed(pb.DecodeStreamRequest())
    with Peer(either.address) as greedy, Peer(either.address) as polite:
        for peer in [greedy] * 5 + [polite]:
            peer.send(stream := peer.open("DecodeStream", **KEY), step)
            peer.wait(lambda reply=peer.replies[stream]: reply.messages or reply.is_ended)
        assert polite.replies[stream].messages
        *kept, evicted, refused = greedy.replies
        for stream in (evicted, refused):
            assert "--max-streams" in greedy.result(stream).detail
        assert not any(greedy.replies[stream].is_ended for stream in kept)


def test_the_caller_with_most_calls_gives_way(own):
    with Peer(own.address) as greedy:
        # hyper-h2 takes quadratic time to open this many.
        fields = {":method": "POST", ":scheme": "http", ":path": "/tokend.v1.Tokenizer/Encode"}
        fields |= {":authority": "test", "content-type": "application/grpc", **KEY}
        encoder = hpack.Encoder()
        blocks = [encoder.encode(fields), *[encoder.encode(fields)] * (MAX_CALLS - 1)]
        frames = [HeadersFrame(2 * n + 1, block, flags=["END_HEADERS"]) for n, block in enumerate(blocks)]
        greedy.socket.sendall(b"".join(frame.serialize() for frame in frames))
        greedy.sync()
        before = own.metric("tokend_requests_total", status="RESOURCE_EXHAUSTED")
        assert_polite_is_served(own)
        assert own.metric("tokend_requests_total", status="RESOURCE_EXHAUSTED") == before + 1


def test_a_caller_without_a_token_holds_next_to_nothing(either):
    with Peer(either.address) as stranger:
        for _ in range(20):
            stranger.send(stream := stranger.open("Encode"), declare(MIB) + bytes(1000))
            assert stranger.result(stream).status == UNAUTHENTICATED
            stranger.wait(lambda stream=stream: stranger.replies[stream].reset is not None)
        watches = []
        for _ in range(150):
            stranger.send(stream := stranger.open(WATCH), framed(b""), end=True)
            watches.append(stranger.replies[stream])
        stranger.wait(lambda: all(watch.messages or watch.is_ended for watch in watches))
        assert sum(not watch.is_ended for watch in watches) == 100
        assert held(either) == 0
        assert_polite_is_served(either)


@pytest.mark.parametrize(("method", "start"), [(CHECK, declare(MIB)), (WATCH, framed(b""))])
def test_health_takes_few_bytes(own, method, start):
    with Peer(own.address) as stranger:
        stranger.send(stream := stranger.open(method), start + bytes(100_000))
        assert "send less" in stranger.result(stream).detail
