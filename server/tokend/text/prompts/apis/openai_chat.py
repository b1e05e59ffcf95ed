"""Reads a request of OpenAI's Chat Completions API."""

from typing import Any

from tokend.errors import BadField
from tokend.text.prompts.apis.bodies import ChatCompletions, Tokenize
from tokend.text.prompts.apis.conversation import Conversation, Message, Tool, read_template_args
from tokend.text.prompts.apis.fields import Limits, check_length, is_set, parse_field
from tokend.text.spec import Json

_MESSAGES, _TOOLS, _DOCUMENTS = list[Message], list[Tool] | None, list[Any] | None


def read_chat(body: ChatCompletions, limits: Limits, is_harmony: bool) -> Conversation:
    if is_set(body.chat_template) and not is_harmony:
        raise BadField("chat_template", "cannot come with a request; give it to the server's --chat-template")
    messages: list[Message] = parse_field(body.messages, "messages", _MESSAGES, limits)
    check_length(messages, "messages", limits)
    tools: list[Tool] | None = parse_field(body.tools, "tools", _TOOLS, limits) if body.tools else None
    if tools and any(tool.type != "function" for tool in tools):
        raise BadField("tools", 'must each look like {"type": "function", "function": {"name": "..."}}')
    # For a template, vLLM's /tokenize overlooks `reasoning_content`.
    is_tokenize = type(body) is Tokenize and not is_harmony
    for message in messages:
        if message.reasoning is None and not is_tokenize:
            message.reasoning = message.reasoning_content
        if message.tool_calls:
            message.tool_calls = list(map(_call_in_schema_order, message.tool_calls))
        if isinstance(message.tools, list):
            message.tools = list(map(_tool_in_schema_order, message.tools))
    continues = bool(body.continue_final_message)
    return Conversation(
        messages,
        tools or None,
        not continues if body.add_generation_prompt is None else body.add_generation_prompt,
        continues,
        body.reasoning_effort,
        parse_field(body.documents, "documents", _DOCUMENTS, limits) if body.documents else None,
        read_template_args(body.chat_template_kwargs, limits),
    )


def _call_in_schema_order(call: Json) -> Any:
    """Templates print calls as JSON, and vLLM's validation puts the keys that it knows first."""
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
