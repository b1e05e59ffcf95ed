"""Reads an EncodeChat request, whose messages reach the template with every key that they have."""

import marshal
from typing import Any

from tokend.errors import InvalidInput
from tokend.text.prompts.apis.requests import EncodeChat
from tokend.text.prompts.chat import Chat
from tokend.text.prompts.json_input import parse_json
from tokend.text.prompts.request_limits import RequestLimits
from tokend.text.prompts.reuse.memo import Memo


def read_encode_chat(body: EncodeChat, limits: RequestLimits, memo: Memo) -> Chat:
    if not isinstance(body.messages, list) or not body.messages:
        raise InvalidInput("messages must be a list of at least one message")

    def parse(start: int) -> list[Any]:
        return [parsed_message(message, limits) for message in body.messages[start:]]

    def parse_tools() -> Any:
        check_tools(tools := parsed_field(body.tools, "tools_json", list, limits))
        return tools

    messages = (
        memo.parse(parsed_message, list(map(_as_bytes, body.messages)), parse) if memo.is_on else parse(0)
    )
    tools = memo.once(check_tools, [body.tools], parse_tools)
    arguments = parsed_field(body.template_args, "template_args_json", dict, limits)
    if not isinstance(arguments, dict | None):
        raise InvalidInput("the template arguments must be an object")
    return Chat(messages, tools, body.add_generation_prompt, body.continue_final_message, arguments or {})


def _as_bytes(message: Any) -> bytes:
    """To know it by. The first byte keeps a parsed message from being taken for one in JSON."""
    return b"j" + message if type(message) is bytes else b"p" + marshal.dumps(message, 2)


def check_tools(tools: Any) -> None:
    if tools is not None and not (isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)):
        raise InvalidInput("tools must be a list of objects")


def parsed_message(message: Any, limits: RequestLimits) -> Any:
    if type(message) is not bytes:
        return message
    return parse_json(message, "a message's json", limits.max_json_depth)


def parsed_field(field: Any, name: str, kind: type, limits: RequestLimits) -> Any:
    if type(field) is not bytes:
        return field
    value = parse_json(field, name, limits.max_json_depth) if field else None
    if value is not None and not isinstance(value, kind):
        raise InvalidInput(f"{name} must be a JSON {'array' if kind is list else 'object'}")
    return value
