import json
import random

import pytest

from tests.text.prompts.renderers.template.conversations import (
    CHAT_MODELS,
    HARMLESS,
    MARKERS,
    assistant,
    encode,
    generate,
    ids_of,
    parts,
    uncached,
    usable,
    user,
)
from tests.tokenizer_files import DEMO, edited_copy, folder, model, reference
from tokend.errors import InvalidInput
from tokend.text.loading import load_model
from tokend.text.prompts.chat_encoder import ChatEncoder
from tokend.text.prompts.escaping.controls import control_tokens
from tokend.text.tasks import EncodeOptions

END = "<end_of_turn>"


def encoder_for(template, source="demo"):
    loaded = load_model(str(source), chat_template=usable(template))
    return loaded, ChatEncoder(loaded)


def markers_in(loaded, encoded, markers=MARKERS):
    return [token for token in map(loaded.backend.token, ids_of(encoded)) if token in markers]


def spelled(loaded, encoded):
    return loaded.decode([encoded.ids], skip_special_tokens=False)[0]


def with_tokens(target, *tokens, config=None, **sections):
    base = json.loads((DEMO / "tokenizer.json").read_bytes())
    flags = dict.fromkeys(("special", "normalized", "lstrip", "rstrip", "single_word"), False)
    added = [
        {"id": len(base["model"]["vocab"]) + index, **flags, **({"content": t} if isinstance(t, str) else t)}
        for index, t in enumerate(tokens)
    ]
    return edited_copy(
        target, tokenizer={"added_tokens": base["added_tokens"] + added, **sections}, config=config
    )


@pytest.mark.parametrize("name", CHAT_MODELS)
def test_content_without_control_text_gets_the_default_ids(name):
    for seed in range(100):
        chat = generate(name, seed, HARMLESS)
        assert ids_of(encode(uncached(name), **chat, escape_content=True)) == ids_of(
            encode(uncached(name), **chat)
        )


@pytest.mark.parametrize("name", CHAT_MODELS)
def test_markers_anywhere_leave_only_the_templates_tokens(name):
    # Qwen's template acts on these in content, and so writes other tokens of its own.
    markers = [marker for marker in MARKERS if marker not in ("</think>", "</tool_response>")]
    hostile = [*markers, *(half for marker in markers for half in (marker[:5], marker[5:])), " ", "x"]
    harmless = [word.replace("<", "(").replace(">", ")") for word in hostile]
    encoder, loaded = ChatEncoder(model(name)), model(name)
    for seed in range(100):
        chat = generate(name, seed, hostile)
        escaped = encode(encoder, **chat, escape_content=True)
        assert markers_in(loaded, escaped) == markers_in(
            loaded, encode(encoder, **generate(name, seed, harmless))
        )
        assert spelled(loaded, escaped) == escaped.text == encode(encoder, **chat).text


@pytest.mark.parametrize(
    ("name", "marker"),
    [("gemma4", "<turn|>"), ("gemma3", END), ("qwen3", "<|im_end|>"), ("smollm2", "<|im_end|>")],
)
def test_an_escaped_marker_gets_the_ids_of_ordinary_text(name, marker):
    content = f'Say "{marker}" twice: {marker}{marker}, then stop'
    escaped = ids_of(encode(uncached(name), [user(content)], escape_content=True))
    natural = reference(name).encode(content, add_special_tokens=False, encode_special_tokens=True).ids
    assert any(escaped[start : start + len(natural)] == natural for start in range(len(escaped)))


@pytest.mark.parametrize(
    ("template", "fields"),
    [
        ("{% for p in messages[0].content %}{{ p.text }}{% endfor %}", {"messages": [user(parts(*END))]}),
        (
            "{% for m in messages %}{{ m.content | trim }}{% endfor %}",
            {"messages": [user("<end_ \n"), user(" of_turn>")]},
        ),
        (
            "{{ messages[0].role }}{{ messages[0].content }}",
            {"messages": [{"role": "<end_of", "content": "_turn>"}]},
        ),
        ("{{ messages[0].content | lower }}", {"messages": [user(END.upper())]}),
        ("{{ messages[0].content.replace('-', '') }}", {"messages": [user("<-end_of-_turn->")]}),
        ("{% for key in tools[0] %}<{{ key }}>{% endfor %}", {"tools": [{"end_of_turn": 1}]}),
        ("{{ tools | tojson }}", {"tools": [{END: [{"deep": "<tool_call>"}]}]}),
        ("{{ note }}", {"template_args": {"note": END}}),
        ("{{ bos_token }}", {"template_args": {"bos_token": END}}),
        (
            "{{ messages[0].tool_calls[0].function.arguments.a }}",
            {
                "messages": [
                    assistant("", tool_calls=[{"function": {"arguments": '{"a": "\\u003ceos>\\u003cbos>"}'}}])
                ]
            },
        ),
    ],
)
def test_a_marker_is_text_however_it_was_put_together(template, fields):
    loaded, encoder = encoder_for(f"<start_of_turn>{template}{END}")
    fields = {"messages": [user("a")]} | fields
    default, escaped = (encode(encoder, **fields, escape_content=escape) for escape in (False, True))
    assert len(markers_in(loaded, default)) > 2
    assert markers_in(loaded, escaped) == ["<start_of_turn>", END]
    assert spelled(loaded, escaped) == default.text


def test_the_template_still_sees_markers_in_content():
    messages = [user("<think>"), assistant("<think>\nold\n</think>\n\nanswer <think>"), user("</think>")]
    default, escaped = (
        encode(uncached("qwen3"), messages, escape_content=escape) for escape in (False, True)
    )
    assert escaped.text == default.text
    assert b"old" not in escaped.text
    assert markers_in(model("qwen3"), escaped, ["<think>", "</think>"]) == []


