"""Whole request bodies through every way in: HTTP, gRPC, the encode stream, the commands and SDKs."""

import asyncio
import json

import pytest

from conformance.suites import SUITES
from tests.serving import Server, tokend
from tests.tokenizer_files import edited_copy, folder
from tests.transport.http.calling import CHAT, HI, call, error_of, post
from tokend_client import AsyncClient, FingerprintMismatch, InvalidArgument, TokendError

MESSAGES, RESPONSES = "/v1/messages/render", "/v1/responses/render"
COUNT = "/v1/messages/count_tokens"
APIS = {CHAT: "chat", "/v1/completions/render": "completions", MESSAGES: "messages", RESPONSES: "responses"}
CASES = [case for case in SUITES[0].cases()[:120] if case.path in APIS]
TOOLS = [{"type": "function", "function": {"name": "f"}}]
# As many real ones do, it passes over tools, and over roles that it does not know.
CARELESS = (
    "{% for m in messages if m.role in ['system', 'user'] %}{{ m.content | trim | tojson }}{% endfor %}"
)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    careless = edited_copy(tmp_path_factory.mktemp("careless"), config={"model_max_length": 8})
    (careless / "chat_template.jinja").write_text(CARELESS)
    with Server("demo", f"careless={careless}") as server:
        yield server
    assert not [line for line in server.logs if line["level"] == "error"]


@pytest.mark.parametrize("coalesce", [False, True])
async def test_grpc_gives_what_http_gives(server, coalesce):
    def over_http(case):
        reply = call(server.http, case.path, case.body).value
        if isinstance(reply, dict) and "error" in reply:
            return reply["error"]["message"]
        return [each["token_ids"] for each in (reply if isinstance(reply, list) else [reply])]

    async def over_grpc(case):
        try:
            return [each.ids for each in await client.render_prompts(case.body, APIS[case.path])]
        except InvalidArgument as error:
            return str(error)

    streamed = server.metric("tokend_requests_total", method="EncodeStream", status="OK")
    async with AsyncClient(server.address, coalesce=coalesce) as client:
        answers = await asyncio.gather(*map(over_grpc, CASES))
    assert answers == list(map(over_http, CASES))
    assert {type(answer) for answer in answers} == {list, str}
    assert (server.metric("tokend_requests_total", method="EncodeStream", status="OK") > streamed) == coalesce


def test_the_clients_render(server):
    body = {"messages": HI, "truncate_prompt_tokens": 4}
    with server.client() as client:
        whole = client.render({"messages": HI}).ids
        for form in (body, json.dumps(body), json.dumps(body).encode()):
            assert client.render(form).ids == whole[-4:]
        shown = client.render(body, return_tokens=True, return_text=True)
        assert (shown.ids, len(shown.tokens), shown.truncated) == (whole[-4:], 4, True) and "Hi" in shown.text
        assert client.render(body, max_tokens=2).ids == whole[:2]
        assert client.render({"prompt": "a"}, "completions").ids == client.encode("a").ids
        with pytest.raises(InvalidArgument, match="render_prompts"):
            client.render({"prompt": ["a", "b"]}, "completions")
        with pytest.raises(InvalidArgument, match="choose from"):
            client.render(body, "anthropic")


def test_which_model_renders(server):
    def text(client, name=None, model=None):
        return client.render({"model": name, "messages": HI}, model=model, return_text=True).text

    with server.client(model="careless") as client:
        assert text(client) == text(client, "demo", model="careless") == '"Hi"' != text(client, "demo")
        pins = {model.name: model.fingerprint for model in client.info().models}
        assert [model.uses_tools for model in client.info().models] == [True, False]
        with pytest.raises(FingerprintMismatch):
            client.render({"messages": HI, "fingerprint": pins["demo"]})
    with server.client(fingerprint=pins) as client:
        assert text(client, "careless") == '"Hi"'


def run_count(server, body, *flags):
    return tokend("count", "--chat", "-a", server.address, *flags, input=json.dumps(body).encode())


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (CHAT, {"messages": [{"role": "developer", "content": "Be brief."}, *HI], "tools": TOOLS}),
        (MESSAGES, {"system": "Be brief.", "messages": HI}),
        (RESPONSES, {"instructions": "Be brief.", "input": "Hi"}),
    ],
)
def test_the_command_counts_what_http_counts(server, path, body):
    done = run_count(server, body, "--api", APIS[path])
    assert (int(done.stdout), done.stderr) == (len(post(server.http, path, **body)["token_ids"]), "")
    assert int(done.stdout) > post(server.http, "/tokenize", messages=HI)["count"]


def test_tokenize_overlooks_anthropics_system_as_vllm_does(server):
    assert post(server.http, "/tokenize", messages=HI, system="S") == post(
        server.http, "/tokenize", messages=HI
    )


def test_the_command_warns_of_dropped_text(server):
    messages = [{"role": "user", "content": ' "Hi"\n'}, {"role": "usr", "content": "Hi"}]
    body = {"messages": [*messages, {"role": "user", "contnet": "Hi"}], "tools": TOOLS}
    done = run_count(server, body, "--model", "careless")
    assert done.returncode == 0
    assert "leaves out messages[1].content, messages[2].contnet, tools of the input" in done.stderr


def test_verify_sends_each_body_to_its_own_route(server, tmp_path):
    bodies = [{"model": "demo", "system": "S", "messages": HI}, {"instructions": "S", "input": "Hi"}]
    (tmp_path / "p.jsonl").write_text("\n".join(map(json.dumps, bodies)))
    done = tokend("verify", server.http, "-a", server.address, "-f", tmp_path / "p.jsonl")
    assert done.stdout == "2 same, 0 different, 0 skipped\n"


