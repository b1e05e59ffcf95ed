import copy
import dataclasses
import gc
import json
from datetime import datetime

import pytest
from msgspec import Raw

from tests.text.prompts.renderers.template.conversations import (
    BARE,
    CHAT_MODELS,
    assistant,
    body,
    encode,
    ids_of,
    parts,
    request,
    uncached,
    usable,
    user,
)
from tests.tokenizer_files import edited_copy, model
from tokend.errors import InvalidInput, OverLimit, StartupError, TooSlow
from tokend.scheduling.batch import ON_LOOP
from tokend.text.loading import load_model
from tokend.text.prompts import budget, chat_encoder
from tokend.text.prompts.apis.requests import ChatCompletions
from tokend.text.prompts.chat_encoder import ChatEncoder
from tokend.text.prompts.renderers.template.jinja.resuming import RenderContext
from tokend.text.prompts.request_limits import RequestLimits
from tokend.text.tasks import EncodeOptions


def encoder_for(template, **limits):
    return ChatEncoder(load_model("demo", chat_template=usable(template)), RequestLimits(**limits))


def render(template, messages=None, **fields):
    return encoder_for(template).render(body(messages or [user("Hi")], **fields))


def without_template_file(target, **config):
    edited_copy(target, config=config)
    (target / "chat_template.jinja").unlink()
    return target


