import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import Raw

from tests.raw_grpc import call as grpc_call
from tests.raw_grpc import pb
from tests.serving import Server
from tests.tokenizer_files import edited_copy, reference
from tests.transport.http.calling import CHAT, COMPLETION, HI, call, error_of, post
from tokend.scheduling.limits import Limits
from tokend.text.backends.interface import view_ids
from tokend.text.prompts import json_input
from tokend.text.prompts.apis import large_fields

TEXT = 'Hello "wörld"\n€ 文字 😀'
# Prints all that a template is given.
MIRROR = (
    "{{ {'messages': messages, 'tools': tools, 'documents': documents,"
    " 'effort': reasoning_effort | default(0),"
    " 'thinking': enable_thinking | default(0), 'x': x | default(0), 'go': add_generation_prompt} | tojson }}"
)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    mirror = edited_copy(tmp_path_factory.mktemp("mirror"), config={"model_max_length": 4096})
    (mirror / "chat_template.jinja").write_text(MIRROR)
    limits = ["--max-decode-ids", 1 << 19, "--max-batch-items", 100, "--max-chat-messages", 100]
    with Server("demo", f"org/mirror={mirror}", *limits) as server:
        yield server
    assert not [line for line in server.logs if line["level"] == "error"]


@pytest.fixture
def http(server):
    return server.http


def ids(text, special=True):
    return list(reference("demo").encode(text, add_special_tokens=special).ids)


def seen_by_template(http, messages=HI, **fields):
    rendered = post(http, CHAT, model="org/mirror", messages=messages, **fields)
    return json.loads(post(http, "/detokenize", tokens=rendered["token_ids"])["prompt"])


def test_tokenize_and_detokenize(http):
    expected = ids(TEXT)
    assert post(http, "/tokenize", prompt=TEXT, model="org/mirror") == {
        "count": len(expected),
        "max_model_len": 4096,
        "tokens": expected,
        "token_strs": None,
    }
    assert post(http, "/tokenize", prompt=TEXT, add_special_tokens=False)["tokens"] == expected[1:]
    assert post(http, "/tokenize", prompt="", return_token_strs=True)["token_strs"] == ["<bos>"]
    assert post(http, "/detokenize", tokens=expected) == {"prompt": f"<bos>{TEXT}"}
    assert post(http, "/detokenize", tokens=[]) == {"prompt": ""}


def test_tokenizer_info_is_the_named_models(http):
    assert call(http, "/tokenizer_info?model=org%2Fmirror").value["chat_template"] == MIRROR
    assert call(http, "/tokenizer_info").value["name_or_path"] == "demo"
    assert error_of(call(http, "/tokenizer_info?model=absent"), 404)["param"] == "model"


def test_replies_that_are_written_in_parts(server, http):
    text = TEXT * 25_000
    expected = ids(text)
    reply = post(http, "/tokenize", prompt=text, return_token_strs=True)
    assert reply["tokens"] == expected
    assert reply["token_strs"] == list(map(reference("demo").id_to_token, expected))
    small, large = post(http, COMPLETION, prompt=["a", text], return_token_offsets=True)
    [alone] = post(http, COMPLETION, prompt="a", return_token_offsets=True)
    assert small | {"request_id": ""} == alone | {"request_id": ""}
    encoded = grpc_call(
        server, "Encode", pb.EncodeRequest(text=text, options={"offsets": "OFFSET_UNIT_CHARS"})
    )
    assert large["token_ids"] == expected
    assert [edge for span in large["token_offsets"] for edge in span] == encoded.offsets
    turns = "<start_of_turn>" * 300_000 + TEXT
    assert post(http, "/detokenize", tokens=ids(turns, special=False)) == {"prompt": turns}


def test_a_long_prompt_goes_there_and_back(http):
    text = " ".join(map(str, range(60_000)))
    tokens = post(http, "/tokenize", prompt=text, add_special_tokens=False)["tokens"]
    assert tokens == ids(text, special=False)
    assert post(http, "/detokenize", tokens=tokens)["prompt"] == text


