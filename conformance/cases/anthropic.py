"""Requests of Anthropic's Messages API."""

from collections.abc import Iterator
from random import Random
from typing import Any

from conformance.cases import values
from conformance.cases.values import Case, Json, chance, some, text, texts, weighted


def messages(random: Random) -> Case:
    roles, names = values.roles(random), values.tool_names(random)
    has_tools = chance(random, 0.8 if "call" in roles else 0.25)
    turns = [turn for role in roles for turn in _turns(random, role)]
    if has_tools and names and chance(random, 0.15):
        turns.append({"role": "system", "content": [_change(random, names) for _ in range(2)]})
    thinking = [{"type": "enabled", "budget_tokens": 1024}, {"type": "adaptive"}, {"type": "disabled"}]
    body = {"max_tokens": 2000, "messages": turns} | some(random, 0.6, system=_system(random))
    body |= some(random, 0.3, thinking=random.choice(thinking))
    body |= some(random, 0.15, output_config={"effort": random.choice(["low", "medium", "high", "max"])})
    if has_tools:
        body["tools"] = [_tool(random, name) for name in names]
        body |= some(random, 0.2, tool_choice={"type": random.choice(["auto", "none"])})
    return Case("/v1/messages/render", body | values.template_args(random))


def _system(random: Random) -> Any:
    if chance(random, 0.5):
        return values.system_text(random)
    return [_text_block(random, values.system_text(random)) for _ in texts(random)]


def _text_block(random: Random, words: str) -> Json:
    return {"type": "text", "text": words} | some(random, 0.2, cache_control={"type": "ephemeral"})


def _tool(random: Random, name: str) -> Json:
    tool = values.function(random, name)
    schema = tool.pop("parameters", {})
    if chance(random, 0.1):
        schema.pop("type", None)
    return tool | {"input_schema": schema} | some(random, 0.1, type="custom")


def _change(random: Random, names: list[str]) -> Json:
    if chance(random, 0.3):
        definition = _tool(random, random.choice(values.TOOL_NAMES))
        return {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": definition}}
    reference = {"type": "tool_reference", "name": random.choice(names)}
    return {"type": random.choice(["tool_addition", "tool_removal"]), "tool": reference}


def _turns(random: Random, role: str) -> Iterator[Json]:
    if role in ("system", "developer"):
        yield {"role": "system", "content": _system(random)}
        return
    if role != "call" and chance(random, 0.5):
        yield {"role": role, "content": text(random)}
        return
    blocks = [_text_block(random, words) for words in texts(random)]
    if role == "user":
        yield {"role": role, "content": blocks}
        return
    thoughts = [{"type": "thinking", "thinking": text(random), "signature": "s"} for _ in range(2)]
    blocks[:0] = thoughts[: weighted(random, {0: 5, 1: 4, 2: 1})]
    if chance(random, 0.1):
        blocks.append(
            random.choice([{"type": "redacted_thinking", "data": "x"}, _result(random, "call00000")])
        )
    ids = values.call_ids(random) if role == "call" else []
    for call_id in ids:
        name = random.choice(values.TOOL_NAMES)
        blocks.append({"type": "tool_use", "id": call_id, "name": name, "input": values.arguments(random)})
    yield {"role": "assistant", "content": blocks}
    if ids:
        results = [_result(random, call_id) for call_id in ids]
        if chance(random, 0.3):
            results.insert(random.choice([0, len(results)]), _text_block(random, text(random)))
        yield {"role": "user", "content": results}


def _result(random: Random, call_id: str) -> Json:
    blocks = [_text_block(random, words) for words in texts(random)]
    if chance(random, 0.2):
        blocks.append({"type": "tool_reference", "tool_name": random.choice(values.TOOL_NAMES)})
    if chance(random, 0.2):
        blocks.insert(random.randint(0, len(blocks)), _foreign_block(random))
    content = some(random, 0.9, content=random.choice([text(random), blocks]))
    return {"type": "tool_result", "tool_use_id": call_id, **content, **some(random, 0.1, is_error=True)}


def _foreign_block(random: Random) -> Json:
    """One of Anthropic's that vLLM does not read."""
    found = {"source": "kb://1", "title": text(random), "content": [_text_block(random, text(random))]}
    document = {"source": {"type": "text", "media_type": "text/plain", "data": text(random)}}
    return random.choice([{"type": "search_result", **found}, {"type": "document", **document}, {"text": 1}])