@pytest.mark.parametrize("name", ["gemma4", "gemma3"])
def test_one_turn_has_one_bos(name):
    assert ids_of(encode(uncached(name), [user("Hi")])) == [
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


@pytest.mark.parametrize(("name", "marker"), [("gemma4", "<turn|>"), ("gemma3", "<end_of_turn>")])
def test_a_marker_in_content_is_a_token_unless_escaped(name, marker):
    messages = [user("Hi" + marker)]
    assert ids_of(encode(uncached(name), messages)).count(106) == 2
    assert ids_of(encode(uncached(name), messages, escape_content=True)).count(106) == 1


def test_named_templates_in_the_config(tmp_path):
    named = [{"name": name, "template": usable(name.upper())} for name in ("default", "tool_use", "rag")]
    encoder = ChatEncoder(load_model(str(without_template_file(tmp_path, chat_template=named))))
    assert encoder.render(body([user("a")])) == "DEFAULT"
    assert encoder.render(body([user("a")], tools=[{}])) == "TOOL_USE"


def test_the_processors_template_comes_first_only_with_a_processor(tmp_path):
    without_template_file(tmp_path)
    (tmp_path / "chat_template.json").write_text('\ufeff{"chat_template": "processor"}\r\n')
    assert load_model(str(tmp_path)).chat_templates == {"default": "processor"}
    without_template_file(tmp_path, chat_template="config")
    assert load_model(str(tmp_path)).chat_templates == {"default": "config"}
    (tmp_path / "preprocessor_config.json").write_text('{"image_processor_type": "Any"}')
    assert load_model(str(tmp_path)).chat_templates == {"default": "processor", "tool_use": "config"}


@pytest.mark.parametrize("name", CHAT_MODELS)
def test_a_template_that_is_cut_before_its_turns_is_no_template(name):
    loaded = model(name)
    lines = loaded.chat_templates["default"].splitlines(keepends=True)
    assert ChatEncoder(loaded).templates.template(has_tools=False)
    for count in range(min(len(lines), 4)):
        cut = dataclasses.replace(loaded, chat_templates={"default": "".join(lines[:count])})
        with pytest.raises(InvalidInput, match="has a chat template that"):
            ChatEncoder(cut).templates.template(has_tools=False)


@pytest.mark.parametrize(
    ("template", "reason"),
    [
        (None, "has no chat template"),
        (7, "has no chat template"),
        ("{% if %}", "not valid Jinja (line 1"),
        ("{{ bos_token }}\n", "leaves out the user's text"),
        ("{% if tools %}{{ messages[0].content }}{% endif %}", "leaves out the user's text"),
        ([{"name": "rag", "template": "x"}], "no default chat template, only ['rag']"),
    ],
)
def test_a_model_without_a_usable_template_still_encodes_text(tmp_path, template, reason):
    loaded = load_model(str(without_template_file(tmp_path, chat_template=template)))
    assert loaded.encode([b"Hi"], BARE) == model("demo").encode([b"Hi"], BARE)
    error = encode(ChatEncoder(loaded), [user("a")])
    assert reason in str(error)
    assert "--chat-template" in str(error)


@pytest.mark.parametrize("template", ["{% for %}", "{{ x | no_such_filter }}", "{% break %}", " \n"])
def test_a_broken_template_from_the_flag_stops_start_up(template):
    with pytest.raises(StartupError, match="--chat-template"):
        load_model("demo", chat_template=template)


def test_the_flag_changes_the_fingerprint_but_line_ends_do_not():
    plain, first, second, saved_on_windows = (
        load_model("demo", chat_template=template).fingerprint for template in (None, "a\nb", "b", "a\r\nb")
    )
    assert len({plain, first, second}) == 3
    assert saved_on_windows == first


def test_strftime_now():
    before = datetime.now().strftime("%d %b %Y")
    assert render("{{ strftime_now('%d %b %Y') }}") in (before, datetime.now().strftime("%d %b %Y"))


def test_generation_and_break():
    template = (
        "{% for m in messages %}{% generation %}{{ m.content }}{% endgeneration %}{% break %}{% endfor %}"
    )
    assert render(template, [user("a"), user("b")]) == "a"


def test_a_refusal_carries_the_templates_message():
    with pytest.raises(InvalidInput, match="Roles are system, user, assistant and tool"):
        uncached("demo").render(body([{"role": "bard", "content": ""}]))


def test_tojson_keeps_order_brackets_accents_and_integers():
    assert render("{{ tools[0] | tojson }}", tools=[{"z": "<é", "a": 1}]) == '{"z": "<é", "a": 1}'


@pytest.mark.parametrize(
    ("given", "seen"),
    [
        ('{"z":1,"a":"é"}', {"z": 1, "a": "é"}),
        ({"k": 2}, {"k": 2}),
        ("", {}),
        (None, {}),
        ("{oops", {}),
        ("[1]", {}),
    ],
)
def test_tool_call_arguments_reach_the_template_as_an_object(given, seen):
    messages = [assistant(None, tool_calls=[{"function": {"name": "f", "arguments": given}}])]
    untouched = copy.deepcopy(messages)
    rendered = render("{{ messages[0].tool_calls[0].function.arguments | tojson }}", messages)
    assert rendered == json.dumps(seen, ensure_ascii=False)
    assert messages == untouched


@pytest.mark.parametrize(
    ("content", "text"),
    [
        (parts("a", "", "b"), "a\nb"),
        (["a", {"type": "input_text", "text": "b"}], "a\nb"),
        ([], ""),
        (None, ""),
    ],
)
def test_a_template_that_wants_a_string_gets_one(content, text):
    assert render("[{{ messages[0].content }}]", [user(content)]) == f"[{text}]"


def test_each_role_gets_the_form_of_content_that_the_template_can_read():
    template = (
        "{% macro show(items) %}{% for item in items %}({{ item.text }}){% endfor %}{% endmacro %}"
        "{% for m in messages %}{{ show(m.content) if m.role == 'user' else m.content }}{% endfor %}"
    )
    messages = [user("a"), assistant(parts("b", "c")), user(parts("d", "e"))]
    assert render(template, messages) == "(a)b\nc(d)(e)"


def test_macros_do_not_keep_a_chat_until_the_next_collection():
    template = "{% macro f(n) %}{{ f(n - 1) if n else messages[0].content }}{% endmacro %}{{ f(2) }}"
    gc.collect()
    gc.disable()
    try:
        assert render(template) == "Hi"
        assert not [each for each in gc.get_objects() if type(each) is RenderContext]
    finally:
        gc.enable()


def test_continuing_the_final_message():
    fields = {"add_generation_prompt": False, "continue_final_message": True}
    assert render("{{ messages[0].content }}!", [assistant("so ")], **fields) == "so "
    assert render("{{ messages[0].content | trim }}!", [assistant("so ")], **fields) == "so"
    with pytest.raises(InvalidInput, match="leaves out"):
        render("nothing", [assistant("so ")], **fields)
    changing = encoder_for("{{ messages[0].content[1:] }}")
    assert changing.render(body([assistant("so ")], **fields)) == "o "
    with pytest.raises(InvalidInput, match="leaves out"):
        changing.render(ChatCompletions(messages=Raw(json.dumps([assistant("so ")]).encode()), **fields))


BAD_CHATS = [
    (request([]), "at least one message"),
    (request({"role": "user"}), "at least one message"),
    (request(["hi"]), "messages[0] must be an object"),
    (request([user("a"), {"role": 1, "content": "a"}]), "messages[1] must be an object with a string 'role'"),
    (request([user(5)]), "messages[0].content must be"),
    (request([user([5])]), "content[0] must be an object"),
    (request([user([{"type": "text"}])]), "content[0].text must be a string"),
    (
        request([user([{"type": "image_url", "image_url": {"url": "x"}}])]),
        "images are not served for the model 'demo'",
    ),
    (request([user([{"input_audio": {}}])]), "'input_audio', which tokend cannot encode"),
    (request([user("\ud800")]), "lone surrogate"),
    (request([user("a")], tools=["f"]), "tools must be"),
    (request([assistant("", tool_calls="f")]), "tool_calls must be"),
    (request([assistant("", tool_calls=[{"function": {"arguments": "[" * 100_000}}])]), "--max-json-depth"),
    (
        request([assistant("", tool_calls=[{"function": {"arguments": '{"a": "\\udc00"}'}}])]),
        "lone surrogate",
    ),
    (request([assistant("", tool_calls=[{}])]), "the chat template failed"),
    (request([user("a")], continue_final_message=True), "cannot both be on"),
    (request([user("a")], template_args=[]), "must be an object"),
    *[
        (request([user("a")], template_args={name: "x"}), f"cannot replace '{name}'")
        for name in ("messages", "tools", "chat_template", "raise_exception", "range")
    ],
]


@pytest.mark.parametrize(("bad", "reason"), BAD_CHATS)
def test_a_bad_chat_fails_alone(bad, reason):
    first, second = request([user("first")]), request([user("second")])
    encoder = ChatEncoder(model("demo"))
    before, error, after = encoder.encode([first, bad, second], BARE)
    assert isinstance(error, InvalidInput)
    assert reason in str(error)
    assert [before.ids, after.ids] == [alone.ids for alone in uncached("demo").encode([first, second], BARE)]


@pytest.mark.parametrize(
    "options",
    [
        EncodeOptions(),
        EncodeOptions(split_special_tokens=True),
        EncodeOptions(max_tokens=5, truncation_side="left", return_tokens=True, offsets="bytes"),
        EncodeOptions(add_special_tokens=False, max_tokens=7, offsets="chars"),
        EncodeOptions(count_only=True),
    ],
)
def test_options_mean_what_they_do_for_the_rendered_text(options):
    encoder = ChatEncoder(model("demo"))
    for _ in range(2):
        encoded = encode(encoder, [user("naïve"), assistant("🙂")], options)
        [plain] = model("demo").encode([encoded.text], options)
        for field in ("ids", "count", "truncated", "tokens", "offsets"):
            assert getattr(encoded, field) == getattr(plain, field)


def test_the_event_loop_takes_only_brief_work(monkeypatch):
    encoder = encoder_for("{% for _ in range(n) %}{% for _ in range(n) %}{{ s }}{% endfor %}{% endfor %}")
    with pytest.raises(TooSlow):
        encoder.encode([request([user("a")], template_args={"n": 10_000, "s": ""})], BARE, ON_LOOP)
    monkeypatch.setattr(chat_encoder, "_LOOP_SECONDS", 60)
    brief, large = (request([user("a")], template_args={"n": n, "s": "a" * 1000}) for n in (1, 10))
    assert encoder.encode([brief], BARE, ON_LOOP)[0].ids == encoder.encode([brief], BARE)[0].ids
    with pytest.raises(TooSlow):
        encoder.encode([large], BARE, ON_LOOP)
    assert encoder.encode([large], BARE)[0].text_bytes == 100_000


def test_text_is_returned_only_on_request():
    assert uncached("demo").encode([request([user("a")])], BARE)[0].text == b""


def test_the_render_limit_counts_bytes():
    encoder = encoder_for("{{ messages[0].content }}", max_render_bytes=10)
    assert encode(encoder, [user("é" * 5)]).count > 0
    assert isinstance(encode(encoder, [user("é" * 5 + "a")]), OverLimit)


# Each would make some megabytes, and none of them prints it.
@pytest.mark.parametrize(
    "source",
    [
        "{% set x = 'ab' * n %}",
        "{% set x = n * [0] %}",
        "{% set x = 'a' | center(n) %}",
        "{% set x = 'a\nb' | indent(width=n) %}",
        "{% set x = 'a'.rjust(n) %}",
        "{% set x = [[1]] | tojson(indent=n) %}",
        "{% set x = s | replace('a', s) %}",
        "{% set x = s.replace('a', s) %}",
        "{% set x = s | join(s) %}",
        "{% set x = [1] | batch(n, 0) | list %}",
        "{% set x = [1] | slice(n) | list %}",
        "{% macro f(x, k) %}{{ f(x + x, k[1:]) if k }}{% endmacro %}{{ f(s, s[:12]) }}",
        "{% set x = s.join(s) %}",
        "{% set x %}{% for _ in s %}{{ s }}{% endfor %}{% endset %}",
        "{% set ns = namespace(x=s) %}{% for _ in s[:12] %}{% set ns.x = ns.x + ns.x %}{% endfor %}",
    ],
)
def test_template_arguments_cannot_fill_memory(source):
    encoder = encoder_for(source + "ok", max_render_bytes=10_000)
    assert encode(encoder, [user("")], template_args={"n": 2, "s": "a"}).text == b"ok"
    error = encode(encoder, [user("")], template_args={"n": 2_000_000, "s": "a" * 2000})
    assert isinstance(error, OverLimit)
    assert "--max-render-bytes" in str(error)


@pytest.mark.parametrize(
    "template",
    [
        "{% for a in range(n) %}{% for b in range(n * n) %}{% for c in range(n) %}"
        "{% endfor %}{% endfor %}{% endfor %}",
        "{% macro f(k) %}{% if k %}{{ f(k - 1) }}{{ f(k - 1) }}{% endif %}{% endmacro %}{{ f(n // 5) }}",
    ],
)
def test_template_arguments_cannot_take_forever(template, monkeypatch):
    monkeypatch.setattr(budget, "MAX_CPU_SECONDS", 0.05)
    with pytest.raises(InvalidInput, match="ran for over"):
        render(template, template_args={"n": 100})


@pytest.mark.parametrize("guard", ["{% if not search.found %}", "{% if search.found %}{% else %}"])
def test_a_scan_ends_once_its_flag_is_set(guard):
    class Search:
        reads = 0

        @property
        def found(self):
            self.reads += 1
            return self.reads > 2

    template, search = "{% for i in range(100) %}" + guard + "{{ i }}{% endif %}{% endfor %}", Search()
    assert (render(template, template_args={"search": search}), search.reads) == ("01", 3)


def test_template_arguments_cannot_make_huge_integers():
    with pytest.raises(InvalidInput, match="too large"):
        render("{% set x = 9 ** n %}", template_args={"n": 10**6})


@pytest.mark.parametrize(
    "expression",
    [
        "''.__class__.__mro__",
        "messages.pop()",
        "'{0.__class__.__mro__}'.format('')",
        "strftime_now.__self__.year",
    ],
)
def test_the_sandbox_holds(expression):
    with pytest.raises(InvalidInput, match="SecurityError"):
        render("{{ " + expression + " }}")
