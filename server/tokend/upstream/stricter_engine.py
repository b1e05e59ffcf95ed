"""Chats that tokend renders and vLLM may not. In front of an engine, they get the engine's outcome."""

from tokend.errors import BadField, Unimplemented
from tokend.text.model import Model
from tokend.text.prompts.chat import Chat
from tokend.text.spec import Json
from tokend.upstream.render_fingerprint import renderer_name

_USUAL_KEYS = {role: {"role", "content"} for role in ("system", "user", "assistant")}
_USUAL_KEYS["tool"] = {"role", "content", "tool_call_id"}


def check_chat(chat: Chat, model: Model) -> None:
    if chat.items and any(isinstance(item.output, list) for item in chat.items.items):
        raise Unimplemented("only the engine can tell whether it takes a call's output in parts")
    for message in chat.messages:
        content = message.get("content")
        if type(content) is not list:
            continue
        if str in map(type, content):
            _check_bare_strings(message, chat.api, renderer_name(model))
        if any(map(_lacks_detail, content)):
            raise Unimplemented("only the engine can tell whether it takes an input_image with no detail")


def _lacks_detail(part: object) -> bool:
    return isinstance(part, dict) and part.get("type") == "input_image" and "detail" not in part


def _check_bare_strings(message: Json, api: str, renderer: str) -> None:
    """vLLM refuses content that is a list of nothing else, unless the message's other keys mislead it."""
    if renderer == "harmony":
        if api == "chat" and message["role"] == "tool":
            return
    elif renderer != "mistral" and api in ("chat", "tokenize"):
        if dict in map(type, message["content"]):
            return
        if _USUAL_KEYS.get(message["role"]) == message.keys():
            raise BadField("messages", "have a list of strings as content; send a string, or text parts")
    raise Unimplemented("only the engine can tell whether it takes a bare string as a part")