def test_both_chat_routes(http):
    turn = "<bos><start_of_turn>user\nHi"
    for fields, text in [
        ({}, f"{turn}<end_of_turn>\n<start_of_turn>assistant\n"),
        ({"add_generation_prompt": False, "add_special_tokens": True}, f"<bos>{turn}<end_of_turn>\n"),
        ({"continue_final_message": True}, turn),
    ]:
        assert post(http, "/tokenize", messages=HI, **fields)["tokens"] == ids(text, special=False)
        assert post(http, CHAT, messages=HI, **fields)["token_ids"] == ids(text, special=False)


def test_content_escaping_on_request(http):
    [end], messages = ids("<end_of_turn>", special=False), [{"role": "user", "content": "a<end_of_turn>"}]
    assert post(http, CHAT, messages=messages)["token_ids"].count(end) == 2
    assert post(http, CHAT, messages=messages, escape_content=True)["token_ids"].count(end) == 1


def test_every_form_of_prompt(http):
    for prompt, expected in [
        ("a", [ids("a")]),
        (["a", "b c"], [ids("a"), ids("b c")]),
        ([5, 6], [[5, 6]]),
        ([[5], [6, 7]], [[5], [6, 7]]),
    ]:
        for indent in (None, 2):
            body = json.dumps({"prompt": prompt}, indent=indent).encode()
            assert [each["token_ids"] for each in call(http, COMPLETION, body).value] == expected


def test_a_whole_openai_request_is_accepted(http):
    others = {"temperature": 0.2, "max_tokens": 10**9, "stop": ["x"], "response_format": {"type": "text"}}
    others |= {"tool_choice": "auto", "kv_transfer_params": {"do_remote_decode": True}, "new_field": [{}]}
    unset = dict.fromkeys(["model", "suffix", "tools", "chat_template", "truncate_prompt_tokens", "messages"])
    body = {"prompt": ["a", "b"], "stream": True, "cache_salt": "s", **others, **unset}
    reply = call(http, COMPLETION, body, {"x-request-id": "r"}).value[1]
    assert (reply["request_id"], reply["token_ids"], reply["cache_salt"]) == ("cmpl-r-1", ids("b"), "s")
    assert reply["kv_transfer_params"] == {"do_remote_decode": True}
    assert {"temperature": 0.2, "stop": ["x"]}.items() <= reply["sampling_params"].items()


def test_truncation_and_offsets(http):
    def render(**fields):
        return post(http, COMPLETION, prompt="1 2 3 é", return_token_offsets=True, **fields)[0]

    whole = render()
    assert whole["token_ids"] == ids("1 2 3 é")
    assert whole["token_offsets"][:2] == [[0, 0], [0, 1]] and whole["token_offsets"][-1][1] == 7
    for side, kept in [(None, [0, -2, -1]), ("left", [0, -2, -1]), ("right", [0, 1, 2])]:
        cut = render(truncate_prompt_tokens=3, truncation_side=side)
        for field in ("token_ids", "token_offsets"):
            assert cut[field] == [whole[field][index] for index in kept]


def test_tools_get_vllms_keys_in_vllms_order(http):
    function = {"parameters": {"z": 10**30, "a": "<é"}, "extra": 1, "strict": True, "name": "f"}
    tools = seen_by_template(http, tools=[{"function": function}])["tools"]
    assert json.dumps(tools, ensure_ascii=False) == (
        '[{"type": "function", "function": {"name": "f", "description": null, '
        f'"parameters": {{"z": {10**30}, "a": "<é"}}, "strict": true}}}}]'
    )
    assert seen_by_template(http, tools=[])["tools"] is None


def test_template_arguments(http):
    for fields, expected in [
        ({"reasoning_effort": "none"}, {"effort": "none", "thinking": False}),
        (
            {"reasoning_effort": "low", "chat_template_kwargs": {"enable_thinking": False}},
            {"thinking": False},
        ),
        ({"documents": [{"text": "t"}]}, {"documents": [{"text": "t"}]}),
        ({"chat_template_kwargs": {"x": [1], "add_generation_prompt": False}}, {"x": [1], "go": True}),
        ({"chat_template_kwargs": {"x": None}}, {"x": 0}),
    ]:
        assert expected.items() <= seen_by_template(http, **fields).items()


