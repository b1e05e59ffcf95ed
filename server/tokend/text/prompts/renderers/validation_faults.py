"""Valid messages on which vLLM fails. The engine has no ids for them, so tokend gives none either.

vLLM validates a message as OpenAI's type or as its own, whichever knows more of its keys. OpenAI's type
turns each list into an iterator, which takes no bare string, and which some models' code cannot read.
"""

from tokend.errors import BadField
from tokend.text.prompts.chat import Chat
from tokend.text.spec import Json

_ONLY_VLLMS = ("reasoning", "task", "tools")


def refuse_bare_strings(chat: Chat) -> None:
    for index, message in enumerate(chat.messages if chat.api in ("chat", "tokenize") else ()):
        if isinstance(parts := message.get("content"), list) and parts and _has_openais_type(message):
            raise _fails(index, "content", 'is a list of strings; send one, or parts with "type": "text"')


def refuse_empty_lists(chat: Chat) -> None:
    for index, message in enumerate(chat.messages if chat.api == "chat" else ()):
        if message.get("content") == [] and _has_openais_type(message):
            raise _fails(index, "content", 'is an empty list; send ""')


def refuse_counted_calls(chat: Chat) -> None:
    """Only /tokenize leaves the calls as an iterator."""
    for index, message in enumerate(chat.messages if chat.api == "tokenize" else ()):
        if message.get("tool_calls") is not None and _has_openais_type(message):
            raise _fails(index, "tool_calls", "need a content that is not null, and at least one call")


def _has_openais_type(message: Json) -> bool:
    content, role = message.get("content", ""), message["role"]
    if role not in ("system", "developer", "user", "assistant", "tool"):
        return False
    if content is None:
        return True
    if message.get("tool_calls") or (isinstance(content, list) and dict in map(type, content)):
        return False
    only_vllms = (*_ONLY_VLLMS, "name" if role == "tool" else "tool_call_id")
    return sum(key in message for key in only_vllms) <= (role == "assistant" and "refusal" in message)


def _fails(index: int, key: str, fault: str) -> BadField:
    return BadField("messages", f"{fault}, or vLLM fails on it with this model", f"messages[{index}].{key}")
