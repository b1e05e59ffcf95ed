"""Whether each of vLLM's reasoning parsers takes a prompt to be past its reasoning."""

from collections.abc import Callable
from dataclasses import dataclass

from tokend.text.backends.interface import ID_BYTES, pack_ids
from tokend.text.model import Model
from tokend.text.spec import Json


@dataclass(frozen=True)
class ReasoningRule:
    """The prompt's last marker decides. After a boundary, or with none, it is over unless `thinks`."""

    thinks: Callable[[Json], object]
    boundaries: tuple[str, ...] = ()
    starts: tuple[str, ...] = ()
    ends: tuple[str, ...] = ()
    shows_special_tokens: bool = True


def _deepseek_thinks(arguments: Json) -> bool:
    switches = [arguments[name] for name in ("thinking", "enable_thinking") if name in arguments]
    return (any(switches) or not switches) and arguments.get("reasoning_effort") != "none"


REASONING_PARSERS = {
    "qwen3": ReasoningRule(
        lambda arguments: arguments.get("enable_thinking", True),
        boundaries=("<|im_start|>", "<|im_end|>", "<think>"),
        ends=("</think>", "<tool_call>"),
    ),
    "gemma4": ReasoningRule(
        lambda arguments: arguments.get("enable_thinking"),
        boundaries=("<|turn>", "<|tool_response>"),
        starts=("<|channel>",),
        ends=("<channel|>", "<|tool_call>"),
    ),
    "deepseek_r1": ReasoningRule(lambda _: True, (), ("<think>",), ("</think>",), shows_special_tokens=False),
    "deepseek_v4": ReasoningRule(_deepseek_thinks, (), ("<think>",), ("</think>",)),
    "deepseek_v41": ReasoningRule(
        _deepseek_thinks, ("<\uff5cAssistant\uff5c>", "<\uff5cUser\uff5c>"), ("<think>",), ("</think>",)
    ),
    "openai_gptoss": ReasoningRule(lambda _: False, shows_special_tokens=False),
}


class ReasoningState:
    def __init__(self, rule: ReasoningRule, model: Model) -> None:
        self._thinks = rule.thinks
        added = {token.content: token.id for token in model.added_tokens}
        self._markers = [
            (pack_ids([token_id]), has_ended)
            for tokens, has_ended in ((rule.boundaries, None), (rule.starts, False), (rule.ends, True))
            for token in tokens
            if (token_id := added.get(token)) is not None
        ]

    def has_ended(self, ids: bytes, template_args: Json) -> bool:
        start, verdict = 0, None
        for marker, has_ended in self._markers:
            found = ids.rfind(marker, start)
            while found > 0 and found % ID_BYTES:  # It lies across two ids.
                found = ids.rfind(marker, start, found + ID_BYTES - 1)
            if found >= 0:
                start, verdict = found, has_ended
        return not self._thinks(template_args) if verdict is None else verdict
