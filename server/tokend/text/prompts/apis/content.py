"""A message's content as vLLM gives it to a template: one string, or a list of parts."""

from typing import Any

from tokend.errors import InvalidInput
from tokend.text.prompts.apis.conversation import BILLING_LINE, Message
from tokend.text.prompts.images.chat_images import ChatImages
from tokend.text.prompts.images.parts import is_image
from tokend.text.prompts.renderers.template.messages import TEXT_KEYS, refuse_media
from tokend.text.spec import Json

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


def content_of(message: Message, as_parts: bool, images: ChatImages, index: int) -> str | list[Json]:
    role, content = message.role, message.content
    if role == "assistant" and not content and message.refusal and isinstance(message.refusal, str):
        content = message.refusal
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
