"""Every method, through both clients."""

import asyncio
import inspect
import sys
import uuid

import numpy as np
import pytest

from tests.tokenizer_files import model, reference
from tokend_client import (
    AsyncClient,
    Client,
    FingerprintMismatch,
    InvalidArgument,
    ModelNotFound,
    TokendError,
)

LIBRARY = reference("demo")
TEXT = "Hello € world"
IDS = LIBRARY.encode(TEXT).ids


async def done(result):
    return await result if inspect.isawaitable(result) else result


@pytest.fixture(params=[Client, AsyncClient])
def kind(request):
    return request.param


@pytest.fixture
async def either(demo_server, kind):
    client = kind(demo_server.address)
    yield client
    await done(client.close())


def test_the_clients_have_the_same_methods():
    for name, method in inspect.getmembers(Client, inspect.isfunction):
        if not name.startswith("_"):
            twin = getattr(AsyncClient, name)
            assert asyncio.iscoroutinefunction(twin)
            assert list(inspect.signature(twin).parameters) == list(inspect.signature(method).parameters)


async def test_encode(either):
    encoding = await done(either.encode(TEXT, return_tokens=True, offsets="chars"))
    assert (encoding.ids, len(encoding), encoding.tokens) == (IDS, len(IDS), LIBRARY.decode_tokens(IDS))
    assert TEXT[slice(*encoding.offsets[-1])] == " world"
    assert (await done(either.encode("🦜a", offsets="utf16"))).offsets[-2:] == [(0, 2), (2, 3)]
    long = await done(either.encode("1" * 20_000, False, return_tokens=True, offsets="bytes"))
    assert (long.tokens, long.offsets[-1]) == (["1"] * 20_000, (19_999, 20_000))
    assert np.shares_memory(np.asarray(encoding.buffer), np.asarray(encoding.buffer))
    assert (await done(either.encode(TEXT, False))).ids == IDS[1:]
    assert (await done(either.encode("", False))).ids == []
    assert await done(either.count(TEXT)) == len(IDS)
    short = await done(either.encode(TEXT, max_tokens=2, truncation_side="left"))
    assert (short.ids, short.truncated) == ([2, IDS[-1]], True)
    assert [each.ids for each in await done(either.encode_batch([TEXT, ""]))] == [IDS, [2]]
    assert await done(either.encode_batch([])) == []


async def test_decode_takes_ids_in_any_form(either):
    encoding = await done(either.encode(TEXT))
    for ids in (IDS, tuple(IDS), encoding, encoding.buffer, np.array(IDS), np.array(IDS, ">i2")):
        assert await done(either.decode(ids)) == TEXT
    assert await done(either.decode_batch([IDS, []], skip_special_tokens=False)) == [f"<bos>{TEXT}", ""]


async def test_chat_keeps_json_as_written(either):
    call = {"function": {"name": "f", "arguments": '{"z": 12345678901234567890, "a": 1.0}'}}
    messages = [
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": None, "tool_calls": [call]},
    ]
    encoding = await done(either.encode_chat(messages, [{"z": "<é", "a": 1}], False, return_text=True))
    assert encoding.text == (
        '<bos><start_of_turn>tools\n[{"z": "<é", "a": 1}]<end_of_turn>\n'
        "<start_of_turn>user\nHi<end_of_turn>\n<start_of_turn>assistant\n"
        '<tool_call>{"name": "f", "arguments": {"z": 12345678901234567890, "a": 1.0}}'
        "</tool_call><end_of_turn>\n"
    )
    assert encoding.ids == LIBRARY.encode(encoding.text, add_special_tokens=False).ids
    continued = await done(either.encode_chat(messages[:1], continue_final_message=True, return_text=True))
    assert continued.text.endswith("user\nHi")


async def test_decode_stream(either):
    stream = await done(either.decode_stream(IDS[:2]))
    pieces = [await done(stream.step([token])) for token in IDS[2:]]
    assert "".join(pieces) + await done(stream.finish()) == " € world"
    streams = [await done(either.decode_stream(np.array(IDS[:1]), stop=None)) for _ in range(2)]
    assert await done(either.step_streams(streams, [np.array(IDS[1:2]), np.array(IDS[1:])])) == [
        "Hello",
        TEXT,
    ]
    assert await done(streams[0].step(np.array(IDS[2:]))) == " € world"


async def test_a_stream_stays_with_its_client(either, client):
    with pytest.raises(InvalidArgument, match="another client"):
        await done(either.step_streams([client.decode_stream()], [5]))


