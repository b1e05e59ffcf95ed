"""The oracle encodes every shorter chat. The generator knows where each may start, so no code is shared."""

import base64
import functools
import io
import json
import random

import pytest

from tests.text.prompts.renderers.template.conversations import BARE, HARMLESS, assistant, body, request, user
from tests.tokenizer_files import model
from tokend.errors import InvalidInput
from tokend.scheduling.limits import Limits
from tokend.text.prompts import fit
from tokend.text.prompts.apis.requests import PARSERS, Request
from tokend.text.prompts.chat_encoder import ChatEncoder
from tokend.text.tasks import Encoded, EncodeOptions

SCHEMA = {"type": "object", "properties": {}}
FUNCTION = {"name": "look", "description": "Looks it up.", "parameters": SCHEMA}
TOOLS = {
    "chat": [{"type": "function", "function": FUNCTION}],
    "messages": [{"name": "look", "input_schema": SCHEMA}],
    "responses": [{"type": "function", **FUNCTION}],
}


@functools.cache
def encoder(name):
    return ChatEncoder(model(name))


def encode(name, api, messages, fit_tokens=None, tools=None, options=BARE):
    """`api` is None for EncodeChat."""
    fields = {
        "input" if api == "responses" else "messages": messages,
        "tools": tools,
        "fit_tokens": fit_tokens,
    }
    given = PARSERS[api](json.dumps(fields).encode(), Limits()) if api else body(**fields)
    return encoder(name).encode([Request(given, return_text=True)], options)[0]


def call_and_result(api, call_id, text):
    if api == "messages":
        result = {"type": "tool_result", "tool_use_id": call_id, "content": text}
        use = {"type": "tool_use", "id": call_id, "name": "look", "input": {}}
        return assistant([use]), user([result, {"type": "text", "text": "Go on."}])
    if api == "responses":
        call = {"type": "function_call", "call_id": call_id, "name": "look", "arguments": "{}"}
        return call, {"type": "function_call_output", "call_id": call_id, "output": text}
    call = {"id": call_id, "type": "function", "function": {"name": "look", "arguments": "{}"}}
    return assistant("", tool_calls=[call]), {"role": "tool", "tool_call_id": call_id, "content": text}


def image_part(rng):
    file = io.BytesIO()
    pytest.importorskip("PIL.Image").new("L", (rng.randint(30, 400), rng.randint(30, 400))).save(file, "PNG")
    url = "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
    return {"type": "image_url", "image_url": {"url": url}}


def generate(rng, api, has_images):
    """The chat, and then each shorter one that is allowed, longest first."""

    def text():
        return "a" + "".join(rng.choices(HARMLESS, k=rng.choice([0, 3, 10, 60])))

    messages = [{"role": "system", "content": text()} for _ in range(rng.randrange(3))]
    starts = {len(messages)}
    if rng.random() < 0.2:
        messages.append(assistant("Welcome."))
    for turn in range(rng.randint(1, 9)):
        if turn:
            messages.append(assistant(text(), **({"reasoning": text()} if api in (None, "chat") else {})))
        starts.add(len(messages))
        with_image = has_images and rng.random() < 0.4
        messages.append(user([image_part(rng), {"type": "text", "text": text()}] if with_image else text()))
        steps = []
        for _ in range(rng.choice([0, 0, 1, 2, 4])):
            steps.append(len(messages))
            # Ids repeat, as with clients that count from zero in each reply.
            call, result = call_and_result(api, f"call_{rng.randrange(2)}", text())
            messages += [call, user("Hurry up."), result] if rng.random() < 0.3 else [call, result]
    system, turn = messages[: min(starts)], messages[max(starts)]
    without_turns = [system + messages[start:] for start in sorted(starts)]
    return without_turns + [[*system, turn, *messages[step:]] for step in steps[1:]]


@pytest.mark.parametrize(
    ("name", "api"),
    [
        *(("demo", api) for api in (None, *TOOLS)),
        *(("gptoss", api) for api in TOOLS),
        *((name, api) for name in ("gemma4", "qwen3vl") for api in (None, "chat")),
    ],
)
def test_the_fewest_turns_are_dropped(name, api):
    for seed in range(8):
        rng = random.Random(seed)
        messages, *_ = chats = generate(rng, api, has_images=name in ("gemma4", "qwen3vl"))
        tools = TOOLS[api or "chat"] if seed % 2 else None
        shorter = [encode(name, api, chat, None, tools) for chat in chats]
        limits = [each.count - less for each in shorter for less in (0, 1)]
        for limit in [*rng.sample(limits, min(4, len(limits))), *limits[:2], *limits[-2:]]:
            got = encode(name, api, messages, limit, tools)
            fitting = [(chat, each) for chat, each in zip(chats, shorter, strict=True) if each.count <= limit]
            if not fitting:
                assert f"the least possible chat needs {shorter[-1].count} ids" in str(got)
                continue
            kept, expected = fitting[0]
            assert (got.ids, got.text, got.images) == (expected.ids, expected.text, expected.images)
            assert got.dropped_messages == len(messages) - len(kept)


