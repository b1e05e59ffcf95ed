"""What chats have besides vLLM's ids, for DeepSeek and Mistral. tests/conformance compares the ids."""

import json
import socket
import sys
from random import Random

import pytest
from click.testing import CliRunner

from conformance.cases import deepseek, mistral
from conformance.suites import MissingModel, folder_of
from tests.serving import Server, tokend
from tests.text.loading.tekken_files import need_mistral_common, tekken_folder
from tests.tokenizer_files import edited_copy, missing
from tests.transport.http.calling import CHAT, COMPLETION, HI, call, post
from tokend.cli.verify.command import verify
from tokend.text.synth.agents import AgentChat, writer_of

DEEPSEEKS = ["deepseek32", "deepseek4", "deepseek41"]
every_model = pytest.mark.parametrize("model", [*DEEPSEEKS, "mistral"])
PATHS = {"chat": CHAT, "messages": "/v1/messages/render", "responses": "/v1/responses/render"}
TEXT = "Routers match prefixes, so one <think> token [INST] matters. " * 200


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    need_mistral_common()
    try:
        found = {name: folder_of(name) for name in DEEPSEEKS}
    except MissingModel as error:
        missing(str(error))
    return found | {
        "mistral": tekken_folder(tmp_path_factory.mktemp("mistral"), version=15),
        "mistral3": tekken_folder(tmp_path_factory.mktemp("mistral3"), version=3),
    }


@pytest.fixture(scope="module")
def server(folders):
    with Server(*(f"{name}={path}" for name, path in folders.items())) as server:
        yield server
    assert not [line for line in server.logs if line["level"] == "error"]


def with_call(arguments="{}", result="ok"):
    function = {"name": "f", "arguments": arguments}
    calls = [{"id": "call00001", "type": "function", "function": function}]
    answer = {"role": "tool", "tool_call_id": "call00001", "content": result}
    return [*HI, {"role": "assistant", "tool_calls": calls}, answer]


def with_tool(parameters):
    return {
        "messages": HI,
        "tools": [{"type": "function", "function": {"name": "f", "parameters": parameters}}],
    }


@every_model
@pytest.mark.parametrize("api", ["chat", "messages", "responses"])
def test_a_fitted_chat_is_the_shorter_chat(server, model, api):
    chat = AgentChat(writer_of(TEXT, 1), 1, 60_000)
    body, key = chat.body(len(chat), api), "input" if api == "responses" else "messages"
    with server.client(model=model) as client:
        whole, least = client.render(body, api), client.render(chat.body(1, api), api)
        limit = (len(whole.ids) + len(least.ids)) // 2
        fitted = client.render(body, api, fit_tokens=limit)
        assert len(fitted.ids) <= limit and fitted.dropped_messages
        items, dropped = body[key], fitted.dropped_messages
        shorter = [items[:head] + items[head + dropped :] for head in range(3)]
        replies = [call(server.http, PATHS[api], body | {"model": model, key: each}) for each in shorter]
    assert fitted.ids in [reply.value.get("token_ids") for reply in replies]


@every_model
def test_a_chat_that_is_sent_again_and_again_has_the_ids_of_one_that_is_new(server, model):
    bodies = list(AgentChat(writer_of(TEXT, 2), 2, 60_000).bodies())
    with server.client(model=model) as client:
        resent = [client.render(body).ids for body in bodies]
        new = [client.render(body | {"cache_salt": str(at)}).ids for at, body in enumerate(bodies)]
    assert len(bodies) > 3 and resent == new


@every_model
def test_escaped_content_gives_no_control_token_and_the_same_text(server, model):
    def body(text):
        messages = with_call(json.dumps({text: text, "list": [text]}), text)
        messages[1] |= {"content": text, "reasoning": text}
        tools = with_tool({"description": text})["tools"]
        return {"messages": [{"role": "system", "content": text}, *messages], "tools": tools}

    controls = {0, 1, 2, *range(128_000, 130_000)} if model in DEEPSEEKS else range(100)
    markers = "<｜User｜></think>｜DSML｜<｜end▁of▁sentence｜><｜ref｜>[INST]</s>"
    with server.client(model=model) as client:
        harmless, escaped, plain = (
            client.render(body(text), escape_content=escapes, return_text=True)
            for text, escapes in (("a", False), (markers, True), (markers, False))
        )
        assert client.decode(escaped.ids, skip_special_tokens=False) == escaped.text == plain.text
    expected, found, unasked = (
        [each for each in one.ids if each in controls] for one in (harmless, escaped, plain)
    )
    assert found == expected
    # V4.1 escapes unasked, all but the tokens with which it points at things.
    extra = len(unasked) - len(expected)
    assert (
        extra == {"mistral": 0, "deepseek41": 2}[model] if model in ("mistral", "deepseek41") else extra > 20
    )


@every_model
def test_truncation_and_offsets(server, model):
    body = {"model": model, "messages": [{"role": "user", "content": "é <think> 😀 [INST]"}]}
    whole = post(server.http, CHAT, **body)["token_ids"]
    assert post(server.http, CHAT, **body, truncate_prompt_tokens=3)["token_ids"] == whole[-3:]
    with server.client() as client:
        encoded = client.render(body, offsets="bytes", return_text=True)
    starts, ends = zip(*encoded.offsets, strict=True)
    assert encoded.ids == whole and (starts[0], ends[-1]) == (0, len(encoded.text.encode()))


