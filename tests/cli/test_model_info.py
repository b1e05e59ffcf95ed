"""What a server says of its models: aliases, pins, the context length and warnings."""

import json

import grpc
import pytest

from tests.serving import Server, tokend
from tests.text.loading.test_fingerprint import DEMO_PIN
from tests.tokenizer_files import edited_copy
from tests.transport.http.calling import call, post
from tokend.cli.named_values import read_aliases, read_max_lengths
from tokend.errors import StartupError
from tokend_client import FingerprintMismatch, ModelNotFound
from tokend_client.proto import tokenizer_pb2 as pb


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    base = edited_copy(tmp_path_factory.mktemp("base"))
    config = {"architectures": ["KimiK3ForConditionalGeneration"], "max_position_embeddings": 2048}
    (base / "config.json").write_text(json.dumps(config))
    with Server("demo", f"base={base}", "--alias", "base=sql-lora", "--alias", "base=org/lora") as server:
        yield server


def test_an_alias_is_its_model(server):
    with server.client(model="sql-lora") as client:
        _, base = client.info().models
        ids = client.encode("Hello").ids
        with pytest.raises(ModelNotFound):
            client.encode("Hello", model="other-lora")
    assert (base.name, base.aliases, base.max_length) == ("base", ["sql-lora", "org/lora"], 2048)
    reply = post(server.http, "/tokenize", model="org/lora", prompt="Hello")
    assert (reply["tokens"], reply["max_model_len"]) == (ids, 2048)
    cards = call(server.http, "/v1/models").value["data"]
    assert [(card["id"], card["root"], card["max_model_len"]) for card in cards] == [
        ("demo", "demo", None),
        *((name, "base", 2048) for name in ("base", "sql-lora", "org/lora")),
    ]
    assert len(server.logged("loaded")) == 2
    metrics = server.get("/metrics")[1]
    assert 'model="base"' in metrics and "lora" not in metrics


def test_a_pin_covers_the_model_config(server):
    with server.client() as client:
        pin = client.info().models[1].fingerprint
    with server.client(model="base", fingerprint=pin) as client:
        assert client.encode("Hello").ids
    with (
        server.client(fingerprint=DEMO_PIN, retries=0) as client,
        pytest.raises(FingerprintMismatch, match=pin),
    ):
        client.encode("Hello", model="base")


def test_both_fields_carry_the_fingerprint(server):
    with grpc.insecure_channel(server.address) as channel:
        reply = channel.unary_unary("/tokend.v1.Tokenizer/GetInfo")(b"", timeout=30)
    demo, base = pb.GetInfoResponse.FromString(reply).models
    assert demo.fingerprint == demo.full_fingerprint == DEMO_PIN != base.fingerprint == base.full_fingerprint


def test_context_lengths_are_read_as_vllm_reads_them():
    assert read_max_lengths(["a=32K", "b=1.5k", "c=7"], "abc") == {"a": 32768, "b": 1500, "c": 7}
    for bad in ("0", "-1", "1.5K", "many"):
        with pytest.raises(StartupError, match="is not a length"):
            read_max_lengths([bad], ["a"])


def test_a_warning_is_logged_and_in_the_info(server):
    words = "--tokenizer-mode kimi_k3"
    assert [line["model"] for line in server.logged("request bodies with a chat are refused")] == ["base"]
    printed = tokend("info", "-a", server.address, "--model", "sql-lora").stdout
    assert all(part in printed for part in (words, "sql-lora, org/lora", "2048"))


def test_one_model_needs_no_name():
    assert read_aliases(["x", "a=y", "x"], ["a"]) == {"a": ("x", "y")}


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["x"], "as NAME=ALIAS"),
        (["c=x"], "a NAME from: a, b"),
        (["a="], "as NAME=ALIAS"),
        (["a=b"], "'b' already names a model"),
        (["a=x", "b=x"], "'x' already names a model"),
    ],
)
def test_a_bad_alias(arguments, words):
    with pytest.raises(StartupError, match=words):
        read_aliases(arguments, ["a", "b"])
