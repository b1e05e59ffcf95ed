"""The API as a client generated from the proto sees it."""

import json
import struct
import subprocess

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from tests.raw_grpc import call, channel, pb, refusal
from tests.tokenizer_files import model, program, reference

TEXT = "Hello world, the river is quiet 🙂 <eos>"
IDS = reference("demo").encode(TEXT).ids


@pytest.mark.parametrize(
    ("name", "text", "ids"),
    [
        ("gemma4", "Hello world", [9259, 1902]),
        ("gemma4", "", []),
        ("gemma4", " a\n\n\nb", [496, 109, 236763]),
        ("gemma4", "a  b   c", [236746, 138, 236763, 139, 236755]),
        ("gemma3", "Hello world", [2, 9259, 1902]),
        ("gemma3", "", [2]),
        ("gemma3", "a\n\n\nb", [2, 236746, 109, 236763]),
        ("gemma3", "a> </b", [2, 236746, 107068, 236763]),
        ("gemma3", "a  b   c", [2, 236746, 138, 236763, 139, 236755]),
        ("mistral", "hello", [1, 6312, 28709]),
        ("mistral", "", [1]),
    ],
)
def test_known_ids(real_server, name, text, ids):
    assert call(real_server, "Encode", pb.EncodeRequest(text=text, model=name)).ids == ids
    assert call(real_server, "Decode", pb.DecodeRequest(ids=ids, model=name)).text == text


def test_mistral_gets_no_second_leading_space_as_in_transformers(real_server):
    assert call(real_server, "Encode", pb.EncodeRequest(text=" hello", model="mistral")).ids == [
        1,
        6312,
        28709,
    ]


def test_the_first_model_is_the_default_and_spaces_are_not_cleaned_up(real_server):
    ids = call(real_server, "Encode", pb.EncodeRequest(text="x != y .")).ids
    assert ids == reference("gemma4").encode("x != y .").ids
    assert call(real_server, "Decode", pb.DecodeRequest(ids=ids)).text == "x != y ."


def test_chat_has_one_bos(real_server):
    request = pb.EncodeChatRequest(messages=[pb.ChatMessage(role="user", content="Hi")])
    assert call(real_server, "EncodeChat", request).encoding.ids == [
        2,
        105,
        2364,
        107,
        10979,
        106,
        107,
        105,
        4368,
        107,
    ]


@pytest.mark.parametrize(
    ("options", "reply"),
    [
        ({}, {"ids": IDS}),
        ({"add_special_tokens": False}, {"ids": IDS[1:]}),
        (
            {"split_special_tokens": True},
            {"ids": reference("demo").encode(TEXT, encode_special_tokens=True).ids},
        ),
        ({"max_tokens": 3}, {"ids": IDS[:3], "truncated": True}),
        (
            {"max_tokens": 3, "truncation_side": "TRUNCATION_SIDE_LEFT"},
            {"ids": [2, *IDS[-2:]], "truncated": True},
        ),
        ({"max_tokens": len(IDS)}, {"ids": IDS}),
        ({"count_only": True}, {"count": len(IDS)}),
        ({"return_tokens": True}, {"ids": IDS, "tokens": reference("demo").decode_tokens(IDS)}),
    ],
)
def test_options(demo_server, options, reply):
    expected = pb.EncodeResponse(**{"count": len(reply.get("ids", []))} | reply)
    assert call(demo_server, "Encode", pb.EncodeRequest(text=TEXT, options=options)) == expected
    batch = call(demo_server, "EncodeBatch", pb.EncodeBatchRequest(texts=[TEXT, TEXT], options=options))
    assert [result.encoding for result in batch.results] == [expected, expected]


def test_decode_can_keep_specials(demo_server):
    request = pb.DecodeRequest(ids=IDS, skip_special_tokens=False)
    assert call(demo_server, "Decode", request).text == f"<bos>{TEXT}"


def test_a_bad_item_of_a_batch_fails_alone(demo_server):
    sequences = [pb.IdSequence(ids=ids) for ids in (IDS, [5, 6, 99999], [])]
    good, bad, empty = call(demo_server, "DecodeBatch", pb.DecodeBatchRequest(sequences=sequences)).results
    assert (good.text, empty.WhichOneof("outcome")) == (TEXT.removesuffix("<eos>"), "text")
    assert bad.error.code == 3 and "id 99999 at position 2" in bad.error.message

    good, bad = call(demo_server, "EncodeBatch", b"\x0a\x01a\x0a\x02a\xff").results
    assert good.encoding.ids == reference("demo").encode("a").ids and "UTF-8 at byte 1" in bad.error.message


