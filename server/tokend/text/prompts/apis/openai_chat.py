"""Reads a request of OpenAI's Chat Completions API."""

from typing import Any, Required, TypedDict

from msgspec import Struct, structs

from tokend.errors import BadField
from tokend.text.prompts.apis.large_fields import (
    check_length,
    is_set,
    parse_field,
    parse_messages,
    parse_once,
    read_object,
)
from tokend.text.prompts.apis.requests import ChatCompletions, Tokenize
from tokend.text.prompts.chat import Chat, function_tool
from tokend.text.prompts.renderer import Renderer
from tokend.text.prompts.reuse.memo import Memo
from tokend.text.refusals import FieldNeedsEngine
from tokend.text.spec import Json


class _ChatMessage(TypedDict, total=False):
    """The keys that vLLM reads. No other reaches a renderer."""

    role: Required[str]
    content: str | list[str | Json] | None
    reasoning: Any
    reasoning_content: Any
    refusal: Any
    tool_calls: list[Json] | None
    tool_call_id: Any
    name: Any
    task: Any
    tools: Any
    response_format: Any


class _Function(Struct, gc=False):
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None
    defer_loading: bool | None = None


class _ChatTool(Struct, gc=False):
    function: _Function
    type: str = "function"
    defer_loading: bool | None = None


_CALL_KEYS, _FUNCTION_KEYS = {"id", "function", "type"}, {"arguments", "name"}
_MESSAGES, _TOOLS, _DOCUMENTS = list[_ChatMessage], list[_ChatTool] | None, list[Any] | None


def read_chat(body: ChatCompletions, renderer: Renderer, memo: Memo) -> Chat:
    limits, is_tokenize = renderer.limits, type(body) is Tokenize
    if body.chat_template and is_set(body.chat_template) and not renderer.overlooks_options:
        raise FieldNeedsEngine(
            "chat_template", "cannot come with a request; give it to the server's --chat-template"
        )
    read = _with_reasoning if not is_tokenize or renderer.tokenizes_reasoning_content else _in_schema_order
    messages = parse_messages(body.messages, "messages", _MESSAGES, limits, memo, read)
    check_length(messages, "messages", limits)
    continues = bool(body.continue_final_message)
    return Chat(
        messages,
        parse_once(body.tools, "tools", _TOOLS, limits, memo, _tools) if body.tools else None,
        not continues if body.add_generation_prompt is None else body.add_generation_prompt,
        continues,
        read_object(body.chat_template_kwargs, "chat_template_kwargs", limits),
        body.reasoning_effort,
        parse_field(body.documents, "documents", _DOCUMENTS, limits) if body.documents else None,
        "tokenize" if is_tokenize else "chat",
        has_template_args=is_set(body.chat_template_kwargs),
        response_format=body.response_format or None,
    )


def _with_reasoning(messages: list[Json], start: int) -> list[Json]:
    for message in messages:
        if "reasoning_content" in message and message.get("reasoning") is None:
            message["reasoning"] = message["reasoning_content"]
    return _in_schema_order(messages, start)


def _in_schema_order(messages: list[Json], start: int) -> list[Json]:
    for message in messages:
        if calls := message.get("tool_calls"):
            message["tool_calls"] = list(map(_call_in_schema_order, calls))
        if "tools" in message and isinstance(message["tools"], list):
            message["tools"] = list(map(_tool_in_schema_order, message["tools"]))
    return messages


def _tools(given: list[_ChatTool] | None) -> list[Json] | None:
    return list(map(_tool, given)) if given else None


def _tool(given: _ChatTool) -> Json:
    if given.type != "function":
        raise BadField("tools", 'must each look like {"type": "function", "function": {"name": "..."}}')
    tool = function_tool(*structs.astuple(given.function))
    if given.defer_loading is not None:
        tool["function"].setdefault("defer_loading", given.defer_loading)
        tool["defer_loading"] = given.defer_loading
    return tool


def _call_in_schema_order(call: Json) -> Any:
    """Templates print calls as JSON, and vLLM's validation puts the keys that it knows first."""
    function = call.get("function")
    if call.keys() == _CALL_KEYS and type(function) is dict and function.keys() == _FUNCTION_KEYS:
        function = {"arguments": function["arguments"], "name": function["name"]}
        return {"id": call["id"], "function": function, "type": call["type"]}
    return _in_order(call, ("id", "function", "type"), function=("arguments", "name"))


def _tool_in_schema_order(tool: Any) -> Any:
    return _in_order(tool, ("function", "type"), function=("name", "description", "parameters", "strict"))


def _in_order(value: Any, keys: tuple[str, ...], function: tuple[str, ...] = ()) -> Any:
    if not isinstance(value, dict):
        return value
    ordered = {key: None for key in keys if key in value} | value
    if function and "function" in ordered:
        ordered["function"] = _in_order(ordered["function"], function)
    return ordered
