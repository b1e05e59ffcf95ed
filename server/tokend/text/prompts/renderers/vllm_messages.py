"""Messages as vLLM gives them to a template, and to the renderers that stand in for one."""

from collections.abc import Callable, Hashable
from typing import Any

from tokend.errors import InvalidInput
from tokend.text.prompts.chat import BILLING_LINE
from tokend.text.prompts.images.chat_images import ChatImages
from tokend.text.prompts.images.parts import is_image
from tokend.text.prompts.json_input import ArgumentsParser
from tokend.text.prompts.request_limits import RequestLimits
from tokend.text.prompts.reuse.memo import NO_MEMO, Memo, same_length
from tokend.text.refusals import NeedsEngine
from tokend.text.spec import Json

_TALLY_BYTES = 144
# The key that holds the text, by type of part.
TEXT_KEYS = {
    "text": "text",
    "input_text": "text",
    "output_text": "text",
    "refusal": "refusal",
    "thinking": "thinking",
}
# Of a part's other keys, those that vLLM does not know reach the template.
_KNOWN_KEYS = frozenset(
    {
        "type",
        "text",
        "thinking",
        "closed",
        "refusal",
        "name",
        "uuid",
        "data",
        "file",
        "prompt_cache_breakpoint",
    }
    | {"image_url", "image_pil", "image_embeds", "video_url", "video_embeds"}
    | {"audio_url", "audio_embeds", "input_audio"}
)


def vllm_messages(
    messages: list[Json], as_parts: bool, images: ChatImages, limits: RequestLimits, memo: Memo = NO_MEMO
) -> list[Json]:
    """Content is one string, or a list of parts if `as_parts`. The arguments of calls are parsed."""

    def convert(message: Json, index: int, parser: ArgumentsParser) -> Json:
        return _message(message, _content(message, as_parts, images, index), parser)

    return convert_each((vllm_messages, as_parts), messages, convert, images, limits, memo)


def convert_each(
    name: Hashable,
    messages: list[Json],
    convert: Callable[[Json, int, ArgumentsParser], Json],
    images: ChatImages,
    limits: RequestLimits,
    memo: Memo,
) -> list[Json]:
    """Those that the memo has are skipped, and their images and JSON values are counted as they were."""
    parser = ArgumentsParser(limits)
    if not memo.is_on:
        return [convert(message, index, parser) for index, message in enumerate(messages)]
    settings = [images.kwargs, images.media_kwargs]
    old_messages, old_settings, old_converted, found = memo.lists(name) or [()] * 4
    start = same_length(old_messages, messages) if same_length(old_settings, settings) == 2 else 0
    # The values and the images so far, after each message.
    converted, tallies = list(old_converted[:start]), (memo.state(name) or [])[:start]
    if start:
        parser.values, image_count = tallies[-1]
        images.restore(found[:image_count])
    for index, message in enumerate(messages[start:], start):
        converted.append(convert(message, index, parser))
        tallies.append((parser.values, len(images.found)))
    memo.keep(
        name, messages, settings, converted, images.found, state=tallies, size=_TALLY_BYTES * len(tallies)
    )
    return converted


def _message(given: Json, content: str | list[Json], parser: ArgumentsParser) -> Json:
    """Some templates print a whole message, so even the order of its keys is vLLM's."""
    role = given["role"]
    message: Json = {"role": role, "content": content}
    if role == "assistant":
        if calls := given.get("tool_calls"):
            message["tool_calls"] = with_parsed_arguments(calls, parser)
        if (text := given.get("reasoning")) is not None:
            message = {"thinking": text, **message, "reasoning": text, "reasoning_content": text}
    elif role == "tool" and (call_id := given.get("tool_call_id")) is not None:
        message["tool_call_id"] = call_id
    if "name" in given and isinstance(given["name"], str):
        message["name"] = given["name"]
    if "task" in given and isinstance(given["task"], str):
        message["task"] = given["task"]
    if role == "developer" and given.get("tools") is not None:
        message["tools"] = given["tools"]
    return message


def _content(message: Json, as_parts: bool, images: ChatImages, index: int) -> str | list[Json]:
    role, content = message["role"], message.get("content")
    if not content and role == "assistant" and isinstance(refusal := message.get("refusal"), str):
        content = refusal or content
    if isinstance(content, str) and not (role == "system" and content.startswith(BILLING_LINE)):
        return [{"type": "text", "text": content}] if as_parts and role != "tool" else content
    given = [content] if isinstance(content, str) else content or []
    if role == "system":
        given = [kept for part in given if (kept := _without_billing_line(part)) is not None]
    where = f"messages[{index}].content"
    parts = [
        read for at, part in enumerate(given) if (read := _read_part(part, role, images, f"{where}[{at}]"))
    ]
    if not as_parts:
        text = "\n".join(filter(None, (part.get("text") or part.get("name") for part in parts)))
        return images.with_placeholders(text, sum(part["type"] == "image" for part in parts), where)
    if role == "tool" and all(part["type"] == "text" for part in parts):
        return "\n".join(part["text"] for part in parts)
    return parts


def _without_billing_line(part: str | Json) -> str | Json | None:
    text = part if isinstance(part, str) else part.get("text") if part.get("type", "text") == "text" else None
    if not (isinstance(text, str) and text.startswith(BILLING_LINE)):
        return part
    if rest := text.partition("\n")[2]:
        return rest if isinstance(part, str) else part | {"text": rest}
    return None


def _read_part(part: str | Json, role: str, images: ChatImages, where: str) -> Json | None:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    if is_image(part):
        images.add(part, where)
        return {"type": "image", **_unknown_to_vllm(part)}
    kind = str(part.get("type") or ("text" if "text" in part else next(iter(part), "text")))
    if kind == "tool_reference":
        return {"type": kind, "name": _string(part, "name", role)}
    if kind not in TEXT_KEYS:
        raise refuse_media(f"a part of a message of the role {role[:40]!r}", kind)
    if part.get(TEXT_KEYS[kind]) is None:
        return None
    return {"type": "text", "text": _string(part, TEXT_KEYS[kind], role), **_unknown_to_vllm(part)}


def _unknown_to_vllm(part: Json) -> Json:
    return {key: value for key, value in part.items() if key not in _KNOWN_KEYS}


def _string(part: Json, key: str, role: str) -> str:
    value: Any = part.get(key)
    if not isinstance(value, str):
        raise InvalidInput(f"the {key} of a part must be a string, in a message of the role {role[:40]!r}")
    return value


def refuse_media(where: str, kind: str) -> NeedsEngine:
    return NeedsEngine(
        f"{where} has the type {kind[:40]!r}, which tokend cannot encode: the ids of audio, video or "
        "embeddings depend on the engine's processor, so send this chat to the engine"
    )


def with_parsed_arguments(calls: list[Json], parser: ArgumentsParser) -> list[Json]:
    return [
        call | {"function": call["function"] | {"arguments": _arguments(call["function"], parser)}}
        if isinstance(call.get("function"), dict)
        else call
        for call in calls
    ]


def _arguments(function: Json, parser: ArgumentsParser) -> Json:
    """As in vLLM, anything but an object becomes `{}`: a model's one bad call must not end its chat."""
    arguments = function.get("arguments")
    if isinstance(arguments, str):
        arguments = parser.parse(arguments)
    return arguments if isinstance(arguments, dict) else {}
