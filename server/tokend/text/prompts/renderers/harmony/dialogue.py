"""The Harmony messages that vLLM makes of a conversation, and of a Responses request's items."""

from collections.abc import Iterator
from typing import Any

from msgspec import Struct

from tokend.errors import BadField, InvalidInput
from tokend.text.prompts.apis.response_tools import as_functions
from tokend.text.prompts.apis.responses import Item, ResponseInput
from tokend.text.prompts.chat import LONGEST_NAME, Chat
from tokend.text.prompts.json_output import dumps
from tokend.text.refusals import FieldNeedsEngine
from tokend.text.spec import Json

Content = str | list[str | Json] | None

_INSTRUCTING = ("system", "developer")
_CHAT_PARTS = ("text", "refusal", "thinking", "tool_reference", "image_url")
# Without a tool server, vLLM leaves these out of the prompt.
_SERVER_TOOLS = ("web_search_preview", "code_interpreter", "container")


class HarmonyTurn(Struct, gc=False):
    # A role, or the name of a tool.
    author: str
    # Each is encoded apart.
    texts: list[str]
    channel: str | None = None
    recipient: str | None = None


class Dialogue(Struct, gc=False):
    instructions: str | None
    functions: list[Json]
    # An empty developer message stands in for tools that are all left out.
    has_tools: bool
    reasoning_effort: str | None
    turns: list[HarmonyTurn]


def instructions_turn(text: str) -> HarmonyTurn:
    return HarmonyTurn("developer", [f"# Instructions\n\n{text}"])


def of_messages(chat: Chat) -> Dialogue:
    messages, instructions = list(chat.messages), None
    for index, message in enumerate(messages):
        role = message["role"]
        is_exposed = chat.api == "tokenize" or role == "tool" or (index == 0 and role in _INSTRUCTING)
        if is_exposed and _is_lost(message):
            messages[index] = message | {"content": None}
    if messages[0]["role"] in _INSTRUCTING:
        instructions, messages = _joined(messages[0].get("content")), messages[1:]
    calls = [call for message in messages for call in message.get("tool_calls") or ()]
    names = {str(call.get("id")): _function_of(call).get("name") for call in calls}
    turns = [turn for message in messages for turn in _turns_of_message(message, names)]
    functions = [tool["function"] for tool in chat.tools or ()]
    return Dialogue(instructions, functions, bool(functions), chat.reasoning_effort, turns)


def of_input(given: ResponseInput) -> Dialogue:
    items, instructions = given.items, given.instructions
    if instructions is None and items and items[0].role in _INSTRUCTING:
        instructions, items = _joined(items[0].content), items[1:]
    has_tools = any(tool.type not in (*_SERVER_TOOLS, "mcp") for tool in given.tools)
    for tool in given.tools if has_tools else ():
        if tool.type not in (*_SERVER_TOOLS, "function"):
            raise FieldNeedsEngine(
                "tools", f"has the type {tool.type[:40]!r}, which Harmony lacks; send functions"
            )
    names: dict[str | None, str | None] = {}
    turns = [turn for item in items for turn in _turns_of_item(item, names)]
    functions = [tool["function"] for tool in as_functions(given.tools)]
    return Dialogue(instructions, functions, has_tools, given.reasoning_effort, turns)


def _turns_of_message(message: Json, names: dict[str, Any]) -> Iterator[HarmonyTurn]:
    role, content = message["role"], message.get("content")
    if role == "assistant":
        calls = message.get("tool_calls") or ()
        if calls and (preamble := _joined(content)):
            yield HarmonyTurn(role, [preamble], "commentary")
        if message.get("reasoning"):
            yield HarmonyTurn(role, [_string(message.get("reasoning"))], "analysis")
        for function in map(_function_of, calls):
            yield _call(function.get("name", ""), function.get("arguments"))
        if not calls and (texts := _texts(content or ""))[0]:
            yield HarmonyTurn(role, texts, "final")
    elif role == "tool":
        yield _result(names.get(str(message.get("tool_call_id")), ""), content)
    elif role not in _INSTRUCTING:
        yield HarmonyTurn(_known(role), _texts(content))
    elif (text := _joined(content)) is not None:
        yield instructions_turn(text)


def _turns_of_item(item: Item, names: dict[str | None, str | None]) -> Iterator[HarmonyTurn]:
    match item.type:
        case "message" if item.role in _INSTRUCTING:
            if text := _joined(item.content):
                yield instructions_turn(text)
        case "message":
            yield HarmonyTurn(
                _known(item.role), _texts(item.content), "final" if item.role == "assistant" else None
            )
        case "reasoning" if item.content:
            yield HarmonyTurn("assistant", ["\n".join(_texts(item.content))], "analysis")
        case "reasoning":
            yield HarmonyTurn("assistant", [])
        case "function_call":
            names[item.call_id] = item.name
            yield _call(item.name, item.arguments)
        case "function_call_output" if item.call_id in names:
            yield _result(names[item.call_id], item.output)
        case "function_call_output":
            raise BadField(
                "input", "has a function_call_output before any call with its call_id; add the call"
            )
        case _:
            raise FieldNeedsEngine(
                "input", f"has an item of the type {item.type}, which Harmony lacks; remove it"
            )


def _is_lost(message: Json) -> bool:
    """vLLM overlooks a list with no part of the chat API's types, unless it found a further key to check."""
    further = [message.get(key) for key in ("task", "tools", "reasoning", "tool_calls")]
    if message["role"] == "tool":
        further.append(message.get("name") if message.get("tool_call_id") is not None else True)
    if not isinstance(parts := message.get("content"), list) or any(value is not None for value in further):
        return False
    return not any(isinstance(part, dict) and part.get("type") in _CHAT_PARTS for part in parts)


def _call(name: Any, arguments: Any) -> HarmonyTurn:
    text = dumps(arguments) if isinstance(arguments, dict) else _string(arguments or "")
    return HarmonyTurn("assistant", [text], "commentary", _recipient(name))


def _result(name: Any, content: Content) -> HarmonyTurn:
    return HarmonyTurn(_recipient(name), [_joined(content) or ""], "commentary", "assistant")


def _recipient(name: Any) -> str:
    if not isinstance(name, str) or len(name) > LONGEST_NAME:
        raise InvalidInput(f"a tool call's name must be a string of at most {LONGEST_NAME} characters")
    return f"functions.{name}"


def _function_of(call: Json) -> Json:
    function = call.get("function")
    if not isinstance(function, dict):
        raise InvalidInput('a tool call must look like {"id": "...", "function": {"name": "...", ...}}')
    return function


def _known(role: str | None) -> str:
    if role not in ("user", "assistant"):
        raise InvalidInput(
            f"Harmony has no role {str(role)[:40]!r}; use system, developer, user, assistant or tool"
        )
    return role


def _texts(content: Content) -> list[str]:
    """A part with no `text`, such as an image, counts as empty."""
    parts = content if isinstance(content, list) else [content or ""]
    return [part if isinstance(part, str) else _string(part.get("text") or "") for part in parts]


def _joined(content: Content) -> str | None:
    if not isinstance(content, list):
        return content
    with_text = [part for part in content if isinstance(part, str) or part.get("text") is not None]
    return "".join(_texts(with_text)) if with_text else None


def _string(value: Any) -> str:
    if not isinstance(value, str):
        raise InvalidInput(
            f"a text, a reasoning or a call's arguments is of the type {type(value).__name__}; send a string"
        )
    return value