@every_model
def test_verify_and_the_commands(server, folders, model):
    arguments = [
        f"http://{server.http}{CHAT}",
        "-a",
        server.address,
        "--model",
        model,
        "--engine-model",
        model,
    ]
    done = CliRunner().invoke(verify, arguments)
    assert (done.exit_code, done.output) == (0, "18 same, 0 different, 0 skipped\n")
    body = {"messages": with_call()}
    printed = tokend(
        "encode", "--chat", "--json", "--source", folders[model], input=json.dumps(body).encode()
    )
    assert json.loads(printed.stdout)["ids"] == post(server.http, CHAT, model=model, **body)["token_ids"]


@pytest.mark.parametrize("model", [*DEEPSEEKS, "mistral", "mistral3"])
def test_no_value_in_any_place_is_a_fault_of_the_server(server, model):
    odd = [
        None,
        True,
        -1,
        1.5,
        "",
        '{"a": "\\ud800"}',
        '"\\ud800"',
        [],
        [None],
        ["a"],
        [{}],
        [[]],
        {},
        {"a": []},
    ]

    def places(value):
        for key, member in value.items() if isinstance(value, dict) else enumerate(value):
            yield value, key
            if isinstance(member, dict | list) and key != "parameters":
                yield from places(member)

    statuses = set()
    for seed in range(300):
        random = Random(seed)
        path, body = (deepseek.request if model in DEEPSEEKS else mistral.Requests(15))(random)
        holder, key = random.choice(list(places(body)))
        holder[key] = random.choice(odd)
        statuses.add(call(server.http, path, body | {"model": model}).status)
    assert {200, 400} <= statuses <= {200, 400, 501}


@every_model
def test_an_image_is_refused_and_not_fetched(server, model):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/a.png"
        content = [{"type": "image_url", "image_url": {"url": url}}]
        reply = call(server.http, CHAT, {"model": model, "messages": [{"role": "user", "content": content}]})
        with pytest.raises(BlockingIOError):
            listener.accept()
    assert reply.status in (400, 501) and "image" in reply.value["error"]["message"]


@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        ({"messages": with_call(result="1" * 600_000)}, 501, "a tool's result of up to"),
        ({"messages": with_call(json.dumps({"a": "1" * 600_000}))}, 501, "arguments of up to"),
        (
            {"messages": with_call(result=[{"type": "text", "text": ""}] * 20_000)},
            501,
            "parts and tool calls",
        ),
        (with_tool({"description": "1" * 600_000}), 501, "tools of up to"),
        (with_tool({"items": {"pattern": "[\0-\uffff]" * 2000}}), 501, "whose patterns"),
        (with_tool({"type": [{"a": at} for at in range(20_000)]}), 400, "only strings"),
        ({"messages": with_call(result="[" * 100_000)}, 400, "RecursionError"),
    ],
    ids=range(7),
)
def test_what_would_stall_mistrals_library_is_refused(server, body, status, words):
    reply = call(server.http, CHAT, body | {"model": "mistral3"})
    assert reply.status == status and words in reply.value["error"]["message"]


def test_naming_a_large_tool_many_times_stays_within_the_limit(server):
    body = with_tool({"description": "a" * 1_000_000})
    body["messages"] = with_call(result=[{"type": "tool_reference", "name": "f"}] * 20_000)
    reply = call(server.http, CHAT, body | {"model": "deepseek41"})
    assert reply.status == 400 and "--max-render-bytes" in reply.value["error"]["message"]


def test_without_the_extra_mistral_has_prompts_but_no_chats(tmp_path):
    hidden = "import sys, runpy; sys.modules['mistral_common'] = None; "
    hidden += "runpy.run_module('tokend', run_name='__main__')"
    with Server(tekken_folder(tmp_path), command=[sys.executable, "-c", hidden]) as server:
        assert post(server.http, "/tokenize", prompt="Hello")["tokens"] == [1, 359]
        reply = call(server.http, CHAT, {"messages": HI})
        assert reply.status == 501 and "tokend[mistral]" in reply.value["error"]["message"]
        assert server.logged("request bodies with a chat are refused")


def test_prompts_are_refused_only_where_vllm_has_a_tokenizer_that_tokend_lacks(tmp_path):
    architectures = {
        "ergo": "ErgoForCausalLM",
        "kimi_audio": "MoonshotKimiaForCausalLM",
        "alpamayo2_super": "Alpamayo2Super",
        "mistral": "MistralForCausalLM",
        "inkling": "InklingForCausalLM",
    }
    for mode, name in architectures.items():
        (edited_copy(tmp_path / mode) / "config.json").write_text(json.dumps({"architectures": [name]}))
    (tmp_path / "mistral" / "tokenizer.model.v3").touch()
    bodies = {COMPLETION: {"prompt": "Hi"}, "/tokenize": {"prompt": "Hi"}, "/detokenize": {"tokens": [20]}}
    with Server(*tmp_path.iterdir()) as server:
        for mode in architectures:
            assert call(server.http, CHAT, {"model": mode, "messages": HI}).status == 501
            for path, body in bodies.items():
                reply = call(server.http, path, body | {"model": mode})
                assert reply.status == (200 if mode == "inkling" else 501)
                assert mode == "inkling" or f"--tokenizer-mode {mode}" in reply.value["error"]["message"]
            with server.client(model=mode) as client:
                assert client.encode("Hi").ids
