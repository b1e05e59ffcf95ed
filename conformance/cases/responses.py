"""Requests of OpenAI's Responses API."""

import json
from collections.abc import Iterator
from random import Random

from conformance.cases import values
from conformance.cases.values import Case, Json, chance, shuffled, some, text, texts, weighted


def responses(random: Random) -> Case:
    opening = weighted(random, {(): 6, ("system",): 2, ("developer",): 2})
    roles = [*opening, *values.roles(random)]
    items = [item for role in roles for item in _items(random, role)]
    if roles[-1] == "assistant" and chance(random, 0.5):
        items[-1] |= {"status": random.choice(["in_progress", "incomplete"])}
    if chance(random, 0.05):
        added = {"type": "additional_tools", "role": "developer", "tools": _tools(random)}
        items.insert(random.randint(0, len(items)), added)
    body: Json = {"input": text(random) if chance(random, 0.1) else items}
    body |= some(random, 0.4, instructions=values.system_text(random))
    body |= some(random, 0.25, reasoning={"effort": values.effort(random)})
    body |= some(random, 0.1, truncation="auto", store=False, min_tokens=2, top_k=5, max_output_tokens=9)
    if chance(random, 0.8 if "call" in roles else 0.25):
        body["tools"] = _tools(random)
        if chance(random, 0.15):
            search = {"type": "tool_search", "execution": random.choice(["client", "server"])}
            body["tools"].append(random.choice([search, {"type": "web_search_preview"}]))
    return Case("/v1/responses/render", body | values.template_args(random))


def _tools(random: Random) -> list[Json]:
    return [_tool(random, name) for name in values.tool_names(random)]


def _tool(random: Random, name: str) -> Json:
    kind = weighted(random, {"function": 12, "custom": 2, "namespace": 1})
    if kind == "custom":
        return _custom_tool(random, name)
    if kind == "namespace":
        tools = [
            _custom_tool(random, each)
            if chance(random, 0.4)
            else values.function(random, each) | {"type": "function"}
            for each in random.sample(["read", "write", "list"], 2)
        ]
        return {"type": kind, "name": "files", "description": "Files.", "tools": tools}
    return shuffled(random, {"type": kind, **values.function(random, name)})


def _custom_tool(random: Random, name: str) -> Json:
    grammar = {"type": "grammar", "syntax": random.choice(["lark", "regex"]), "definition": text(random)}
    given = some(
        random, 0.7, description=text(random), format=random.choice([grammar, grammar, {"type": "text"}])
    )
    return {"type": "custom", "name": name, **given, **some(random, 0.2, defer_loading=True)}


def _agent_message(random: Random) -> Json:
    keys = {"input_text": "text", "encrypted_content": "encrypted_content"}
    parts = [{"type": (kind := random.choice(list(keys))), keys[kind]: words} for words in texts(random)]
    return {"type": "agent_message", "author": "planner", "recipient": "coder", "content": parts}


def _items(random: Random, role: str) -> Iterator[Json]:
    if role in ("assistant", "call") and chance(random, 0.4):
        yield _reasoning(random)
    if role == "user" and chance(random, 0.1):
        yield _agent_message(random)
    elif role != "call" or chance(random, 0.3):
        yield _message(random, "assistant" if role == "call" else role)
    if role == "call":
        calls, outputs = zip(*(_call(random, call_id) for call_id in values.call_ids(random)), strict=True)
        yield from (*calls, *outputs)


def _message(random: Random, role: str) -> Json:
    make = values.system_text if role == "system" else text
    kind = "output_text" if role == "assistant" else "input_text"
    parts = [{"type": kind, "text": make(random)} for _ in texts(random)]
    content = make(random) if chance(random, 0.5) else parts
    return {"role": role, "content": content} | some(random, 0.5, type="message")


def _reasoning(random: Random) -> Json:
    content = [{"type": "reasoning_text", "text": words} for words in texts(random)]
    summary = [{"type": "summary_text", "text": words} for words in texts(random)]
    return {"type": "reasoning"} | some(random, 0.7, id="rs_1", content=content, summary=summary)


def _call(random: Random, call_id: str) -> tuple[Json, Json]:
    kind = weighted(random, {"function": 16, "custom": 2, "search": 1})
    ids, name = {"call_id": call_id}, random.choice(values.TOOL_NAMES)
    if kind == "search":
        call = {"type": "tool_search_call", **ids, "arguments": {"query": text(random)}}
        return call, {"type": "tool_search_output", **some(random, 0.7, **ids), "tools": _tools(random)}
    parts = [{"type": "input_text", "text": words} for words in texts(random)]
    output = {**ids, "output": parts if chance(random, 0.1) else text(random)}
    if kind == "custom":
        call = {"type": "custom_tool_call", **ids, "name": name, "input": text(random)}
        call |= some(random, 0.3, namespace="files")
        return call, {"type": "custom_tool_call_output", **output}
    arguments = "{" if chance(random, 0.05) else json.dumps(values.arguments(random))
    call = {"type": "function_call", **ids, "name": name, "arguments": arguments}
    call |= some(random, 0.1, id="fc_1", status="completed", namespace="files")
    return call, {"type": "function_call_output", **output}