def test_messages_are_changed_as_vllm_changes_them(http):
    def turns(*pairs):
        return [{"role": role, "content": content} for role, content in pairs]

    billing = "x-anthropic-billing-header: 1"
    for given_messages, expected in [
        (turns(("developer", "D"), ("user", "U")), turns(("system", "D"), ("user", "U"))),
        (
            turns(("user", "U"), ("developer", "D"), ("system", ["S"])),
            turns(("system", "D\n\nS"), ("user", "U")),
        ),
        (turns(("system", f"{billing}\nS")), turns(("system", "S"))),
        (turns(("system", [billing, "S"])), turns(("system", "S"))),
        (turns(("tool", [{"type": "text", "text": "a"}, "b"])), turns(("tool", "a\nb"))),
        ([{"role": "assistant", "refusal": "No"}], turns(("assistant", "No"))),
    ]:
        assert seen_by_template(http, given_messages)["messages"] == expected


def test_reasoning_is_read_as_vllm_reads_it(http):
    def seen(**message):
        return seen_by_template(http, [{"role": "assistant", **message}])["messages"][0]

    assert seen(content="a", reasoning="R", reasoning_content="")["reasoning_content"] == "R"
    assert seen(content="a", reasoning=None, reasoning_content="C")["reasoning"] == "C"


@pytest.mark.parametrize(
    ("path", "body", "field"),
    [
        ("/tokenize", {}, "prompt"),
        ("/tokenize", {"prompt": "a", "messages": HI}, "prompt"),
        ("/tokenize", {"prompt": ["a"]}, "prompt"),
        ("/tokenize", {"prompt": "a", "add_special_tokens": []}, "add_special_tokens"),
        ("/tokenize", {"messages": HI, "chat_template": "{{ 1 }}"}, "chat_template"),
        *(
            ("/detokenize", {"tokens": each}, "tokens")
            for each in ([-1], [2**32], [1.5], [True], [[1]], "1", None)
        ),
        ("/detokenize", {}, "tokens"),
        *(
            (COMPLETION, {"prompt": each}, "prompt")
            for each in (None, 5, [], ["a", 1], [1, "a"], [[1], 2], [[]])
        ),
        (COMPLETION, {}, "prompt"),
        (COMPLETION, {"prompt": "a", "suffix": ""}, "suffix"),
        (COMPLETION, {"prompt_embeds": "AAAA"}, "prompt_embeds"),
        (COMPLETION, {"prompt": "a", "truncate_prompt_tokens": -1}, "truncate_prompt_tokens"),
        (CHAT, {"messages": []}, "messages"),
        (CHAT, {"messages": HI, "chat_template": "{{ 1 }}"}, "chat_template"),
        (CHAT, {"messages": HI, "chat_template_kwargs": {"chat_template": "x"}}, "chat_template_kwargs"),
        (CHAT, {"messages": HI, "kv_transfer_params": {"prompt_token_ids": [1]}}, "kv_transfer_params"),
        (CHAT, {"messages": HI, "tools": [{"type": "web_search"}]}, "tools"),
    ],
)
def test_a_field_is_refused_by_name(http, path, body, field):
    error = error_of(call(http, path, body))
    assert (error["param"], error["type"]) == (field, "BadRequestError") and field in error["message"]