@pytest.mark.parametrize("estimate", ["right", "random", "refused"])
def test_the_search_is_exact_whatever_the_estimate_and_short_if_it_is_right(estimate):
    rng = random.Random(0)
    messages = [{"role": ("user", "assistant")[i % 2], "ids": rng.choice([1, 9, 900])} for i in range(999)]
    rendered = []

    def count(some):
        rendered.append(len(some))
        return 5 + sum(message["ids"] for message in some)

    def encode_only(some, options, is_sample):
        if is_sample and estimate == "refused":
            raise InvalidInput("no")
        return Encoded(b"", rng.randrange(50_000) if is_sample and estimate == "random" else count(some))

    counts = [count(messages[start:]) for start in range(0, 999, 2)]
    for limit in [counts[0] - 1, counts[-1], *(rng.randrange(counts[-1], counts[0]) for _ in range(40))]:
        rendered.clear()
        whole = Encoded(b"", count(messages))
        got = fit.fit(whole, limit, BARE, lambda: (messages, messages), encode_only, {"ids": 1})
        assert got.dropped_messages == 2 * next(i for i, each in enumerate(counts) if each <= limit)
        assert len(rendered) <= 40 and (estimate != "right" or sum(rendered) <= 3.7 * len(messages))


@pytest.mark.parametrize(
    ("name", "api"),
    [
        *((name, api) for name in ("demo", "gemma4", "qwen3") for api in (None, *TOOLS)),
        *(("gptoss", api) for api in TOOLS),
    ],
)
def test_an_agents_oldest_calls_are_dropped_with_their_results(name, api):
    def step(number):
        """Two calls at once, and their results."""
        (a, one), (b, two) = (call_and_result(api, f"{number}{side}", f"Found {number}.") for side in "ab")
        if api == "responses":
            return [
                {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "Hm."}]},
                a,
                b,
                one,
                two,
            ]
        if api == "messages":
            return [assistant(a["content"] + b["content"]), user(one["content"][:1] + two["content"][:1])]
        return [assistant("", tool_calls=a["tool_calls"] + b["tool_calls"], reasoning="Hm."), one, two]

    def chat(first):
        calls = [message for number in range(first, 100) for message in step(number)]
        return [{"role": "system", "content": "Be brief."}, user("Find it."), *calls]

    tools = TOOLS[api or "chat"]
    for first in (1, 60, 99):
        expected = encode(name, api, chat(first), None, tools)
        for limit in (expected.count, encode(name, api, chat(first - 1), None, tools).count - 1):
            got = encode(name, api, chat(0), limit, tools)
            assert (got.ids, got.dropped_messages) == (expected.ids, first * len(step(0)))
    assert f"needs {expected.count} ids" in str(encode(name, api, chat(0), expected.count - 1, tools))


def test_calls_are_dropped_from_a_chat_with_no_user_turn():
    system, steps = {"role": "system", "content": "Go."}, [call_and_result(None, id, "7") for id in "ab"]
    least = encode("demo", None, [system, *steps[1]])
    assert encode("demo", None, [system, *steps[0], *steps[1]], least.count).ids == least.ids


def test_a_result_with_no_id_stays_with_the_latest_call():
    call = assistant("", tool_calls=[{"function": {"name": "look", "arguments": {}}}])
    messages = [
        user("Old"),
        assistant("Yes"),
        user("New"),
        call,
        user("Well?"),
        {"role": "tool", "content": "7"},
    ]
    least = encode("demo", None, messages[2:]).count
    assert encode("demo", None, messages, least).dropped_messages == 2
    assert f"needs {least} ids" in str(encode("demo", None, messages, least - 1))


def test_a_message_that_changes_the_tools_is_kept():
    added = {"type": "additional_tools", "tools": TOOLS["responses"]}
    items = [user("1"), assistant("2"), user("3"), added, assistant("4"), user("5")]
    least = encode("demo", "responses", items[2:]).count
    assert encode("demo", "responses", items, least).dropped_messages == 2
    assert "changes the tools is never dropped" in str(encode("demo", "responses", items, least - 1))


def test_options_apply_to_the_fitted_chat():
    messages = [user("Old"), assistant("Yes"), user("New 🦜")]
    options = EncodeOptions(return_tokens=True, offsets="utf16")
    expected = encode("demo", None, messages[2:], options=options)
    got = encode("demo", None, messages, expected.count, options=options)
    assert (got.ids, got.tokens, got.offsets) == (expected.ids, expected.tokens, expected.offsets)


def test_chats_of_one_batch_keep_their_places():
    messages = [user("Old"), assistant("Yes"), user("New")]
    least = encode("demo", None, messages[2:]).count
    chats = [request(messages, fit_tokens=limit) for limit in (None, least, 1, None)]
    plain, fitted, refused, other = encoder("demo").encode(chats, BARE)
    assert plain.ids == other.ids and plain.dropped_messages is None
    assert fitted.count == least < plain.count and isinstance(refused, InvalidInput)
