"""Reads a request of Anthropic's Messages API."""

import pprint
import sys
import time
from collections.abc import Iterator
from itertools import chain
from typing import Literal

from msgspec import Struct, structs

from tokend.errors import BadField
from tokend.text.prompts.apis.large_fields import (
    check_length,
    convert,
    is_set,
    parse_messages,
    parse_once,
    read_object,
)
from tokend.text.prompts.apis.requests import Messages
from tokend.text.prompts.chat import BILLING_LINE, Chat, function_tool
from tokend.text.prompts.images.parts import LocatedPart, is_data_url
from tokend.text.prompts.renderer import Renderer
from tokend.text.prompts.reuse.memo import Memo
from tokend.text.refusals import FieldNeedsEngine
from tokend.text.spec import Json


class _Tool(Struct):
    name: str
    input_schema: Json
    # Anthropic's own tools, such as web search, have another type and no schema.
    type: Literal["custom"] | None = None
    description: str | None = None
    strict: bool | None = None
    defer_loading: bool | None = None


class _ToolChange(Struct):
    name: str = ""
    definition: _Tool | None = None


class _ResultBlock(Struct):
    type: str
    source: Json | None = None
    text: str = ""
    tool_name: str | None = None
    name: str | None = None


class _Block(Struct):
    type: Literal[
        "text",
        "image",
        "thinking",
        "redacted_thinking",
        "tool_use",
        "tool_result",
        "tool_reference",
        "tool_addition",
        "tool_removal",
    ]
    text: str | None = None
    source: Json | None = None
    thinking: str | None = None
    id: str | None = None
    name: str | None = None
    input: Json | None = None
    tool_use_id: str | None = None
    content: str | list[Json] | None = None
    tool: _ToolChange | None = None


