"""What vLLM's tool parsers do to a render reply. Nothing here parses any output."""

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
# The grammar that each gives a constrained request, if any. The others' are not reproduced.
_GRAMMARS = {
    "gemma4": None,
    "openai": "harmony",
    **dict.fromkeys(("qwen3_coder", "qwen3_xml"), "qwen_xml"),
    **{name: name for name in ("hermes", "deepseek_v32", "deepseek_v4", "deepseek_v41")},
}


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
    grammar = _GRAMMARS.get(tool_parser or "")
    if tool_parser in _GRAMMARS and is_harmony == (grammar == "harmony"):
        overrides["constrained"] = overrides["auto"]
    return ParserEffects(overrides, "harmony" if is_harmony else "kept", grammar)