async def test_any_timeout_and_request_id(either):
    assert await done(either.count(TEXT, timeout=sys.maxsize, request_id=uuid.uuid4())) == len(IDS)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda c: c.encode("a\ud800"), InvalidArgument, "lone surrogate at character 1"),
        (lambda c: c.encode("a" * 9000 + "\ud800"), InvalidArgument, "lone surrogate at character 9000"),
        (lambda c: c.encode("a", model="\ud800"), InvalidArgument, "name has a lone surrogate"),
        (lambda c: c.encode(b"a"), InvalidArgument, "must be a str"),
        (lambda c: c.encode("a", max_tokens=-1), InvalidArgument, "max_tokens"),
        (lambda c: c.encode("a", max_token=1), TypeError, "not an option"),
        (lambda c: c.encode("query", "passage"), TypeError, "add_special_tokens takes True or False"),
        (lambda c: c.count("query", ""), TypeError, "add_special_tokens"),
        (lambda c: c.encode_batch(["query"], ["passage"]), TypeError, "add_special_tokens"),
        (lambda c: c.encode_chat([], None, "demo"), TypeError, "add_generation_prompt"),
        (lambda c: c.decode([5], "demo"), TypeError, "skip_special_tokens"),
        (lambda c: c.decode_batch([[5]], "demo"), TypeError, "skip_special_tokens"),
        (lambda c: c.decode_stream([5], "demo"), TypeError, "skip_special_tokens"),
        (lambda c: c.decode_stream(echo="no"), TypeError, "echo"),
        (lambda c: c.encode("a", model="absent"), ModelNotFound, "choose from: demo"),
        (lambda c: c.encode_batch("abc"), InvalidArgument, "list of strings"),
        (lambda c: c.encode_chat([{"role": "user", "content": "\udc00"}]), InvalidArgument, "lone surrogate"),
        (lambda c: c.encode_chat([{"role": "user", "content": {1}}]), InvalidArgument, "JSON"),
        (lambda c: c.decode([5, -1]), InvalidArgument, "id -1 at position 1"),
        (lambda c: c.decode(np.array([5, 2**32 + 5])), InvalidArgument, "at position 1"),
        (lambda c: c.decode([5, 99999]), InvalidArgument, "id 99999 at position 1"),
        (lambda c: c.decode_stream(model="absent"), ModelNotFound, "choose from: demo"),
        (lambda c: c.decode_stream(None), InvalidArgument, "must be a list"),
        (lambda c: c.decode_stream(stop=[""]), InvalidArgument, "empty"),
    ],
)
async def test_errors_are_typed_and_leave_the_client_usable(either, call, error, words):
    with pytest.raises(error, match=words):
        await done(call(either))
    assert await done(either.count(TEXT)) == len(IDS)


@pytest.mark.parametrize(
    ("address", "words"),
    [
        ("http://localhost:50051", "drop the scheme 'http://': .* 'localhost:50051'"),
        ("HTTPS://me:secret@localhost:443/v1", r"and pass tls=Tls\(\): .* 'localhost:443'"),
        ("grpc://[::1]:50051", "drop the scheme"),
    ],
)
def test_a_url_is_no_address(kind, address, words):
    with pytest.raises(InvalidArgument, match=words):
        kind(address)
    for fine in ("dns:///localhost:50051", "unix:///run/tokend.sock", "http:50051"):
        kind(fine)


async def test_a_failed_batch_still_gives_its_other_results(either):
    with pytest.raises(InvalidArgument, match="item 1") as caught:
        await done(either.decode_batch([IDS, [99999]]))
    assert caught.value.results == [TEXT, caught.value]


async def test_a_pinned_fingerprint(demo_server, kind):
    right, wrong = (
        kind(demo_server.address, fingerprint=pin) for pin in (model("demo").fingerprint, "other")
    )
    for call in (lambda c: c.encode("a"), lambda c: c.decode([5]), lambda c: c.decode_stream()):
        await done(call(right))
        with pytest.raises(FingerprintMismatch):
            await done(call(wrong))
    for client in (right, wrong):
        await done(client.close())
    with pytest.raises(TokendError, match="closed"):
        await done(right.count("a"))


def test_a_count_has_no_ids(client):
    counted = client.encode("Hello", count_only=True)
    assert len(counted) == len(client.encode("Hello"))
    for name in ("ids", "buffer", "tokens", "offsets"):
        with pytest.raises(InvalidArgument, match="count_only"):
            getattr(counted, name)
