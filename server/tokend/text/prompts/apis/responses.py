"""Reads a request of OpenAI's Responses API."""

from bisect import bisect_left
from collections import deque
from itertools import groupby
from typing import Any, Literal

from msgspec import Struct, structs

from tokend.errors import BadField
from tokend.text.prompts.apis.large_fields import check_length, parse_messages, parse_once, read_object
from tokend.text.prompts.apis.requests import Responses
from tokend.text.prompts.apis.response_tools import (
    SEARCH_NAME,
    ResponseTool,
    as_functions,
    qualified_name,
    search_result,
    with_additions,
)
from tokend.text.prompts.chat import Chat
from tokend.text.prompts.images.parts import LocatedPart, is_image
from tokend.text.prompts.renderer import Renderer
from tokend.text.prompts.request_limits import RequestLimits
from tokend.text.prompts.reuse.memo import Memo, same_length
from tokend.text.refusals import FieldNeedsEngine
from tokend.text.spec import Json


class Item(Struct):
    type: Literal[
        "message",
        "agent_message",
        "reasoning",
        "function_call",
        "function_call_output",
        "custom_tool_call",
        "custom_tool_call_output",
        "tool_search_call",
        "tool_search_output",
        "additional_tools",
        "item_reference",
    ] = "message"
    id: str | None = None
    status: str | None = None
    role: str | None = None
    content: str | list[str | Json] | None = None
    summary: list[str | Json] | None = None
    encrypted_content: str | None = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: Any = None
    input: str | None = None
    output: str | list[str | Json] | None = None
    tools: list[ResponseTool] | None = None


class ResponseInput(Struct, gc=False):
    """The request before it becomes messages."""

    instructions: str | None
    items: list[Item]
    tools: list[ResponseTool]
    reasoning_effort: str | None
    template_args: Json


_ITEMS, _TOOLS = str | list[Item], list[ResponseTool] | None


def read_responses(body: Responses, renderer: Renderer, memo: Memo) -> Chat:
    given = _read_input(body, renderer.limits, memo)
    if renderer.reads_items:
        return Chat(
            [],
            template_args=given.template_args,
            reasoning_effort=given.reasoning_effort,
            api="responses",
            items=given,
        )
    return _as_chat(given, renderer.prints_references, memo)


def _read_input(body: Responses, limits: RequestLimits, memo: Memo) -> ResponseInput:
    items = parse_messages(body.input, "input", _ITEMS, limits, memo, _checked_items)
    if items or not body.instructions:
        check_length(items, "input", limits)
    additions = [tool for item in items if item.type == "additional_tools" for tool in item.tools or ()]
    tools = parse_once(body.tools, "tools", _TOOLS, limits, memo, _listed_tools)
    return ResponseInput(
        body.instructions,
        [item for item in items if item.type != "additional_tools"],
        with_additions(tools, additions) if additions else tools,
        body.reasoning.effort if body.reasoning else None,
        read_object(body.chat_template_kwargs, "chat_template_kwargs", limits),
    )


def _listed_tools(tools: list[ResponseTool] | None) -> list[ResponseTool]:
    return tools or []


def _checked_items(given: str | list[Item], start: int) -> list[Item]:
    items = [Item(role="user", content=given)] if isinstance(given, str) else given
    for index, item in enumerate(items, start):
        if item.type == "item_reference":
            raise FieldNeedsEngine(
                "input", "is an item_reference, to stored state; send the item", f"input[{index}]"
            )
        if item.type == "message" and item.role is None:
            raise BadField("input", "has neither a type nor a role; give it one", f"input[{index}]")
        for key, parts in (("content", item.content), ("output", item.output)):
            if isinstance(parts, list):
                _locate_images(parts, f"input[{index}].{key}")
        if item.type == "agent_message":
            items[index - start] = Item(
                role="user", content=_agents_parts(item.content, f"input[{index}].content")
            )
    return items


def _as_chat(given: ResponseInput, prints_references: bool, memo: Memo) -> Chat:
    tools = memo.once(as_functions, given.tools, lambda: as_functions(given.tools)) if given.tools else None
    referable = frozenset(tool["function"]["name"] for tool in tools or () if prints_references)
    messages = _messages(_with_paired_searches(given.items), referable, memo)
    if given.instructions:
        messages = [{"role": "system", "content": given.instructions}, *messages]
    if not messages:
        raise BadField("input", "must have at least one message")
    last = given.items[-1] if given.items else Item()
    continues = last.type in ("message", "reasoning") and last.status in ("in_progress", "incomplete")
    return Chat(
        messages,
        tools,
        add_generation_prompt=not continues,
        continue_final_message=continues,
        reasoning_effort=given.reasoning_effort,
        template_args=given.template_args,
        api="responses",
    )


