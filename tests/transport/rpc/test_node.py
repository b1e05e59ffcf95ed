"""The Node example, and grpc-js as a peer: its HTTP/2 and gRPC share no code with grpcio's."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from tests.tokenizer_files import missing, program, reference

EXAMPLE = Path(__file__).parents[3] / "examples" / "node"
TEXT = "Grüße, 世界 🦜 and the river"
# Enough for many frames, and to use up a flow-control window.
REPEATS = 20_000


@pytest.fixture
def node(demo_server):
    def run(script, *arguments):
        if not (EXAMPLE / "node_modules").is_dir():
            missing("`npm install` has not been run in examples/node")
        environment = os.environ | {"TOKEND_ADDRESS": demo_server.address, "no_grpc_proxy": "127.0.0.1"}
        command = [program("node"), script, *map(str, arguments)]
        return subprocess.check_output(command, env=environment, encoding="utf-8", timeout=90)

    return run


def test_the_example(node, client):
    tokens, prompt, streamed = node(EXAMPLE / "main.js", TEXT).splitlines()
    expected = client.encode(TEXT, add_special_tokens=False, offsets="chars")
    pieces = [TEXT[start:end] for start, end in expected.offsets]
    assert json.loads(tokens) == list(map(list, zip(expected.ids, pieces, strict=True)))
    assert prompt == f"The prompt has {len(client.encode_chat([{'role': 'user', 'content': TEXT}]))} ids."
    assert streamed == TEXT


def test_grpc_js(node, demo_server, client):
    seen = json.loads(node(Path(__file__).with_name("grpc_js_peer.mjs"), demo_server.address, TEXT, REPEATS))
    ids, count = reference("demo").encode(TEXT).ids, client.count(TEXT * REPEATS)

    edges = [edge for span in client.encode(TEXT, offsets="chars").offsets for edge in span]
    assert seen["utf16"]["ids"] == ids
    assert seen["utf16"]["offsets"] == [len(TEXT[:edge].encode("utf-16-le")) // 2 for edge in edges] != edges
    assert seen["concurrent"] == [reference("demo").encode(str(number)).ids for number in range(300)]
    assert seen["long"] == [count, True]
    assert seen["notFound"] == [5, "the model 'é 100%' is not served here; choose from: demo"]
    assert seen["idleDeadline"][0] == seen["unaryDeadline"][0] == 4
    chat = client.encode_chat([{"role": "user", "content": TEXT}]).ids
    assert seen["encodeStream"] == {"1": ids, "2": 5, "3": chat}
    assert seen["resumed"] == TEXT
    assert seen["gzip"][0] == count and seen["gzip"][1] < len(TEXT) * REPEATS / 20
