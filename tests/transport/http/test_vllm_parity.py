"""Both render routes, beside a real `vllm-rs render`."""

import json
import socket
import subprocess

import pytest

from tests.serving import Server, tokend, wait_until
from tests.tokenizer_files import edited_copy, provided
from tests.transport.http.calling import CHAT, COMPLETION, HI, call, error_of, post

MODELS = ["gemma3", "qwen3"]
TEXTS = [
    "Hello world",
    " a  b\n\n\nc> </d",
    "é e\u0301 文字 😀",
    "x<end_of_turn><|im_end|>",
    "long text, " * 5000,
]
CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"z": 1, "a": "<é"}'}}
TOOLS = [
    {"function": {"parameters": {"z": 1.0, "a": "<é"}, "strict": True, "name": "f"}, "type": "function"},
    {"type": "function", "function": {"name": "g", "description": "Does g.", "unknown": 1}},
]
PROMPTS = [
    *({"prompt": text} for text in TEXTS),
    {"prompt": TEXTS},
    {"prompt": [5, 6, 7], "truncate_prompt_tokens": 2},
    {"prompt": "a b", "add_special_tokens": False, "temperature": 0.5, "stop": ["x"], "stream": True},
    {"prompt": "a b c d", "truncate_prompt_tokens": 3, "truncation_side": "right"},
    # On the left it would drop a BOS, which vLLM's Python server keeps.
    {
        "prompt": "a b c d",
        "truncate_prompt_tokens": 3,
        "truncation_side": "left",
        "add_special_tokens": False,
    },
]
CHATS = [
    *({"messages": [{"role": "user", "content": text}]} for text in TEXTS),
    *({"messages": [{"role": role, "content": "Be brief."}, *HI]} for role in ("system", "developer")),
    {"messages": [{"role": "user", "content": [{"type": "text", "text": text} for text in ("a ", "", "b")]}]},
    {"messages": [*HI, {"role": "assistant", "content": "Well"}], "continue_final_message": True},
    {"messages": [*HI, {"role": "assistant", "content": "b", "reasoning": "R", "reasoning_content": ""}]},
    {"messages": HI, "add_generation_prompt": False, "add_special_tokens": True},
    {"messages": HI, "chat_template_kwargs": {"enable_thinking": False}},
    {"messages": HI, "reasoning_effort": "none", "max_tokens": 5, "seed": 1},
    {"messages": HI, "tools": TOOLS, "tool_choice": "none"},
]
TOOL_USE = [
    *HI,
    {"role": "assistant", "content": None, "reasoning": "Hm.", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "1", "content": [{"type": "text", "text": text} for text in "ab"]},
]


@pytest.fixture(scope="module", params=MODELS)
def sides(request, tmp_path_factory):
    program, name = provided("TOKEND_TEST_VLLM_RS"), request.param
    folder = edited_copy(tmp_path_factory.mktemp(name), name)
    config = {"model_type": "llama", "vocab_size": 300_000, "max_position_embeddings": 131_072}
    (folder / "config.json").write_text(json.dumps(config))
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    flags = ["--host", "127.0.0.1", "--port", str(port), "--served-model-name", name]
    parser = ["--tool-call-parser", "hermes"] if name == "qwen3" else []

    def is_up():
        assert engine.poll() is None
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen([program, "render", folder, *flags, *parser], stdout=subprocess.DEVNULL) as engine:
        try:
            with Server(f"{name}={folder}") as server:
                wait_until(is_up, 60)
                yield name, server, f"127.0.0.1:{port}"
        finally:
            engine.kill()


def assert_alike(ours, theirs):
    """The rest of a reply follows the Python server's, and tests/upstream compares it with that."""
    for field in ("token_ids", "token_offsets", "model", "stream", "priority", "cache_salt"):
        assert ours[field] == theirs.get(field)


def test_prompts(sides):
    name, server, engine = sides
    for body in PROMPTS:
        replies = [post(address, COMPLETION, model=name, **body) for address in (server.http, engine)]
        for ours, theirs in zip(*replies, strict=True):
            assert_alike(ours, theirs)


def test_chats(sides):
    name, server, engine = sides
    for body in CHATS + ([{"messages": TOOL_USE, "tools": TOOLS}] if name == "qwen3" else []):
        assert_alike(*(post(address, CHAT, model=name, **body) for address in (server.http, engine)))


def test_errors(sides):
    _, server, engine = sides
    body = {"model": "other", "prompt": "a"}
    ours, theirs = (error_of(call(address, COMPLETION, body), 404) for address in (server.http, engine))
    assert (ours["type"], ours["param"]) == (theirs["type"], theirs["param"])


def test_verify_finds_no_difference(sides):
    _, server, engine = sides
    done = tokend("verify", f"http://{engine}{CHAT}", "-a", server.address)
    assert done.returncode == 0 and " 0 different" in done.stdout, done.stdout + done.stderr
