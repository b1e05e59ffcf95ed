"""Requests of OpenAI's Chat Completions and Completions APIs, and of vLLM's /tokenize and /detokenize."""

import json
from collections.abc import Iterator
from random import Random
from typing import Any

from conformance.cases import values
from conformance.cases.values import Case, Json, chance, shuffled, some, text, texts, weighted


def chat(random: Random) -> Case:
    return Case("/v1/chat/completions/render", _chat(random) | _truncation(random))


def tokenize_chat(random: Random) -> Case:
    return Case("/tokenize", _chat(random))


def completions(random: Random) -> Case:
    ids = [[random.randrange(10, 500) for _ in range(random.randint(1, 9))] for _ in range(2)]
    prompt = random.choice([text(random), text(random), texts(random), ids[0], ids])
    body = {"prompt": prompt} | some(random, 0.3, add_special_tokens=chance(random, 0.5))
    if chance(random, 0.25):
        return Case("/tokenize", body | {"prompt": text(random)})
    return Case("/v1/completions/render", body | _truncation(random, probability=0.5))


def detokenize(random: Random) -> Case:
    # In the demo's vocabulary: <bos>, and the bytes of what `transformers` may clean up.
    pieces = [
        [2],
        *([13 + byte for byte in words.encode()] for words in (" ", ".", " ?", "'", "s", " n't", "é")),
    ]
    return Case("/detokenize", {"tokens": [each for piece in random.choices(pieces, k=12) for each in piece]})


def _truncation(random: Random, probability: float = 0.06) -> Json:
    if not chance(random, probability):
        return {}
    side = some(random, 0.6, truncation_side=random.choice(["left", "right"]))
    return {"truncate_prompt_tokens": random.choice([1, 2, 5, 30, -1]), **side}


def _chat(random: Random) -> Json:
    opening = weighted(random, {(): 5, ("system",): 5, ("developer",): 1.5, ("system", "developer"): 0.5})
    turns = [*opening, *values.roles(random)]
    body: Json = {"messages": [shuffled(random, each) for role in turns for each in _messages(random, role)]}
    if chance(random, 0.8 if "call" in turns else 0.25):
        body["tools"] = [_tool(random, name) for name in values.tool_names(random)]
        body |= some(random, 0.2, tool_choice=random.choice(["auto", "none"]))
    elif chance(random, 0.1):
        body["tools"] = []
    if turns[-1] == "assistant" and chance(random, 0.5):
        body |= {"continue_final_message": True, "add_generation_prompt": False}
    body |= some(random, 0.1, add_generation_prompt=False, add_special_tokens=True, temperature=0.5)
    body |= some(random, 0.05, include_reasoning=False, response_format={"type": "json_object"}, echo=True)
    body |= some(random, 0.2, reasoning_effort=values.effort(random))
    body |= some(random, 0.05, documents=[{"title": "Moon", "text": text(random)}])
    return body | values.template_args(random)


def _tool(random: Random, name: str) -> Json:
    function = shuffled(random, values.function(random, name) | some(random, 0.05, unknown=1))
    return (
        {"function": function} | some(random, 0.95, type="function") | some(random, 0.05, defer_loading=False)
    )


def _messages(random: Random, role: str) -> Iterator[Json]:
    extras = some(random, 0.05, name="Ada", unknown="x", task="query")
    if role in ("assistant", "call"):
        extras |= some(random, 0.2, reasoning=text(random), reasoning_content=text(random))
        extras |= some(random, 0.05, refusal=random.choice([None, "I cannot."]), thinking="Hm.")
    if role == "assistant":
        content = None if chance(random, 0.07) else _content(random, role)
        yield {"role": role, "content": content, **extras, **some(random, 0.05, tool_calls=[])}
    elif role == "call":
        calls = [_call(random, call_id) for call_id in values.call_ids(random)]
        content = random.choice([None, "", _content(random, "assistant")])
        yield {"role": "assistant", **some(random, 0.85, content=content), "tool_calls": calls, **extras}
        for call in random.sample(calls, len(calls)):
            name = some(random, 0.3, name=call["function"]["name"])
            yield {"role": "tool", "tool_call_id": call["id"], "content": _content(random, "tool"), **name}
    else:
        if role == "developer" and chance(random, 0.15):
            extras["tools"] = [_tool(random, "own") | {"type": "function"}]
        yield {
            "role": "observer" if chance(random, 0.005) else role,
            "content": _content(random, role),
            **extras,
        }


def _call(random: Random, call_id: str) -> Json:
    arguments = json.dumps(values.arguments(random), ensure_ascii=chance(random, 0.5))
    if chance(random, 0.1):
        arguments = random.choice(["", "not JSON", "[1]", "null", '{"a": NaN}', '{"a":1,"a":2}'])
    function = shuffled(random, {"name": random.choice(values.TOOL_NAMES), "arguments": arguments})
    return shuffled(
        random, {"id": call_id, "type": "function", "function": function} | some(random, 0.1, index=0)
    )


def _content(random: Random, role: str) -> Any:
    make = values.system_text if role == "system" else text
    if chance(random, 0.7):
        return make(random)
    return [_part(random, role, make(random)) for _ in texts(random)]


def _part(random: Random, role: str, words: str) -> Any:
    unusual: list[Any] = [words, {"type": "text", "text": words, "cache_control": {"type": "ephemeral"}}]
    if role == "assistant":
        unusual += [{"type": "refusal", "refusal": words}, {"type": "thinking", "thinking": words}]
    if role == "tool":
        unusual += [{"type": "tool_reference", "name": random.choice(values.TOOL_NAMES)}] * 2
    return (
        random.choice(unusual) if chance(random, 0.2) else shuffled(random, {"type": "text", "text": words})
    )
