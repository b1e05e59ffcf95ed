"""Checks a conversation and gives it the shape that its template expects. The caller's is not changed."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, cast

from tokend.errors import InvalidInput
from tokend.text.prompts.images.chat_images import ChatImages
from tokend.text.prompts.images.parts import is_image
from tokend.text.prompts.json_input import ArgumentsParser
from tokend.text.prompts.renderers.vllm_messages import (
    TEXT_KEYS,
    convert_each,
    refuse_media,
    with_parsed_arguments,
)
from tokend.text.prompts.request_limits import RequestLimits
from tokend.text.prompts.reuse.memo import Memo
from tokend.text.spec import Json

_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")


class ContentFormat(Enum):
    """What a template can read as a message's content."""

    STRING = auto()
    PARTS = auto()
    EITHER = auto()


@dataclass(frozen=True, eq=False)
class ContentFormats:
    by_role: dict[str, ContentFormat]
    otherwise: ContentFormat


def prepare_messages(
    messages: list[Any], formats: ContentFormats, limits: RequestLimits, images: ChatImages, memo: Memo
) -> list[Json]:
    takes_strings = ContentFormat.PARTS not in formats.by_role.values()

    def convert(message: Any, index: int, parser: ArgumentsParser) -> Json:
        is_plain = type(message) is dict and len(message) == 2
        if takes_strings and is_plain and type(message.get("role")) is type(message.get("content")) is str:
            return cast(Json, message)
        return _prepare(message, f"messages[{index}]", formats, parser, images)

    return convert_each(formats, messages, convert, images, limits, memo)


def _prepare(
    given: Any, where: str, formats: ContentFormats, parser: ArgumentsParser, images: ChatImages
) -> Json:
    if not isinstance(given, dict) or not isinstance(given.get("role"), str):
        raise InvalidInput(f"{where} must be an object with a string 'role'")
    # Templates cope with a missing key, but print a null as "None".
    message = {key: value for key, value in given.items() if value is not None}
    content_format = formats.by_role.get(message["role"], formats.otherwise)
    if "content" in message or content_format is not ContentFormat.EITHER:
        message["content"] = _content(message.get("content", []), f"{where}.content", content_format, images)
    if message.get("tool_calls") == []:
        del message["tool_calls"]
    elif "tool_calls" in message:
        message["tool_calls"] = _tool_calls(message["tool_calls"], f"{where}.tool_calls", parser)
    # Clients and templates disagree on what reasoning is called, so `transformers` offers it both ways.
    for key in _REASONING_KEYS:
        if key in message:
            return {"thinking": message[key], **message, "reasoning_content": message[key]}
    return message


def _content(content: Any, where: str, content_format: ContentFormat, images: ChatImages) -> str | list[Json]:
    if isinstance(content, str):
        return [{"type": "text", "text": content}] if content_format is ContentFormat.PARTS else content
    if not isinstance(content, list):
        raise InvalidInput(f"{where} must be a string, a list of parts or null")
    parts = [_part(part, f"{where}[{index}]", images) for index, part in enumerate(content)]
    if content_format is ContentFormat.STRING:
        texts = [part[TEXT_KEYS[part["type"]]] for part in parts if part["type"] != "image"]
        text = "\n".join(filter(None, texts))
        return images.with_placeholders(text, len(parts) - len(texts), where)
    return parts


def _part(part: Any, where: str, images: ChatImages) -> Json:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    if not isinstance(part, dict):
        raise InvalidInput(f'{where} must be an object such as {{"type": "text", "text": "..."}}')
    if is_image(part):
        images.add(part, where)
        return {"type": "image"}
    kind = str(part.get("type") or ("text" if "text" in part else next(iter(part), "text")))
    if kind not in TEXT_KEYS:
        raise refuse_media(where, kind)
    text = part.get(TEXT_KEYS[kind])
    if not isinstance(text, str):
        raise InvalidInput(f"{where}.{TEXT_KEYS[kind]} must be a string")
    # Templates know thinking parts by that name, and would skip the other aliases of text.
    return part if kind == "thinking" else part | {"type": "text", "text": text}


def _tool_calls(calls: Any, where: str, parser: ArgumentsParser) -> list[Json]:
    if not isinstance(calls, list) or not all(isinstance(call, dict) for call in calls):
        raise InvalidInput(f"{where} must be a list of objects")
    return with_parsed_arguments(calls, parser)
