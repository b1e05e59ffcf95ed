"""The structural tags, in xgrammar's format, with which vLLM holds a model's output to calls of its tools."""

import json
from collections.abc import Callable
from functools import partial
from typing import Literal

from tokend.text.spec import Json

# Whether the model may answer in text, must call some tool, or must call the one that is named.
_Mode = Literal["auto", "required", "named"]

_THINKING = ["<think>", "</think>"]
_DSML = "\uff5cDSML\uff5c"
_ANY_TEXT: Json = {"type": "any_text", "excludes": [], "max_tokens": None, "max_chars": None}
# Harmony's stop tokens cannot be part of a grammar, so an empty ending stands for them.
_HARMONY_ENDS = ["<|end|>", ""]
_HARMONY_JSON = (" json", " <|constrain|>json")
_HARMONY_CHANNELS = [f"<|channel|>{name}" for name in ("commentary", "analysis", "final")]


def tool_grammar(name: str, tools: list[Json], choice: str | Json, is_single: bool) -> str | None:
    """`name` is one of GRAMMARS. None if the choice names several tools, which vLLM refuses."""
    functions = [tool["function"] for tool in tools]
    mode: _Mode = "auto" if choice == "auto" else "required"
    if isinstance(choice, dict):
        mode, functions = "named", [each for each in functions if each["name"] == choice["function"]["name"]]
        if len(functions) != 1:
            return None
    return _written(GRAMMARS[name](functions, mode, is_single))


def harmony_format(outputs: Json) -> str | None:
    """A request's own output format, moved into the final channel. None for the kinds that vLLM parses."""
    schema = {"type": "object"} if outputs["json_object"] else outputs["json"]
    if isinstance(schema, dict):
        answer = _any_of([_harmony_final(mark, _schema(schema)) for mark in _HARMONY_JSON])
    elif outputs["regex"] is not None:
        answer = _harmony_final("", {"type": "regex", "pattern": outputs["regex"]})
    elif outputs["choice"] is not None:
        answer = _harmony_final("", _any_of([_text(each) for each in outputs["choice"]]))
    else:
        return None
    return _written(_sequence(_harmony_preamble("analysis"), answer))


def _hermes(functions: list[Json], mode: _Mode, is_single: bool) -> Json:
    calls = [
        _tag(
            f'<tool_call>{gap}{{"name": "{function["name"]}", "arguments": ',
            _arguments(function),
            f"}}{gap}</tool_call>",
        )
        for function in functions
        for gap in ("\n", "")
    ]
    if mode == "auto":
        return _among_text("<tool_call>", calls, False, is_single, [])
    return _run_of(calls, is_single or mode == "named")


def _qwen_xml(functions: list[Json], mode: _Mode, is_single: bool) -> Json:
    opening, closing = "<tool_call>\n<function=", "\n</function>\n</tool_call>"
    calls = [_tag(f"{opening}{each['name']}>\n", _arguments(each, "qwen_xml"), closing) for each in functions]
    if mode == "named":
        return calls[0]
    return _among_text(opening, calls, mode == "required", is_single, _THINKING)


def _deepseek(
    block: str,
    call: str,
    style: str,
    has_one_block: bool,
    functions: list[Json],
    mode: _Mode,
    is_single: bool,
) -> Json:
    calls = [
        _tag(f'<{_DSML}{call} name="{each["name"]}">\n', _arguments(each, style), f"</{_DSML}{call}>\n")
        for each in functions
    ]
    opening, closing = f"<{_DSML}{block}>", f"</{_DSML}{block}>"
    content = calls[0] if mode == "named" else _run_of(calls, is_single)
    if mode == "auto":
        blocks = [_tag(f"{opening}\n", content, closing)]
        return _among_text(opening, blocks, False, is_single or has_one_block, _THINKING)
    return _sequence(_text(f"\n\n{opening}\n"), content, _text(closing))


def _harmony(functions: list[Json], mode: _Mode, _: bool) -> Json:
    """A turn ends with its first call."""
    messages = [
        _tag(f"{header.format(to=to, channel=channel)}{mark}<|message|>", arguments, _HARMONY_ENDS)
        for to, arguments in [(f" to=functions.{each['name']}", _arguments(each)) for each in functions]
        for header in ("{to}{channel}", "{channel}{to}")
        for mark in _HARMONY_JSON
        for channel in _HARMONY_CHANNELS
    ]
    if mode == "auto":
        messages += [_harmony_final(mark, _ANY_TEXT) for mark in (*_HARMONY_JSON, "")]
    return _sequence(_harmony_preamble("analysis"), _harmony_preamble("commentary"), _any_of(messages))


GRAMMARS: dict[str, Callable[[list[Json], _Mode, bool], Json]] = {
    "hermes": _hermes,
    "qwen_xml": _qwen_xml,
    "deepseek_v32": partial(_deepseek, "function_calls", "invoke", "deepseek_xml", False),
    "deepseek_v4": partial(_deepseek, "tool_calls", "invoke", "deepseek_xml", True),
    "deepseek_v41": partial(_deepseek, " calls", " invoke", "deepseek_v4_1_xml", True),
    "harmony": _harmony,
}


def _harmony_preamble(channel: str) -> Json:
    message = _tag(f"<|channel|>{channel}<|message|>", _ANY_TEXT, "<|end|>")
    return {"type": "optional", "content": _sequence(message, _text("<|start|>assistant"))}


def _harmony_final(mark: str, content: Json) -> Json:
    return _tag(f"<|channel|>final{mark}<|message|>", content, _HARMONY_ENDS)


def _arguments(function: Json, style: str = "json") -> Json:
    is_strict = function.get("strict") and function.get("parameters") is not None
    return _schema(function["parameters"] if is_strict else True, style)


# xgrammar's formats. The reply holds them as text, so even the order of their keys is fixed.


def _written(form: Json) -> str:
    return json.dumps({"type": "structural_tag", "format": form})


def _schema(schema: Json | bool, style: str = "json") -> Json:
    rest: Json = {"any_order": False, "max_whitespace_cnt": None, "excludes": []}
    return {"type": "json_schema", "json_schema": schema, "style": style, **rest}


def _text(value: str) -> Json:
    return {"type": "const_string", "value": value}


def _tag(begin: str, content: Json, end: str | list[str]) -> Json:
    return {"type": "tag", "begin": begin, "content": content, "end": end}


def _sequence(*elements: Json) -> Json:
    return {"type": "sequence", "elements": elements}


def _any_of(elements: list[Json]) -> Json:
    return {"type": "or", "elements": elements}


def _run_of(tags: list[Json], is_single: bool) -> Json:
    counts = {"at_least_one": True, "stop_after_first": is_single}
    return {"type": "tags_with_separator", "tags": tags, "separator": "", **counts}


def _among_text(
    trigger: str, tags: list[Json], is_required: bool, is_single: bool, excludes: list[str]
) -> Json:
    counts = {"at_least_one": is_required, "stop_after_first": is_single}
    return {"type": "triggered_tags", "triggers": [trigger], "tags": tags, **counts, "excludes": excludes}
