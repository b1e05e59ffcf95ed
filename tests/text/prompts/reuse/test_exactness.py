"""Reuse changes no result. `make chat-reuse` checks the same on many real templates."""

import dataclasses
import json
import sys
import threading
from random import Random

import pytest

from conformance.chat_histories import history
from conformance.chat_reuse import body_of, differences, outcome
from tests.text.prompts.renderers.template.conversations import usable, user
from tests.tokenizer_files import edited_copy, model
from tokend.text.loading import load_model
from tokend.text.prompts.chat_encoder import ChatEncoder
from tokend.text.prompts.renderers.template.jinja.sandbox import SANDBOX
from tokend.text.prompts.request_limits import RequestLimits
from tokend.text.prompts.reuse import memo, prompt_ids
from tokend.text.prompts.reuse.chat_cache import ChatCache
from tokend.text.synth import read_corpus
from tokend.text.synth.agents import AgentChat, writer_of


@pytest.fixture
def short_segments(monkeypatch):
    monkeypatch.setattr(prompt_ids, "SEGMENT_BYTES", 100)
    monkeypatch.setattr(prompt_ids, "END_BYTES", 40)


def assert_alike(loaded, seeds, steps, **fields):
    results = list(differences(loaded, range(seeds), steps, **fields))
    assert list(filter(None, results)) == []
    assert len(results) >= seeds * steps / 5


def with_template(source):
    return dataclasses.replace(model("demo"), chat_templates={"default": usable("") + source})


@pytest.mark.parametrize("name", ["demo", "qwen3", "gemma4", "gptoss", "deepseek4", "tekken"])
def test_a_models_histories(name, short_segments):
    assert_alike(model(name), 8, 16)


@pytest.mark.parametrize("name", ["demo", "gptoss"])
def test_histories_that_are_long_when_first_seen(name, short_segments, monkeypatch):
    monkeypatch.setattr(memo, "_NEWCOMER_BYTES", 0)
    assert_alike(model(name), 4, 12)


def test_escaped_histories():
    assert_alike(model("demo"), 4, 12, escape_content=True)


# Each is a turn that reads something beyond its message, after what it needs before the loop.
TURNS = [
    ("", "{{ loop.last }}{{ loop.first }}{{ m.tool_calls }}"),
    ("", "{{ loop.revindex }}"),
    ("", "{{ loop.index < loop.length - 7 }}{{ messages | length - 9 >= loop.index0 }}"),
    ("", "{{ loop.previtem }}{{ loop.nextitem }}"),
    ("", "{{ messages[loop.index0 + 7] }}"),
    ("", "{{ messages[-1].content }}"),
    ("", "{{ messages[loop.index0 :] | length }}"),
    ("", "{% set all = messages %}{{ all | length }}"),
    ("", "{{ enable_thinking }}{{ tools | length if tools }}"),
    ("", "{% for i in range(loop.index, messages | length) %}.{% endfor %}"),
    ("", "{% for i in range(loop.index, messages | length) %}.{% if messages[i].role == 'user' %}{% break %}"
     "{% endif %}{% endfor %}"),
    ("", "{% if m.tool_calls %}{% continue %}{% elif loop.index > 12 %}{% break %}{% endif %}"),
    ("{% set rest = messages[2:] %}", "{{ rest[loop.index0 + 6] }}"),
    ("{% set total = messages | length %}", "{{ total }}"),
    ("{% macro inner() %}{{ messages | length }}{% endmacro %}{% macro f() %}{{ inner() }}{% endmacro %}",
     "{{ f() }}"),
    ("{% macro f() %}{{ messages | length }}{% endmacro %}{% set g = f %}", "{{ g() }}"),
    ("{% macro f() %}{{ messages | length }}{% endmacro %}{% set held = [f] %}", "{{ held[0]() }}"),
    ("{% set ns = namespace(n=0) %}", "{% set ns.n = ns.n + m.content | length %}{{ ns.n }}"),
    ("{% set ns = namespace(n=messages | length) %}", "{{ ns.n }}"),
    ("{% set ns = namespace(n=0) %}{% macro f() %}{% set ns.n = ns.n + 1 %}{% endmacro %}", "{{ f() }}"),
    ("{% set a = namespace(n=0) %}{% set ns = namespace(a=a) %}", "{% set b = ns.a %}{% set b.n = b.n + 1 %}"
     "{{ b.n }}"),
    ("{% set ns = namespace(n=0) %}{% set b = ns if messages | length is odd else namespace(n=0) %}",
     "{% set b.n = b.n + 1 %}{{ ns.n }}"),
    ("{% set ns = namespace() %}", "{% if loop.first %}{% set ns.c = cycler(1, 2, 3) %}{% endif %}"
     "{{ ns.c.next() }}"),
    ("{% set comma = joiner() %}", "{{ comma() }}"),
    ("{% set roles = messages | map(attribute='role') %}", "{{ roles | first }}"),
]  # fmt: skip


