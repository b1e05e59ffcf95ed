"""What a server says of its models: aliases, pins, the context length and warnings."""

import json

import grpc
import pytest
from tokend.cli.aliases import read_aliases

from tests.serving import Server, tokend
from tests.text.loading.test_fingerprint import DEMO_PIN
from tests.tokenizer_files import edited_copy
from tests.transport.http.calling import call, post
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


def test_either_pin_is_accepted(server):
    with server.client() as client:
        whole = client.info().models[1].fingerprint
    assert whole != DEMO_PIN
    for pin in (whole, DEMO_PIN):
        with server.client(model="base", fingerprint=pin) as client:
            assert client.encode("Hello").ids
    with server.client(fingerprint=whole, retries=0) as client, pytest.raises(FingerprintMismatch):
        client.encode("Hello", model="demo")


def test_an_older_client_reads_a_pin_that_older_replicas_accept(server):
    with grpc.insecure_channel(server.address) as channel:
        reply = channel.unary_unary("/tokend.v1.Tokenizer/GetInfo")(b"", timeout=30)
    assert pb.GetInfoResponse.FromString(reply).models[1].fingerprint == DEMO_PIN


def test_a_warning_is_logged_and_in_the_info(server):
    words = "--tokenizer-mode kimi_k3"
    assert [line["model"] for line in server.logged("vLLM renders this model")] == ["base"]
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