class _Turn(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[_Block]


_TURNS, _SYSTEM, _TOOLS = list[_Turn], str | list[_Block] | None, list[_Tool] | None


def read_messages(body: Messages, renderer: Renderer, memo: Memo) -> Chat:
    limits = renderer.limits
    turns = parse_messages(body.messages, "messages", _TURNS, limits, memo, _as_parsed)
    limits.check("max_chat_messages", len(turns), "a chat of {} messages")
    system = parse_once(body.system, "system", _SYSTEM, limits, memo, _top_system_text)
    instructing = [turn for turn in turns if turn.role == "system"]
    tools = _current_tools(
        parse_once(body.tools, "tools", _TOOLS, limits, memo, _declared_tools), instructing
    )

    def convert_turns(start: int) -> list[list[Json]]:
        return [
            list(_messages_of(turn, f"messages[{index}]", renderer, memo))
            for index, turn in enumerate(turns[start:], start)
        ]

    messages = list(chain.from_iterable(memo.extend(_messages_of, turns, convert_turns)))
    if renderer.needs_system_first:
        system = "".join([system, *(_system_text(turn.content) for turn in instructing)])
    if system:
        messages.insert(0, {"role": "system", "content": system})
    if messages or not (turns and renderer.takes_empty_chats):
        check_length(messages, "messages", limits)
    effort: str | None = body.output_config.effort if body.output_config else None
    if body.thinking and body.thinking.type in ("disabled", "between_tools"):
        effort = renderer.lowest_effort
    return Chat(
        messages,
        None if tools is None else memo.once(_as_function, tools, lambda: list(map(_as_function, tools))),
        reasoning_effort=effort,
        api="messages",
        template_args=read_object(body.chat_template_kwargs, "chat_template_kwargs", limits),
        has_template_args=is_set(body.chat_template_kwargs),
        response_format=(body.output_config.format or None) if body.output_config else None,
    )


def _as_parsed(turns: list[_Turn], start: int) -> list[_Turn]:
    return turns


def _declared_tools(tools: list[_Tool] | None) -> list[_Tool] | None:
    return tools


def _top_system_text(system: str | list[_Block] | None) -> str:
    return system if isinstance(system, str) else _system_text(system or [])


def _system_text(content: str | list[_Block]) -> str:
    texts = [content] if isinstance(content, str) else [b.text or "" for b in content if b.type == "text"]
    return "".join(text for text in texts if not text.startswith(BILLING_LINE))


def _messages_of(turn: _Turn, where: str, renderer: Renderer, memo: Memo) -> Iterator[Json]:
    """A user's tool results become messages of their own, before the rest of the turn."""
    if turn.role == "system":
        if not renderer.needs_system_first and (text := _system_text(turn.content)):
            yield {"role": "system", "content": text}
        return
    if isinstance(turn.content, str):
        yield {"role": turn.role, "content": turn.content}
        return
    parts: list[Json] = []
    calls: list[Json] = []
    thoughts: list[str] = []
    for index, block in enumerate(turn.content):
        if block.type == "text" and block.text:
            parts.append({"type": "text", "text": block.text})
        elif block.type == "image" and block.source:
            parts.append(_image_part(block, f"{where}.content[{index}]"))
        elif block.type == "thinking" and block.thinking is not None:
            thoughts.append(block.thinking)
        elif block.type == "tool_use":
            if not block.id:  # It gets the time.
                memo.forget()
            function = {"arguments": block.input or {}, "name": block.name or ""}
            calls.append(
                {"id": block.id or f"call_{time.time():.0f}", "function": function, "type": "function"}
            )
        elif block.type == "tool_result" and turn.role == "user":
            yield from _tool_result(block, f"{where}.content[{index}].content")
        elif block.type == "tool_result":
            parts.append({"type": "text", "text": f"Tool result: {_as_python_prints(block.content or '')}"})
    if parts or turn.role == "assistant":
        content = parts[0]["text"] if len(parts) == 1 and "text" in parts[0] else [*parts] or None
        reasoning = "".join(thoughts) if thoughts else None
        yield {"role": turn.role, "content": content, "reasoning": reasoning, "tool_calls": calls}


def _as_python_prints(content: str | list[Json]) -> str:
    """`str(content)`, which would hold the GIL throughout."""
    return (
        content if isinstance(content, str) else pprint.pformat(content, width=sys.maxsize, sort_dicts=False)
    )


def _tool_result(result: _Block, where: str) -> Iterator[Json]:
    # vLLM skips a block of any other type, whatever it holds.
    blocks: dict[int, _ResultBlock] = {
        index: convert(block, f"{where}[{index}]", _ResultBlock)
        for index, block in enumerate(result.content if isinstance(result.content, list) else ())
        if block.get("type") in ("text", "image", "tool_reference")
    }
    texts = [block.text for block in blocks.values() if block.type == "text"]
    text = result.content if isinstance(result.content, str) else "\n".join(texts)
    names = [block.tool_name or block.name for block in blocks.values() if block.type == "tool_reference"]
    parts: list[str | Json] = [{"type": "tool_reference", "name": name} for name in names if name]
    if parts and text:
        parts.append({"type": "text", "text": text})
    yield {"role": "tool", "content": parts or text, "tool_call_id": result.tool_use_id or ""}
    if images := [_image_part(each, f"{where}[{at}]") for at, each in blocks.items() if each.type == "image"]:
        yield {"role": "user", "content": images}


def _image_part(block: _Block | _ResultBlock, where: str) -> Json:
    source = block.source or {}
    url = str(source.get("url")) if source.get("type") == "url" else f"data:;base64,{source.get('data', '')}"
    # vLLM reads no uuid in this API, so the hash needs the file.
    if not is_data_url(url):
        raise FieldNeedsEngine(
            "messages", "is an image at a URL, and tokend fetches no URL; send it as base64", where
        )
    return LocatedPart({"type": "image_url", "image_url": url}, where)


def _current_tools(declared: list[_Tool] | None, turns: list[_Turn]) -> list[_Tool] | None:
    """The tools after the additions and removals that system turns make."""
    changes = [
        (block.type == "tool_addition", block.tool)
        for turn in turns
        if isinstance(turn.content, list)
        for block in turn.content
        if block.type in ("tool_addition", "tool_removal") and block.tool
    ]
    if not changes:
        return declared
    tools = {tool.name: tool for tool in declared or ()}
    is_offered: dict[str, bool] = {}
    for adds, change in changes:
        name = change.definition.name if change.definition else change.name
        if change.definition:
            tools[name] = change.definition
        elif name not in tools:
            raise BadField("messages", f"add or remove the tool {name[:100]!r}; declare it in tools")
        elif adds:
            tools[name] = structs.replace(tools[name], defer_loading=None)
        is_offered[name] = adds
    return [tool for name, tool in tools.items() if is_offered.get(name, True)]


def _as_function(tool: _Tool) -> Json:
    schema = tool.input_schema if "type" in tool.input_schema else tool.input_schema | {"type": "object"}
    return function_tool(tool.name, tool.description, schema, tool.strict, tool.defer_loading)