def _messages(items: list[Item], referable: frozenset[str], memo: Memo) -> list[Json]:
    names = sorted(referable)
    # `lengths` is the number of messages after each item.
    old_items, old_names, messages, lengths = map(list, memo.lists(_messages) or [()] * 4)
    start = same_length(old_items, items) if old_names == names else 0
    # The next item may add to the last message, so that one is made again.
    start = bisect_left(lengths, lengths[start - 1]) if start else 0
    del lengths[start:], messages[lengths[-1] if lengths else 0 :]
    for item in items[start:]:
        _add(item, messages, referable)
        lengths.append(len(messages))
    memo.keep(_messages, items, names, messages, lengths)
    return messages


def _locate_images(parts: list[str | Json], where: str) -> None:
    for index, part in enumerate(parts):
        if isinstance(part, dict) and is_image(part):
            parts[index] = LocatedPart(part, f"{where}[{index}]")


def _agents_parts(content: str | list[str | Json] | None, where: str) -> list[str | Json]:
    """Another agent's message reaches the model as a user's, with neighbouring texts joined."""
    if not isinstance(content, list):
        raise BadField("input", "must be a list of parts", where)
    parts: list[str | Json] = []
    for are_images, run in groupby(content, lambda part: isinstance(part, LocatedPart)):
        if are_images:
            parts += run
        else:
            parts.append({"type": "input_text", "text": "".join(_agents_text(part, where) for part in run)})
    return parts


def _agents_text(part: str | Json, where: str) -> str:
    match part:
        case {"type": "input_text", "text": str(text)} | {
            "type": "encrypted_content",
            "encrypted_content": str(text),
        }:
            return text
    raise BadField("input", "may hold only input_text, encrypted_content and input_image parts", where)


def _add(item: Item, messages: list[Json], referable: frozenset[str]) -> None:
    match item.type:
        case "message" if item.role == "assistant":
            _assistant_lacking("content", messages)["content"] = _first_text(item.content)
        case "message":
            messages.append({"role": item.role or "", "content": item.content, "name": item.name})
        case "reasoning" if item.encrypted_content:
            raise BadField("input", "has encrypted_content, which only its maker can read; send the text")
        case "reasoning":
            _assistant_lacking("reasoning", messages)["reasoning"] = _first_text(item.content or item.summary)
        case "function_call":
            _add_call(item, qualified_name(item.namespace, item.name or ""), item.arguments, messages)
        case "custom_tool_call":
            _add_call(
                item, qualified_name(item.namespace, item.name or ""), {"input": item.input or ""}, messages
            )
        case "tool_search_call":
            _add_call(item, SEARCH_NAME, item.arguments, messages)
        case "tool_search_output":
            content = search_result(item.tools or [], referable)
            messages.append({"role": "tool", "content": content, "tool_call_id": item.call_id})
        case _:
            messages.append({"role": "tool", "content": item.output, "tool_call_id": item.call_id})
            if item.type == "custom_tool_call_output":
                messages[-1]["is_custom"] = True


def _assistant_lacking(key: str | None, messages: list[Json]) -> Json:
    """An assistant's neighbouring items make one message, until one would replace another."""
    if not messages or messages[-1]["role"] != "assistant" or key in messages[-1]:
        messages.append({"role": "assistant"})
    return messages[-1]


def _add_call(item: Item, name: str, arguments: Any, messages: list[Json]) -> None:
    calls = _assistant_lacking(None, messages).setdefault("tool_calls", [])
    function = {"name": name, "arguments": arguments}
    calls.append({"id": item.call_id, "function": function, "type": "function"})


def _first_text(content: str | list[str | Json] | None) -> str:
    """vLLM reads no further than the first part of an assistant's message or reasoning."""
    first = content[0] if content and isinstance(content, list) else content or ""
    text = first.get("text", "") if isinstance(first, dict) else first
    if not isinstance(text, str):
        raise BadField("input", "has a part whose text is not a string; make it one")
    return text


def _with_paired_searches(given: list[Item]) -> list[Item]:
    """A search's output that names no call belongs to the oldest call that has none."""
    answered = {item.call_id for item in given if item.type == "tool_search_output"}
    items = list(given)
    waiting: deque[str | None] = deque()
    for index, item in enumerate(given):
        if item.type == "tool_search_call":
            if not item.call_id:
                item = items[index] = structs.replace(item, call_id=item.id or "")
            if item.call_id not in answered:
                waiting.append(item.call_id)
        elif item.type == "tool_search_output" and item.call_id is None:
            items[index] = structs.replace(item, call_id=waiting.popleft() if waiting else item.id)
    return items