@pytest.mark.parametrize(
    ("field", "body"),
    [
        ("previous_response_id", {"previous_response_id": "resp_1"}),
        ("conversation", {"conversation": "conv_1"}),
        ("prompt", {"prompt": {"id": "pmpt_1"}}),
        ("input", {"input": [{"type": "item_reference", "id": "msg_1"}]}),
        ("input", {"input": [{"type": "reasoning", "encrypted_content": "x"}]}),
        ("truncation", {"truncation": "auto"}),
    ],
)
def test_what_only_the_engine_knows_is_refused_by_name(server, field, body):
    assert error_of(call(server.http, RESPONSES, {"input": "Hi", **body}))["param"] == field


def test_truncation_to_the_context_leaves_room_for_one_id(server):
    body = {"model": "careless", "input": "1 2 3 4 5 6 7 8 9"}
    whole = post(server.http, RESPONSES, **body)["token_ids"]
    assert post(server.http, RESPONSES, **body, truncation="auto")["token_ids"] == whole[:1] + whole[-6:]


def test_gemma4_gets_parts_in_a_body_but_not_in_encode_chat():
    messages = [{"role": "system", "content": "Be brief."}, *HI]
    with Server(folder("gemma4")) as server, server.client() as client:
        chat = client.encode_chat(messages, return_text=True)
        ids = post(server.http, CHAT, messages=messages)["token_ids"]
    assert "Be brief.<turn|>" in chat.text
    end_of_turn = chat.ids.index(106)
    assert ids == [*chat.ids[:end_of_turn], 236743, *chat.ids[end_of_turn:]]


@pytest.mark.parametrize(
    ("body", "words"), [({}, "must be given"), ({"prompt": "a", "messages": HI}, "both")]
)
def test_tokenize_takes_a_prompt_or_messages(server, body, words):
    assert words in error_of(call(server.http, "/tokenize", body))["message"]


def test_odd_parts(server):
    def ids(*parts):
        return post(server.http, CHAT, messages=[{"role": "tool", "content": parts}])["token_ids"]

    assert ids({"type": "tool_reference", "name": "moon"}, {"type": "text", "text": None}) == ids("moon")
    assert ids({"thinking": "x"}) == ids("x")


def test_count_tokens(server):
    tools = [{"name": "f", "input_schema": {}}]
    body = {"model": "demo", "system": "Be brief.", "messages": HI, "tools": tools}
    count = len(post(server.http, MESSAGES, **body)["token_ids"])
    for path in (COUNT, f"{COUNT}?beta=true"):
        assert post(server.http, path, **body)["input_tokens"] == count
    reply = call(server.http, COUNT, body | {"model": "other"})
    assert (reply.status, reply.value["type"]) == (404, "error")
    assert reply.value["error"]["type"] == "not_found_error"


def test_tokenizer_info(server):
    info = call(server.http, "/tokenizer_info").value
    assert (info["bos_token"], info["eos_token"]) == ("<bos>", "<eos>") and info["tokenizer_class"]
    assert "<start_of_turn>" in info["chat_template"] and info["added_tokens_decoder"]["2"] == "<bos>"


CHAT_BODIES = {
    CHAT: {"messages": HI},
    MESSAGES: {"messages": HI},
    RESPONSES: {"input": "Hi"},
    COUNT: {"messages": HI},
    "/tokenize": {"messages": HI},
}


def test_chats_are_refused_where_vllm_has_its_own_renderer(tmp_path):
    config = {"architectures": ["Qwen4MoeForConditionalGeneration"]}
    (edited_copy(tmp_path) / "config.json").write_text(json.dumps(config))
    with Server(tmp_path) as server, server.client() as client:
        for path, body in CHAT_BODIES.items():
            reply = call(server.http, path, body)
            assert reply.status == 501 and "--tokenizer-mode qwen4" in reply.value["error"]["message"]
        with pytest.raises(TokendError, match="--tokenizer-mode qwen4"):
            client.render({"messages": HI})
        ids = post(server.http, "/tokenize", prompt="Hi")["tokens"]
        assert ids == client.encode("Hi").ids == client.render({"prompt": "Hi"}, "completions").ids
        assert "Hi" in client.decode(client.encode_chat(HI).ids)


def test_max_model_len_holds_on_grpc_and_after_fitting_but_not_for_counting():
    long = [{"role": "user", "content": "1" * 100}, {"role": "assistant", "content": "No."}, *HI]
    with Server("demo", "--max-model-len", "48") as server, server.client() as client:
        for options in ({}, {"return_tokens": True}, {"fit_tokens": 500}):
            with pytest.raises(InvalidArgument, match="maximum context length is 48"):
                client.render({"messages": long}, **options)
        assert client.render({"messages": long}, fit_tokens=47).ids == client.render({"messages": HI}).ids
        assert post(server.http, COUNT, messages=long, max_tokens=500)["input_tokens"] > 100
        assert len(client.encode("1" * 100).ids) > 100


@pytest.mark.parametrize("path", ["/tokenize", "/v1/completions/render"])
def test_a_prompt_cannot_be_escaped(server, path):
    error = error_of(call(server.http, path, {"prompt": "<eos>", "escape_content": True}))
    assert error["param"] == "escape_content" and "split_special_tokens" in error["message"]
    assert call(server.http, path, {"prompt": "<eos>", "escape_content": False}).status == 200


def test_anthropics_image_at_a_url_is_refused_since_vllm_hashes_the_file(server):
    image = {
        "type": "image",
        "source": {"type": "url", "url": "cat.jpg"},
        "width": 9,
        "height": 9,
        "uuid": "cat",
    }
    error = error_of(call(server.http, MESSAGES, {"messages": [{"role": "user", "content": [image]}]}))
    assert error["message"].startswith("messages[0].content[0] is an image at a URL")
