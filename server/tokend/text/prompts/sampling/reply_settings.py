"""The engine's settings that shape a render reply. None of them changes an id."""

from typing import Any, Literal

from msgspec import Struct

from tokend.text.spec import Json

# What a request does with tools. "unset" is Anthropic's request without any, which vLLM still shows to the
# tool parser. "constrained" forces a call, allows only one, or has a strict tool.
ToolUse = Literal["none", "unset", "declined", "auto", "constrained"]

# vLLM's own defaults for what generation_config.json may set.
NEUTRAL: Json = {
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
    "repetition_penalty": 1.0,
    "temperature": 1.0,
    "top_p": 1.0,
    "top_k": 0,
    "min_p": 0.0,
    "skip_special_tokens": True,
}


class ParserEffects(Struct, frozen=True):
    """What the tool parser and the reasoning parser, together, do to the sampling parameters."""

    # The parameters that they set. A use that is absent is not reproduced.
    overrides: dict[ToolUse, Json] = {}
    # What becomes of a request's own output format. None if that is not reproduced.
    formats: Literal["kept", "harmony"] | None = "kept"
    # Which of GRAMMARS they hold a constrained request to, if any.
    grammar: str | None = None


class ReplySettings(Struct, frozen=True):
    # Values in place of NEUTRAL's, and `max_tokens`. None if they are not known.
    defaults: Json | None
    effects: ParserEffects
    reasoning_parser: str | None = None
    # No request gets more, whatever it asks for.
    most_tokens: int | None = None


def generation_defaults(config: Json) -> Json:
    """`config` is generation_config.json. vLLM takes none of these from config.json."""
    named: dict[str, Any] = {name: config.get(name) for name in NEUTRAL}
    named["max_tokens"] = config.get("max_new_tokens")
    return {name: value for name, value in named.items() if isinstance(value, int | float)}
