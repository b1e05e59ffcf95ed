import contextlib
import json

import grpc
import pytest

from tests.raw_grpc import pb, refusal, stream
from tests.serving import Server, wait_until
from tokend_client import InvalidArgument

LIMITS = {
    "max-request-bytes": 10_000,
    "max-batch-items": 4,
    "max-decode-ids": 100,
    "max-chat-messages": 3,
    "max-json-depth": 5,
    "max-json-values": 50,
    "max-render-bytes": 1000,
    "max-stop-strings": 2,
    "max-stop-bytes": 8,
    "max-sequences": 3,
    "max-streams": 3,
}


@pytest.fixture(scope="module")
def server():
    with Server(*(f"--{flag}={value}" for flag, value in LIMITS.items())) as server:
        yield server


def nested(depth):
    return [nested(depth - 1)] if depth > 1 else []


def chat(turns=1, content="Hi"):
    return [{"role": "user", "content": content}] * turns


def calling(*arguments):
    calls = [{"function": {"name": "f", "arguments": json.dumps(each)}} for each in arguments]
    return [{"role": "assistant", "tool_calls": calls}]


@pytest.mark.parametrize(
    ("flag", "request_of", "largest"),
    [
        ("max-request-bytes", lambda client, n: client.encode("a" * (n - 3)), 10_000),
        ("max-batch-items", lambda client, n: client.encode_batch(["a"] * n), 4),
        ("max-batch-items", lambda client, n: client.decode_batch([[5]] * n), 4),
        ("max-decode-ids", lambda client, n: client.decode([5] * n), 100),
        ("max-decode-ids", lambda client, n: client.decode_stream().step([5] * n), 100),
        ("max-decode-ids", lambda client, n: client.decode_stream([5] * n, echo=True), 100),
        ("max-chat-messages", lambda client, n: client.encode_chat(chat(n)), 3),
        (
            "max-json-depth",
            lambda client, n: client.encode_chat(chat(), template_args={"x": nested(n - 1)}),
            5,
        ),
        (
            "max-json-values",
            lambda client, n: client.encode_chat(chat(), template_args={"x": [0] * (n - 1)}),
            50,
        ),
        ("max-json-depth", lambda client, n: client.encode_chat(calling(nested(n))), 5),
        ("max-json-values", lambda client, n: client.encode_chat(calling([0] * 25, [0] * (n - 25))), 50),
        ("max-render-bytes", lambda client, n: client.encode_chat(chat(1, "a" * (n - 64))), 1000),
        ("max-stop-strings", lambda client, n: client.decode_stream(stop=["a"] * n), 2),
        ("max-stop-strings", lambda client, n: client.decode_stream(stop_ids=[1] * n), 2),
        ("max-stop-bytes", lambda client, n: client.decode_stream(stop="a" * n), 8),
        ("max-sequences", lambda client, n: [client.decode_stream() for _ in range(n)], 3),
    ],
)
def test_a_limit_admits_its_value_and_names_its_flag(server, flag, request_of, largest):
    with server.client() as client:
        assert client.info().limits[flag] == largest
        request_of(client, largest)
        with pytest.raises(InvalidArgument, match=f"limit of {largest}.*--{flag}"):
            request_of(client, largest + 1)
        assert client.count("a") == 2


def test_sequences_that_were_let_go_do_not_count(server):
    with server.client() as client:
        for _ in range(3):
            assert len([client.decode_stream() for _ in range(3)]) == 3
        for _ in range(3):
            with client.decode_stream(), client.decode_stream(), client.decode_stream() as last:
                assert last.step([]) == ""
        wait_until(lambda: not server.metric("tokend_open_sequences"))


def test_a_request_too_large_even_to_receive(server):
    with server.client() as client, pytest.raises(InvalidArgument, match="--max-request-bytes"):
        client.encode("a" * 5_000_000)


def test_the_size_counts_after_decompression(server):
    request = pb.EncodeRequest(text="a" * 500_000)
    code, detail = refusal(server, "Encode", request, compression=grpc.Compression.Gzip)
    assert code == "INVALID_ARGUMENT" and "--max-request-bytes" in detail


def test_open_streams(server):
    with contextlib.ExitStack() as stack, pytest.raises(grpc.RpcError, match="--max-streams"):
        for _ in range(4):
            send, replies = stack.enter_context(stream(server, "DecodeStream"))
            send(pb.DecodeStreamRequest())
            next(replies)


@pytest.mark.parametrize(
    ("name", "flag"),
    [
        ("EncodeBatch", "--max-batch-items"),
        ("DecodeBatch", "--max-batch-items"),
        ("EncodeChat", "--max-chat-messages"),
    ],
)
def test_millions_of_empty_items_are_refused_unparsed(demo_server, name, flag):
    code, detail = refusal(demo_server, name, b"\x0a\x00" * 5_000_000)
    assert code == "INVALID_ARGUMENT" and "fields is over" in detail and flag in detail


def test_one_stream_message_may_carry_any_number_of_requests(demo_server):
    requests = [{"tag": tag, "encode": {"text": "the river " * 6}} for tag in range(20_000)]
    with stream(demo_server, "EncodeStream") as (send, replies):
        send(pb.EncodeStreamRequest(requests=requests))
        send(None)
        answers = [answer for reply in replies for answer in reply.responses]
    assert sorted(answer.tag for answer in answers if answer.encode.count) == list(range(20_000))
