"""What the commands need to know of a request body. The server reads it."""

import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from tokend_client import Client, InvalidArgument
from tokend_client.requests import Api

if TYPE_CHECKING:
    from tokend.cli.local import LocalTokenizer

Json = dict[str, Any]

_ANTHROPIC_BLOCKS = ("tool_use", "tool_result", "redacted_thinking", "image", "tool_addition", "tool_removal")
_TEXT_FIELDS = ("system", "instructions", "messages", "input")
# Keys that hold no text for the model, or reasoning, which templates drop on purpose.
_UNMARKED = frozenset(
    {"role", "type", "id", "name", "status", "phase", "task", "cache_control", "annotations", "citations"}
    | {"tool_calls", "tool_call_id", "tool_use_id", "call_id", "arguments", "input", "namespace", "execution"}
    | {"tool", "tools", "tool_name", "image_url", "source", "detail", "uuid", "data"}
    | {"reasoning", "reasoning_content", "thinking", "signature"}
)
_MARK = re.compile(r"TOKEND(\d+)MARK")


def api_of(body: Json) -> Api:
    """A guess from the fields that only one API has."""
    if body.get("messages") is None:
        return "completions" if body.get("input") is None else "responses"
    blocks = [block for message in _objects(body["messages"]) for block in _objects(message.get("content"))]
    is_anthropic = (
        body.get("system") is not None
        or "output_config" in body
        or ("thinking" in body and "reasoning_effort" not in body)
        or any("input_schema" in tool for tool in _objects(body.get("tools")))
        or any(block.get("type") in _ANTHROPIC_BLOCKS or "signature" in block for block in blocks)
    )
    return "messages" if is_anthropic else "chat"


def dropped_text(client: "Client | LocalTokenizer", body: Json, api: Api, model: str | None) -> list[str]:
    """The paths of the texts and tools that do not reach the prompt.

    A template may trim or escape a text, so a copy of the body is rendered with a mark after each.
    """
    paths: list[str] = []

    def mark(text: str, path: str) -> str:
        paths.append(path)
        return f"{text}TOKEND{len(paths) - 1}MARK"

    def marked(value: Any, path: str) -> Any:
        if isinstance(value, list):
            return [marked(item, f"{path}[{index}]") for index, item in enumerate(value)]
        if isinstance(value, dict) and value.get("type") != "reasoning":
            return {k: v if k in _UNMARKED else marked(v, f"{path}.{k}") for k, v in value.items()}
        is_text = isinstance(value, str) and value.strip() and not value.startswith("x-anthropic-billing")
        return mark(value, path) if is_text else value

    copy = body | {field: marked(body[field], field) for field in _TEXT_FIELDS if field in body}
    for tool in list(_objects(body.get("tools")))[:1]:
        function = tool.get("function", tool)
        if isinstance(function, dict) and isinstance(function.get("name"), str):
            renamed = function | {"name": mark(function["name"], "tools")}
            copy["tools"] = [tool | {"function": renamed} if "function" in tool else renamed]
    try:
        prompt = client.render(copy, api, model, count_only=True, return_text=True, escape_content=False).text
    except InvalidArgument:  # The template tests a value that now has a mark.
        return []
    found = set(map(int, _MARK.findall(prompt or "")))
    return [path for number, path in enumerate(paths) if number not in found]


def _objects(value: Any) -> Iterator[Json]:
    return (item for item in (value if isinstance(value, list) else ()) if isinstance(item, dict))