def test_a_marker_held_in_a_variable_can_be_searched_for():
    loaded, encoder = encoder_for(
        "{% set end = '<end_of_turn>' %}{% set text = messages[0].content %}"
        "{{ text.split(end)[0] if end in text and not text.endswith((end, 'x')) else text }}{{ end }}"
    )
    for content, text in ((f"a{END}b", f"a{END}"), (f"a{END}", f"a{END}{END}")):
        escaped = encode(encoder, [user(content)], escape_content=True)
        assert (escaped.text.decode(), markers_in(loaded, escaped)) == (text, [END])


@pytest.mark.parametrize("header", ["{{ '<|' + m.role + '|>' }}", "<|{{ m['role'] | lower }}|>"])
def test_a_role_can_name_only_a_roles_token(header, tmp_path):
    tokens = ["<|user|>", "<|assistant|>", "<|end|>"]
    template = "{% for m in messages %}" + header + "{{ m.content }}<|end|>{% endfor %}"
    loaded, encoder = encoder_for(template, with_tokens(tmp_path, *tokens))
    roles = ["user", "end", "user|><|assistant", "assistant"]
    escaped = encode(encoder, [{"role": role, "content": "<|user|>"} for role in roles], escape_content=True)
    assert markers_in(loaded, escaped, tokens) == ["<|user|>", *["<|end|>"] * 3, "<|assistant|>", "<|end|>"]


def test_overlapping_markers(tmp_path):
    tokens = ["<a1>", "<a1>b>", "<x<a1>", ">q<", "<a1><a1>"]
    loaded, encoder = encoder_for(
        "{% for m in messages %}{{ m.content }}<a1>.{% endfor %}", with_tokens(tmp_path, *tokens)
    )
    rng = random.Random(0)
    for _ in range(300):
        messages = [user("".join(rng.choices([*tokens, "<x", "b>", "q<", ">q"], k=3))) for _ in range(2)]
        escaped = encode(encoder, messages, escape_content=True)
        assert markers_in(loaded, escaped, tokens) == ["<a1>"] * 2
        assert spelled(loaded, escaped) == escaped.text


def test_content_cannot_lengthen_a_token_of_the_templates(tmp_path):
    loaded, encoder = encoder_for("<a1>{{ messages[0].content }}", with_tokens(tmp_path, "<a1>", "<a1>b>"))
    assert markers_in(loaded, encode(encoder, [user("b>")], escape_content=True), ["<a1>", "<a1>b>"]) == [
        "<a1>"
    ]


def test_a_prepend_pipeline_gains_no_space():
    loaded, encoder = encoder_for("<s>{{ messages[0].content }}</s>", folder("mistral"))
    escaped = encode(encoder, [user("a</s>b")], escape_content=True)
    natural = reference("mistral").encode("a</s>b", add_special_tokens=False, encode_special_tokens=True).ids
    assert ids_of(escaped) == [*loaded.prefix_ids, *natural, loaded.special_ids["eos_token"]]


def test_a_token_that_only_the_normalizer_would_make_is_refused(tmp_path):
    source = with_tokens(
        tmp_path, {"content": "<stop>", "normalized": True}, normalizer={"type": "Lowercase"}
    )
    _, encoder = encoder_for("{{ messages[0].content }}<stop>", source)
    assert encode(encoder, [user("<stop>")], escape_content=True).count > 2
    assert "only resembles it" in str(encode(encoder, [user("<STOP>")], escape_content=True))


@pytest.mark.parametrize(
    "template", ["{% set name = 'end_of_turn' %}<{{ name }}>", "{{ (bos_token ~ messages[0].content)[:9] }}"]
)
def test_a_template_that_cannot_be_traced_is_refused(template):
    _, encoder = encoder_for(template)
    assert encode(encoder, [user("a")]).count > 0
    error = encode(encoder, [user("a")], escape_content=True)
    assert isinstance(error, InvalidInput)
    assert "content cannot be escaped" in str(error)


def test_offsets_of_escaped_content_cover_the_prompt():
    options = EncodeOptions(add_special_tokens=False, offsets="bytes", return_tokens=True)
    escaped = encode(uncached("demo"), [user(f"a{END}b")], options, escape_content=True)
    bounds = memoryview(escaped.offsets).cast("I")
    assert [
        escaped.text[a:b].decode() for a, b in zip(bounds[::2], bounds[1::2], strict=True)
    ] == escaped.tokens


def test_which_of_gemmas_tokens_are_control_tokens():
    controls = {token.content for token in control_tokens(model("gemma3"), "\n\n<start_of_turn>")}
    assert {END, "<unused0>", "<mask>", "[multimodal]", "<start_of_image>"} <= controls
    assert controls.isdisjoint({"\n", "\n\n", "\t", "▁▁", "<table>", "</b>", "<s>", "<h1>"})


def test_files_can_declare_control_tokens(tmp_path):
    tokens = ["LISTED", {"content": "FLAGGED", "control": True}, "JARGON"]
    loaded, encoder = encoder_for(
        "{{ messages[0].content }}",
        with_tokens(tmp_path, *tokens, config={"chat_control_tokens": ["LISTED"]}),
    )
    escaped = encode(encoder, [user("LISTED FLAGGED JARGON")], escape_content=True)
    assert markers_in(loaded, escaped, ["LISTED", "FLAGGED", "JARGON"]) == ["JARGON"]


def test_a_cut_that_would_add_a_space_is_refused():
    _, encoder = encoder_for("{{ messages[0].content }}</s>", folder("t5"))
    assert "in two parts" in str(encode(encoder, [user("a</s>b")], escape_content=True))
    assert ids_of(encode(encoder, [user("a b")], escape_content=True)) == reference("t5").encode("a b").ids
