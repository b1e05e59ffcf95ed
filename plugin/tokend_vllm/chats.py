"""Turns a chat that vLLM is about to render into a body for tokend, if it has only the forms that are probed.

A form that is missing here costs speed. One that is here, and not in chat_agreement.py's probes, risks ids.
"""

import json
from typing import Any, NamedTuple

import msgspec

from tokend_vllm.log import vllm_renders

Json = dict[str, Any]

# SDKs send an assistant's message back with these, unset.
UNSET_FIELDS: Json = {"refusal": None, "audio": None, "function_call": None, "annotations": []}
_KEYS_BY_ROLE = {
    "system": {"role", "content", "name"},
    "developer": {"role", "content", "name"},
    "user": {"role", "content", "name"},
    "assistant": {"role", "content", "name", "reasoning", "tool_calls", *UNSET_FIELDS},
    "tool": {"role", "content", "name", "tool_call_id"},
}
# A template may print these objects whole, so the order counts. It is the one that vLLM's validation gives.
_CALL_KEYS, _CALLED_KEYS = ("id", "function", "type"), ("arguments", "name")
_TOOL_KEYS = ("type", "function")
_FUNCTION_KEYS = [("name", "description", "parameters"), ("name", "description", "parameters", "strict")]
# They replace the chat or the template, or act only on a long prompt, which no probe would show.
_UNPROBED_ARGUMENTS = {"chat_template", "conversation", "messages", "truncation", "max_length", "padding"}
_MAX_ARGUMENTS_CHARS = 1024


class Setup(NamedTuple):
    """All that decides a chat's ids, beside its messages and tools."""

    template: str | None
    content_format: str
    # As JSON, which can be hashed, and tells True from 1.
    arguments: str
    has_tools: bool
    add_special_tokens: bool

    def template_arguments(self) -> Json:
        return dict(json.loads(self.arguments))


class Chat(NamedTuple):
    setup: Setup
    body: bytes


def read_chat(messages: list[Json], params: Any, add_special_tokens: bool, salt: str | None) -> Chat | None:
    """`params` is vLLM's ChatParams, with the server's defaults applied."""
    arguments = dict(params.chat_template_kwargs)
    tools = arguments.pop("tools", None)
    if arguments.get("continue_final_message"):
        vllm_renders("that continue their final message")
    elif not all(map(_is_plain_message, messages)) or not messages or messages[-1]["role"] == "system":
        vllm_renders("with media, or with messages of an unusual form")
    elif tools is not None and not (type(tools) is list and tools and all(map(_is_plain_tool, tools))):
        vllm_renders("with tools of an unusual form")
    elif (
        not _UNPROBED_ARGUMENTS.isdisjoint(arguments)
        or any(type(value) not in (bool, int, str) or value == "auto" for value in arguments.values())
        or len(as_json := json.dumps(arguments, sort_keys=True)) > _MAX_ARGUMENTS_CHARS
    ):
        vllm_renders("with documents, or with template arguments other than flags, integers and words")
    else:
        content_format = params.chat_template_content_format
        setup = Setup(params.chat_template, content_format, as_json, bool(tools), add_special_tokens)
        try:
            return Chat(setup, write_body(setup, messages, tools, salt))
        except (ValueError, TypeError, RecursionError):
            vllm_renders("with values that JSON cannot hold")
    return None


def write_body(
    setup: Setup, messages: list[Json], tools: list[Json] | None, salt: str | None = None
) -> bytes:
    """Raises for a lone surrogate or a NaN."""
    arguments = setup.template_arguments()
    arguments.pop("tokenize", None)
    body: Json = {"messages": messages}
    if tools:  # msgspec would write a NaN as null.
        body["tools"] = msgspec.Raw(json.dumps(tools, allow_nan=False, ensure_ascii=False).encode())
    body |= {key: arguments.pop(key, False) for key in ("add_generation_prompt", "continue_final_message")}
    effort = arguments.get("reasoning_effort")
    if effort and arguments == {"reasoning_effort": effort, "enable_thinking": effort != "none"}:
        body["reasoning_effort"] = effort  # As it was sent. Mistral takes no template arguments.
    elif arguments:
        body["chat_template_kwargs"] = arguments
    return msgspec.json.encode(body | {"cache_salt": salt})


def has_long_call_ids(messages: list[Json]) -> bool:
    """Of a chat that `read_chat` took. Only some of vLLM's routes cut them to Mistral's nine characters."""
    ids = [call["id"] for message in messages for call in message.get("tool_calls") or ()]
    return any(len(each) > 9 for each in [*ids, *(message.get("tool_call_id", "") for message in messages)])


def _is_plain_message(message: Json) -> bool:
    if type(message) is not dict or not message.keys() <= _KEYS_BY_ROLE.get(message.get("role", ""), set()):
        return False
    for key, value in message.items():
        if key in UNSET_FIELDS:
            is_plain = value in (None, UNSET_FIELDS[key])
        elif type(value) is str:
            is_plain = key != "tool_calls"
        elif value is None:
            is_plain = message["role"] == "assistant" and key != "name"
        elif key == "tool_calls":
            is_plain = type(value) is list and all(map(_is_plain_call, value))
        elif key == "content" and message["role"] != "assistant":  # vLLM can read its parts only once.
            is_plain = type(value) is list and bool(value) and all(map(_is_plain_part, value))
        else:
            is_plain = False
        if not is_plain:
            return False
    return "content" in message or "tool_calls" in message


def _is_plain_part(part: Any) -> bool:
    if type(part) is not dict or part.keys() != {"type", "text"}:
        return False
    return part["type"] == "text" and type(part["text"]) is str and part["text"] != ""


def _is_plain_call(call: Any) -> bool:
    if not _has_keys(call, _CALL_KEYS) or not _has_keys(function := call["function"], _CALLED_KEYS):
        return False
    strings = type(call["id"]) is type(function["name"]) is type(function["arguments"]) is str
    return strings and call["type"] == "function"


def _is_plain_tool(tool: Any) -> bool:
    if not _has_keys(tool, _TOOL_KEYS) or type(function := tool["function"]) is not dict:
        return False
    return tuple(function) in _FUNCTION_KEYS and type(function.get("strict", False)) is bool


def _has_keys(value: Any, keys: tuple[str, ...]) -> bool:
    return type(value) is dict and tuple(value) == keys
