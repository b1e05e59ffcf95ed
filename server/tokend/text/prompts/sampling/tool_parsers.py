"""What vLLM's tool parsers do to a render reply. Nothing here parses any output."""

import json

from tokend.text.prompts.sampling.reasoning_parsers import REASONING_PARSERS
from tokend.text.prompts.sampling.reply_settings import ParserEffects, ToolUse
from tokend.text.spec import Json

_SHOWS_SPECIAL_TOKENS: Json = {"skip_special_tokens": False}
# By when they need special tokens in the output. Any other parser is not reproduced.
_ALWAYS = (
    "deepseek_v32", "deepseek_v4", "deepseek_v41", "gemma4", "granite", "llama3_json", "llama4_json",
    "minimax_m2", "qwen3_coder", "qwen3_xml", "seed_oss",
)  # fmt: skip
_WHEN_TOOLS_ARE_USED = ("hermes", "kimi_k2")
_NEVER = ("llama4_pythonic", "openai", "phi4_mini_json", "pythonic", "xlam")
TOOL_PARSERS = (*_ALWAYS, *_WHEN_TOOLS_ARE_USED, *_NEVER)
# These constrain a request in no way, or in Hermes's. The others' grammars are not reproduced.
_WITHOUT_GRAMMAR, _WITH_HERMES_GRAMMAR = ("gemma4",), ("hermes",)


def effects_of(tool_parser: str | None, reasoning_parser: str | None, is_harmony: bool) -> ParserEffects:
    """For a server that is told the parsers' names, and has no engine to ask."""
    is_known = tool_parser in TOOL_PARSERS
    if reasoning_parser and (reasoning_parser not in REASONING_PARSERS or (tool_parser and not is_known)):
        return ParserEffects()
    shows = reasoning_parser and REASONING_PARSERS[reasoning_parser].shows_special_tokens
    base = _SHOWS_SPECIAL_TOKENS if shows else {}
    idle = _SHOWS_SPECIAL_TOKENS if tool_parser in _ALWAYS else base
    # Without a reasoning parser, vLLM asks the tool parser only where tools may be called.
    overrides: dict[ToolUse, Json] = dict.fromkeys(("none", "declined"), idle if reasoning_parser else {})
    if is_known or not tool_parser:
        overrides["unset"] = idle
    if is_known:
        overrides["auto"] = base if tool_parser in _NEVER else _SHOWS_SPECIAL_TOKENS
    if tool_parser in (*_WITHOUT_GRAMMAR, *_WITH_HERMES_GRAMMAR):
        overrides["constrained"] = overrides["auto"]
    return ParserEffects(overrides, not is_harmony, tool_parser in _WITH_HERMES_GRAMMAR)


def hermes_grammar(tools: list[Json], choice: str | Json, is_single: bool) -> str:
    """The structural tag, in xgrammar's format, that holds the output to calls of these tools."""
    functions = [tool["function"] for tool in tools]
    if isinstance(choice, dict):
        functions = [each for each in functions if each["name"] == choice["function"]["name"]]
    tags = [
        {
            "type": "tag",
            "begin": f'<tool_call>{gap}{{"name": "{function["name"]}", "arguments": ',
            "content": _arguments(function),
            "end": f"}}{gap}</tool_call>",
        }
        for function in functions
        for gap in ("\n", "")
    ]
    ending = {"at_least_one": choice != "auto", "stop_after_first": is_single or isinstance(choice, dict)}
    if choice == "auto":
        form = {"type": "triggered_tags", "triggers": ["<tool_call>"], "tags": tags, **ending, "excludes": []}
    else:
        form = {"type": "tags_with_separator", "tags": tags, "separator": "", **ending}
    return json.dumps({"type": "structural_tag", "format": form})


def _arguments(function: Json) -> Json:
    is_strict = function.get("strict") and function.get("parameters") is not None
    return {
        "type": "json_schema",
        "json_schema": function["parameters"] if is_strict else True,
        "style": "json",
        "any_order": False,
        "max_whitespace_cnt": None,
        "excludes": [],
    }