@pytest.mark.parametrize(("before", "turn"), TURNS)
def test_whatever_a_turn_reads(before, turn):
    source = before + "{% for m in messages %}<bos>{{ m.content }}" + turn + "{% endfor %}{{ ns.n if ns }}"
    assert_alike(with_template(source), 1, 24)


@pytest.mark.parametrize(
    "tokens",
    [
        [{"content": "a<bos"}],
        [{"content": "<bos>a", "single_word": True}],
        [{"content": "<bos>a", "lstrip": True}],
    ],
)
def test_no_cut_is_made_where_another_token_may_reach(tmp_path, tokens, short_segments):
    listed = {str(model("demo").backend.vocab_size + at): token for at, token in enumerate(tokens)}
    for token in listed.values():
        token |= {"normalized": False, "special": True}
    source = "{% for m in messages %}{{ m.content }} a{{ ' ' * (loop.index % 2) }}<bos>{% endfor %}"
    folder = edited_copy(tmp_path, config={"added_tokens_decoder": listed})
    assert_alike(load_model(str(folder), chat_template=source), 2, 20)


def test_a_limit_counts_what_is_reused():
    call = {
        "role": "assistant",
        "tool_calls": [{"function": {"name": "f", "arguments": json.dumps([0] * 50)}}],
    }
    encoder = ChatEncoder(model("demo"), RequestLimits(max_json_values=400), ChatCache(1 << 20))
    results = [
        [
            outcome(encoder, body_of("chat", {"messages": [user("a"), *[call] * n]}), reuses)
            for reuses in (0, 1)
        ]
        for n in range(1, 11)
    ]
    assert all(plain == reused for plain, reused in results)
    assert not isinstance(results[0][1], str) and "--max-json-values" in results[-1][1]


def test_an_error_names_the_same_place():
    encoder, messages = ChatEncoder(model("demo"), chats=ChatCache(1 << 20)), [user("a")] * 9
    outcome(encoder, body_of("chat", {"messages": messages}), True)
    assert "messages[9].role" in outcome(
        encoder, body_of("chat", {"messages": [*messages, {"role": 1}]}), True
    )


@pytest.mark.parametrize("api", ["chat", "messages", "responses", "encode_chat"])
@pytest.mark.parametrize("name", ["qwen3", "gemma4"])
def test_an_agents_step_costs_only_its_turn(name, api, monkeypatch):
    loaded, work = model(name), []

    class Counting:
        def __getattr__(self, attribute):
            return getattr(loaded.backend, attribute)

        def encode(self, texts, **options):
            work[-1][0] += sum(map(len, texts))
            return loaded.backend.encode(texts, **options)

    def clock():
        work[-1][1] += 1
        return 0

    encoder = ChatEncoder(dataclasses.replace(loaded, backend=Counting()), chats=ChatCache(64 << 20))
    monkeypatch.setattr(SANDBOX, "clock", clock)
    chat = AgentChat(writer_of(read_corpus(), 0), 0, 250 << 10)
    for steps in (49, 50, 51):
        work.append([0, 0])
        given = chat.body(steps, "chat" if api == "encode_chat" else api)
        assert not isinstance(outcome(encoder, body_of(api, given), True), str)
    (first_bytes, first_turns), (second_bytes, _), (next_bytes, next_turns) = work
    assert second_bytes < first_bytes / 10
    # Both templates first look at every message, to find the last user turn.
    assert next_bytes < first_bytes / 10 and next_turns - 104 < (first_turns - 102) / 5


def test_threads_share_a_small_cache():
    cache, faults = ChatCache(200 << 10), []
    encoder = ChatEncoder(model("demo"), chats=cache)

    def run(seed):
        for given in history(Random(seed % 2), "chat", 20):
            body = body_of("chat", given)
            faults.append(
                outcome(encoder, body, True) != outcome(encoder, body, False) or cache.size > 200 << 10
            )

    threads, interval = [threading.Thread(target=run, args=(n,)) for n in range(6)], sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    finally:
        sys.setswitchinterval(interval)
    assert faults == [False] * 120
