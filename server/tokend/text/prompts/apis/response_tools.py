"""The tools of a Responses request, and the functions that vLLM shows a template in their place."""

import json
from collections import defaultdict
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, structs

from tokend.text.prompts.chat import LONGEST_NAME, function_tool
from tokend.text.prompts.json_output import dumps
from tokend.text.spec import Json

SEARCH_NAME = "tool_search"
_AS_WRITTEN = json.JSONEncoder(ensure_ascii=False)


class _Format(Struct):
    type: Literal["text", "grammar"]
    syntax: str = ""
    definition: str = ""


class ResponseTool(Struct):
    type: str
    name: Annotated[str, Meta(max_length=LONGEST_NAME)] = ""
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None
    defer_loading: bool | None = None
    allowed_callers: Any = None
    output_schema: Any = None
    # Of a custom tool's input.
    format: _Format | None = None
    # Of a tool search: "client" or "server".
    execution: str | None = None
    # The members of a namespace.
    tools: "list[ResponseTool]" = []


def _one_string(name: str, description: str) -> Json:
    properties = {name: {"type": "string", "description": description}}
    return {"type": "object", "properties": properties, "required": [name]}


# These reach the prompt, so they are vLLM's to the letter.
_CUSTOM_PARAMETERS = _one_string("input", "The text payload for this tool.") | {"additionalProperties": False}
_SEARCH_PARAMETERS = _one_string("query", "What to search the available tools for.")
_SEARCH_DESCRIPTION = "Search for tools that are not loaded yet and load the matching ones."


def qualified_name(namespace: str | None, name: str) -> str:
    return f"{namespace}__{name}" if namespace else name


def with_additions(tools: list[ResponseTool], additions: list[ResponseTool]) -> list[ResponseTool]:
    """An addition replaces the first tool of its type and name. A namespace keeps its old members too."""
    merged = list(tools)
    places = {(tool.type, tool.name): place for place, tool in reversed(list(enumerate(tools))) if tool.name}
    new_members: defaultdict[int, list[ResponseTool]] = defaultdict(list)
    for tool in additions:
        place = places.setdefault((tool.type, tool.name), len(merged)) if tool.name else len(merged)
        merged[place : place + 1] = [tool]
        if tool.type == "namespace":
            new_members[place] += tool.tools
    for place, members in new_members.items():
        old_members = tools[place].tools if place < len(tools) else []
        merged[place] = structs.replace(merged[place], tools=with_additions(old_members, members))
    return merged


def as_functions(tools: list[ResponseTool]) -> list[Json]:
    return [
        function_tool(tool.name, tool.description, tool.parameters, tool.strict, tool.defer_loading)
        for tool in _functions(tools)
    ]


def search_result(found: list[ResponseTool], referable: frozenset[str]) -> str | list[str | Json]:
    """References, if the template can look all of them up. Otherwise a line of JSON for each."""
    functions = list(_functions([tool for tool in found if tool.type != SEARCH_NAME]))
    if functions and all(tool.name in referable for tool in functions):
        return [{"type": "tool_reference", "name": tool.name} for tool in functions]
    keys = ("name", "parameters", "type", "allowed_callers", "description", "output_schema")
    schemas = [{key: value for key in keys if (value := getattr(t, key)) is not None} for t in functions]
    return "\n".join(dumps(schema, _AS_WRITTEN) for schema in schemas)


def _functions(tools: list[ResponseTool]) -> Iterator[ResponseTool]:
    """Tools that a server would run, such as web search, are left out."""
    for tool in tools:
        if tool.type == "function":
            yield tool
        elif tool.type == "namespace":
            for member in _functions([each for each in tool.tools if each.type in ("function", "custom")]):
                yield structs.replace(member, name=qualified_name(tool.name, member.name))
        elif tool.type == "custom":
            yield _custom_as_function(tool)
        elif tool.type == SEARCH_NAME and tool.execution == "client":
            description = tool.description or _SEARCH_DESCRIPTION
            yield ResponseTool("function", SEARCH_NAME, description, tool.parameters or _SEARCH_PARAMETERS)


def _custom_as_function(tool: ResponseTool) -> ResponseTool:
    description = tool.description
    if tool.format and tool.format.type == "grammar":
        rule = f"The `input` argument must match this {tool.format.syntax} grammar:\n{tool.format.definition}"
        description = f"{description}\n\n{rule}" if description else rule
    return ResponseTool(
        "function", tool.name, description, _CUSTOM_PARAMETERS, defer_loading=tool.defer_loading
    )
