"""Reads a chat's messages and tools as DeepSeek's turns, the way that vLLM does for each version."""

from collections.abc import Sequence
from typing import Any

from tokend.errors import BadField, InvalidInput, Unimplemented
from tokend.text.prompts.images.parts import is_image
from tokend.text.prompts.json_input import ArgumentsParser
from tokend.text.prompts.renderers.deepseek.markup import Turn, to_json, unknown_role
from tokend.text.prompts.renderers.vllm_messages import with_parsed_arguments
from tokend.text.spec import Json

_V41_ROLES = ("system", "developer", "user", "assistant", "tool")


def schemas_of(tools: Any) -> list[str]:
    return [to_json(function) for function in _functions(tools)]


def turn_of(message: Json) -> Turn:
    """For V3.2 and V4, from one of `vllm_messages`."""
    role, content = message["role"], message["content"]
    if not isinstance(content, str):
        content = "\n\n".join([_v4_text(part, role) for part in content])
    return _turn(message, content, message.get("reasoning"), message.get("tool_calls"))


def v41_turns(messages: list[Json], tools: list[Json] | None, parser: ArgumentsParser) -> list[Turn]:
    """V4.1 reads the messages as they were sent, and lists a deferred tool once a result names it."""
    functions = _functions(tools)
    schemas = [
        to_json({key: value for key, value in each.items() if key != "defer_loading" and value is not None})
        for each in functions
    ]
    by_name = {_string(each.get("name"), "a tool's name"): at for at, each in enumerate(functions)}
    turns: list[Turn] = []
    found: list[str] = []
    for index, message in enumerate(messages):
        names: list[str] = []
        turns.append(_v41_turn(message, names, parser))
        for name in names if tools else ():
            if name not in by_name:
                raise BadField("tools", f"lack {name[:100]!r}, which a tool_reference names; declare it")
            found.append(schemas[by_name[name]])
        if found and (index + 1 == len(messages) or messages[index + 1]["role"] not in ("user", "tool")):
            turns.append(Turn("system", found_tools=found))
            found = []
    listed = [
        schema
        for tool, schema in zip(tools or (), schemas, strict=True)
        if not (tool.get("defer_loading") or tool["function"].get("defer_loading"))
    ]
    if tools and not listed:
        raise BadField("tools", "are all deferred; turn defer_loading off for at least one")
    return with_tools(turns, listed)


def with_tools(turns: list[Turn], schemas: list[str]) -> list[Turn]:
    """From V4 on, they follow the first system message, wherever that is."""
    if schemas:
        system = next((turn for turn in turns if turn.role == "system" and not turn.found_tools), None)
        if system is None:
            turns.insert(0, system := Turn("system"))
        system.tools = schemas
    return turns


def _v41_turn(message: Json, references: list[str], parser: ArgumentsParser) -> Turn:
    role, content = message["role"], message.get("content", "")
    if role not in _V41_ROLES:
        raise unknown_role(Turn(role))
    if isinstance(content, list):
        # vLLM can read the parts of a custom tool's output only once, and has done so by now.
        content = [] if message.get("is_custom") else content
        content = "\n\n".join([_v41_text(part, references) for part in content])
    elif content is None:
        if role == "user":
            raise InvalidInput("DeepSeek V4.1 takes no user message whose content is null; send a string")
        content = "None" if role == "tool" else ""
    calls = message.get("tool_calls")
    reasoning = message["reasoning"] if "reasoning" in message else message.get("reasoning_content")
    turn = _turn(message, content, reasoning, calls and with_parsed_arguments(calls, parser))
    turn.response_format = message.get("response_format")
    return turn


def _turn(message: Json, text: str, reasoning: Any, calls: Sequence[Json] | None) -> Turn:
    turn = Turn(message["role"], text)
    if reasoning is not None:
        turn.reasoning = _string(reasoning, "a message's reasoning")
    if calls and turn.role == "assistant":
        turn.calls = [_checked_call(call) for call in calls]
    if (call_id := message.get("tool_call_id")) is not None:
        turn.call_id = _string(call_id, "a tool_call_id")
    if (task := message.get("task")) is not None:
        turn.task = _string(task, "a message's task")
    if tools := message.get("tools"):
        turn.tools = schemas_of(tools)
    return turn


def _v4_text(part: Json, role: str) -> str:
    if part["type"] == "text":
        return str(part["text"])
    if role != "tool":
        raise InvalidInput(f"DeepSeek V4 takes a {part['type']} part only in a tool message; send text")
    return f"[Unsupported {part['type']}]"


def _v41_text(part: str | Json, references: list[str]) -> str:
    match part:
        case {"type": "text" | "input_text" | "output_text", "text": str(text)}:
            return text
        case {"type": "tool_reference", "name": str(name)}:
            references.append(name)
            return name
        case dict() if is_image(part):
            raise Unimplemented("tokend cannot encode DeepSeek's images; send this chat to the engine")
    raise InvalidInput('DeepSeek V4.1 takes parts such as {"type": "text", "text": "..."}, and no other kind')


def _functions(tools: Any) -> list[Json]:
    if not isinstance(tools, list | None) or not all(
        isinstance(tool, dict) and isinstance(tool.get("function"), dict) for tool in tools or ()
    ):
        raise BadField("tools", 'must each look like {"type": "function", "function": {"name": "..."}}')
    return [tool["function"] for tool in tools or ()]


def _checked_call(call: Json) -> Json:
    function = call.get("function")
    if call.get("type", "function") != "function" or not isinstance(function, dict):
        raise InvalidInput('a tool call must look like {"type": "function", "function": {"name": "..."}}')
    _string(function.get("name"), "a tool call's name")
    _string(call.get("id") or "", "a tool call's id")
    return call


def _string(value: Any, what: str) -> str:
    if not isinstance(value, str):
        raise InvalidInput(f"{what} must be a string")
    return value
