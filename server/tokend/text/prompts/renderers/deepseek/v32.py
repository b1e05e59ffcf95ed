"""The format of DeepSeek V3.2."""

from tokend.errors import InvalidInput
from tokend.text.prompts.renderers.deepseek.markup import (
    ASSISTANT,
    BOS,
    END_THINK,
    EOS,
    THINK,
    USER,
    Dsml,
    Turn,
    Written,
    developer_text,
    unknown_role,
)

_DSML = Dsml("v32", "function_calls", "invoke", "parameter")


def write_v32(turns: list[Turn], thinks: bool, prompts: bool, continues: bool) -> Written:
    """With `prompts` it opens the model's turn, and with `continues` it leaves the last one open."""
    last = len(turns) - 1
    question = next((at for at in range(last, -1, -1) if turns[at].role in ("user", "developer")), -1)
    if thinks and any(turn.role == "developer" for turn in turns) and turns[last].role == "user":
        raise InvalidInput(
            "vLLM fails on DeepSeek V3.2 when it thinks and a developer message comes before the last "
            "user message; make that a system message"
        )
    yield BOS, ""
    answered, call_count = 0, 0
    for index, turn in enumerate(turns):
        # Only the model's turns since the last question have their reasoning.
        opening = THINK if thinks and index >= question else END_THINK
        is_open = continues and index == last
        match turn.role:
            case "system":
                yield "", turn.text
                yield from _DSML.tools(turn.tools)
                continue
            case "tool":
                yield from _result(turn, index - answered, call_count, opening)
                continue
            case "user":
                yield USER, turn.text
            case "developer":
                yield USER, ""
                yield from _DSML.tools(turn.tools)
                yield "\n\n# The user's message is: ", developer_text(turn)
            case "assistant":
                answered, call_count = index, len(turn.calls)
                yield from _reply(turn, opening == THINK, is_open)
            case _:
                raise unknown_role(turn)
        if prompts if index == last else turn.role != "assistant":
            yield ASSISTANT + opening, ""


def _reply(turn: Turn, has_reasoning: bool, is_open: bool) -> Written:
    if has_reasoning:
        if not (turn.reasoning or turn.calls):
            raise InvalidInput(
                "when DeepSeek V3.2 thinks, each assistant message after the last user message needs "
                "reasoning or tool calls; add them, or turn thinking off"
            )
        yield "", turn.reasoning
        if turn.text or turn.calls or not is_open:
            yield END_THINK, ""
    yield "", turn.text
    if turn.calls:
        yield from _DSML.calls(turn.calls)
    if not is_open:
        yield EOS, ""


def _result(turn: Turn, number: int, call_count: int, opening: str) -> Written:
    """Results are counted, and their ids are not read."""
    if number > call_count or not call_count:
        raise InvalidInput(
            "a tool message answers no tool call; put each right after the calls that it answers"
        )
    yield "\n\n<function_results>\n<result>" if number == 1 else "\n<result>", turn.text
    yield f"</result>\n</function_results>\n\n{opening}" if number == call_count else "</result>", ""