def test_ids_may_come_in_any_valid_protobuf_form(demo_server):
    ids = reference("demo").encode("Hello world").ids
    unpacked = b"".join(b"\x0d" + struct.pack("<I", token) for token in ids)
    in_runs = b"".join(pb.DecodeRequest(ids=[token]).SerializeToString() for token in ids)
    with_unknown_field = pb.DecodeRequest(ids=ids).SerializeToString() + b"\xf8\x01\x07"
    for request in (unpacked, in_runs, with_unknown_field):
        assert call(demo_server, "Decode", request).text == "Hello world"


@pytest.mark.parametrize(
    ("name", "request_", "code", "words"),
    [
        ("Decode", pb.DecodeRequest(ids=[5, 2**32 - 1]), "INVALID_ARGUMENT", "id 4294967295 at position 1"),
        ("Decode", b"\x0a\x03abc", "INVALID_ARGUMENT", "whole number of ids"),
        ("Encode", b"\xff\xff\xff", "INVALID_ARGUMENT", "not a valid tokend.v1.EncodeRequest"),
        ("Encode", b"\x0a\x03\xed\xa0\x80", "INVALID_ARGUMENT", "not valid UTF-8"),
        ("Encode", pb.EncodeRequest(options={"offsets": 9}), "INVALID_ARGUMENT", "does not know"),
        ("Encode", pb.EncodeRequest(model="openai-community/gpt2"), "NOT_FOUND", "choose from: demo"),
        ("Encode", pb.EncodeRequest(model="€" * 99999), "NOT_FOUND", "choose from: demo"),
        ("Encode", pb.EncodeRequest(fingerprint="other"), "FAILED_PRECONDITION", "not 'other'"),
        ("EncodeChat", pb.EncodeChatRequest(messages=[{"json": "{"}]), "INVALID_ARGUMENT", "json"),
        (
            "EncodeChat",
            pb.EncodeChatRequest(messages=[{"role": "x"}]),
            "INVALID_ARGUMENT",
            "Roles are system",
        ),
        (
            "EncodeChat",
            pb.EncodeChatRequest(messages=[{"role": "user"}], tools_json="{}"),
            "INVALID_ARGUMENT",
            "JSON array",
        ),
    ],
    ids=range(11),
)
def test_refusals(demo_server, name, request_, code, words):
    counted = demo_server.metric("tokend_requests_total", method=name, status=code)
    status, detail = refusal(demo_server, name, request_)
    assert status == code and words in detail
    assert demo_server.metric("tokend_requests_total", method=name, status=code) == counted + 1


def test_info(demo_server):
    info = call(demo_server, "GetInfo", pb.GetInfoRequest())
    [demo] = info.models
    assert (demo.name, demo.vocab_size) == ("demo", reference("demo").get_vocab_size())
    assert (demo.engine, demo.fingerprint) == (model("demo").backend.name, model("demo").fingerprint)
    assert demo.special_ids == {"pad_token": 0, "eos_token": 1, "bos_token": 2, "unk_token": 3}
    assert info.limits["max-request-bytes"] == 32 << 20


def test_health(demo_server):
    with channel(demo_server.address) as connection:
        check = health_pb2_grpc.HealthStub(connection).Check
        for service in ("", "tokend.v1.Tokenizer"):
            reply = check(health_pb2.HealthCheckRequest(service=service))
            assert reply.status == health_pb2.HealthCheckResponse.SERVING
        with pytest.raises(grpc.RpcError, match="NOT_FOUND"):
            check(health_pb2.HealthCheckRequest(service="other"))


def test_grpcurl_through_reflection(demo_server):
    request = '{"text": "Hello world"}'
    command = [
        program("grpcurl"),
        "-plaintext",
        "-d",
        request,
        demo_server.address,
        "tokend.v1.Tokenizer/Encode",
    ]
    assert json.loads(subprocess.check_output(command))["ids"] == reference("demo").encode("Hello world").ids