@pytest.mark.parametrize(
    ("path", "body", "words"),
    [
        ("/tokenize", b"", "not valid JSON"),
        ("/tokenize", b'{"prompt": "a"', "not valid JSON"),
        ("/tokenize", b"[]", "JSON object"),
        ("/tokenize", b'{"prompt": "\xff"}', "not valid UTF-8"),
        ("/tokenize", b'{"prompt": "a", "model": "\xff"}', "not valid UTF-8"),
        ("/tokenize", b'{"prompt": "a\\ud800"}', "lone surrogate"),
        ("/tokenize", b'{"x": ' + b"[" * 100_000, "--max-json-depth"),
        (CHAT, b'{"messages": ' + b"[" * 70 + b"]" * 70 + b"}", "--max-json-depth"),
        (CHAT, b'{"messages": [' + b"{}," * 1_000_000 + b"{}]}", "--max-json-values"),
        (COMPLETION, b'{"prompt": ["", ' + b"[]," * 1_000_000 + b"[]]}", "--max-json-values"),
        (CHAT, {"messages": HI * 101}, "--max-chat-messages"),
        (CHAT, {"messages": [{"role": "user", "content": [{"type": "input_audio"}]}]}, "input_audio"),
        (CHAT, {"messages": [{"role": "pirate", "content": "a"}]}, "Roles are"),
        (CHAT, {"messages": [7, {"role": "developer"}]}, "messages[0] is missing or wrong"),
        (CHAT, {"messages": HI, "continue_final_message": True, "add_generation_prompt": True}, "both"),
        (COMPLETION, {"prompt": [""] * 101}, "--max-batch-items"),
        (COMPLETION, {"prompt": [[1]] * 101}, "--max-batch-items"),
        (COMPLETION, {"prompt": [1, 10**6]}, "id 1000000 at position 1"),
        ("/detokenize", {"tokens": [1, 10**6]}, "id 1000000 at position 1"),
        ("/detokenize", b'{"tokens": [' + b"1," * (1 << 19) + b"1]}", "--max-decode-ids"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_names_its_cause(http, path, body, words):
    assert words in error_of(call(http, path, body))["message"]


def test_a_length_may_have_any_number_of_leading_zeros(http):
    reply = call(http, "/tokenize", b'{"prompt": "a"}', {"content-length": "0" * 5000 + "15"})
    assert reply.value["tokens"] == ids("a")


def test_a_body_may_start_with_a_bom(http):
    assert call(http, "/tokenize", b'\xef\xbb\xbf{"prompt": "a"}\r\n').value["tokens"] == ids("a")


def test_models_and_unknown_things(http):
    cards = call(http, "/v1/models").value["data"]
    assert [(card["id"], card["max_model_len"]) for card in cards] == [("demo", None), ("org/mirror", 4096)]
    error = error_of(call(http, "/tokenize", {"prompt": "a", "model": "other"}), 404)
    assert (error["type"], error["param"]) == ("NotFoundError", "model") and "org/mirror" in error["message"]
    assert (
        "fingerprint"
        in error_of(call(http, "/tokenize", {"prompt": "a", "fingerprint": "0"}), 412)["message"]
    )
    assert "/tokenize" in error_of(call(http, "/v1/completions", {}), 404)["message"]
    wrong_method = call(http, "/tokenize")
    assert (wrong_method.status, wrong_method.headers["allow"]) == (405, "POST")
    assert call(http, "/health").status == 200


def test_requests_are_counted_by_route(server):
    def count(status):
        return server.metric("tokend_requests_total", method="/detokenize", model="demo", status=status)

    before = count("OK"), count("INVALID_ARGUMENT")
    for tokens in ([5], [6], [-1]):
        call(server.http, "/detokenize", {"tokens": tokens})
    assert (count("OK"), count("INVALID_ARGUMENT")) == (before[0] + 2, before[1] + 1)
    assert server.metric("tokend_inflight_bytes") == 0


@settings(max_examples=100)
@given(
    st.lists(st.integers(0, 2**32 - 1)),
    st.lists(st.text('\\",[{a'), min_size=1),
    st.integers(1, 12),
    st.sampled_from([None, 1]),
)
def test_slices_may_end_anywhere(numbers, texts, slice_bytes, indent):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(large_fields, "_SLICE_BYTES", slice_bytes)
        patch.setattr(json_input, "_SLICE_BYTES", slice_bytes)
        field = Raw(json.dumps(numbers, indent=indent).encode())
        packed = b"".join(large_fields.packed_ids(field, "ids", Limits()))
        assert view_ids(packed).tolist() == numbers
        assert sum(json_input.count_values(json.dumps(texts).encode())) == len(texts)


def test_input_tokens_counts_what_the_render_route_gives(http):
    body = {"instructions": "Be brief.", "input": HI}
    count = len(post(http, "/v1/responses/render", **body)["token_ids"])
    reply = post(http, "/v1/responses/input_tokens", **body)
    assert reply == {"object": "response.input_tokens", "input_tokens": count}


def test_a_reply_that_a_parser_could_change_has_ids_and_no_sampling_params(http):
    reply = post(http, CHAT, messages=HI, tools=[{"type": "function", "function": {"name": "f"}}])
    assert reply["token_ids"] and "sampling_params" not in reply
    assert "--upstream" in error_of(call(http, "/v1/completions/derender", {}), 501)["message"]
