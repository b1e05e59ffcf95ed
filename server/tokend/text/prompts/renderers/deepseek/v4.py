"""The formats of DeepSeek V4 and V4.1, in which tool results are part of the user's turn."""

import re
from collections.abc import Sequence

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
    fixed_text,
    to_json,
    unknown_role,
)
from tokend.text.prompts.slices import SLICE_CHARS

# V4.1 points at things with these, so they keep their ids in its own turns.
GROUNDING = frozenset(
    f"<｜{end}{name}｜>" for end in ("", "/") for name in ("ref", "box", "point", "polygon")
)

_GROUNDING = re.compile(f"<｜(?:{'|'.join(sorted(token[2:] for token in GROUNDING))})")
_LONGEST_GROUNDING = max(map(len, GROUNDING))
_SYSTEM, _REMINDER = "<｜System｜>", "<｜latest_reminder｜>"
_TASKS = {name: f"<｜{name}｜>" for name in ("action", "query", "authority", "domain", "title", "read_url")}
_V4_DSML = Dsml("v4", "tool_calls", "invoke", "parameter")
_V41_DSML = Dsml("v41", " calls", " invoke", " parameter")
_V4_EFFORTS = {"low": "", "high": fixed_text("v4_effort_high"), "max": fixed_text("v4_effort_max")}
_V41_EFFORT = fixed_text("v41_effort")
_RESPONSE_FORMAT = f"\n\n{fixed_text('response_format')}"

# One turn, or a run of the user's and the tools'. The first has the task.
_Group = list[Turn]
_ASKING = ("user", "tool")


def write_v4(turns: list[Turn], effort: str | None, drops_reasoning: bool) -> Written:
    """With no `effort`, the model does not think. The model's turn is always opened after anyone else's."""
    groups, first_thought = _arranged(turns, effort is not None, drops_reasoning, is_v41=False)
    yield BOS + (_V4_EFFORTS[effort] if effort and groups else ""), ""
    for index, group in enumerate(groups):
        turn, following = group[0], groups[index + 1][0].role if index + 1 < len(groups) else None
        if turn.role == "assistant":
            if index >= first_thought and not _follows_task(groups, index):
                yield "", turn.reasoning
                yield END_THINK, ""
            yield "", turn.text
            if turn.calls:
                yield from _V4_DSML.calls(turn.calls)
            yield EOS, ""
        else:
            yield from _request(group, _V4_DSML)
        if following not in (None, "assistant", "latest_reminder"):
            continue
        if turn.task is not None:
            yield _task(turn.task, effort is not None), ""
        elif turn.role in (*_ASKING, "developer") or (
            turn.role == "system" and following != "latest_reminder"
        ):
            yield ASSISTANT + (THINK if index >= first_thought else END_THINK), ""


def write_v41(
    turns: list[Turn], effort: int | None, drops_reasoning: bool, prompts: bool, continues: bool
) -> Written:
    """With `prompts` it opens the model's turn, and with `continues` it leaves the last one open."""
    groups, first_thought = _arranged(turns, effort is not None, drops_reasoning, is_v41=True)
    yield BOS, ""
    if groups and (effort or groups[0][0].role == "system"):
        yield _SYSTEM + (_V41_EFFORT.format(effort) if effort else ""), ""
    for index, group in enumerate(groups):
        turn, is_last = group[0], index + 1 == len(groups)
        if turn.role == "assistant":
            has_reasoning = index >= first_thought and not _follows_task(groups, index)
            yield from _v41_reply(turn, has_reasoning, is_open=is_last and continues)
        else:
            if turn.role == "system" and index:
                yield _SYSTEM, ""
            yield from _request(group, _V41_DSML)
        if not (prompts if is_last else groups[index + 1][0].role == "assistant"):
            continue
        if turn.task is not None:
            yield _task(turn.task, effort is not None), ""
        elif is_last if turn.role == "assistant" else index or turn.role != "system":
            yield ASSISTANT + (THINK if index >= first_thought else END_THINK), ""


def _arranged(
    turns: list[Turn], thinks: bool, drops_reasoning: bool, is_v41: bool
) -> tuple[list[_Group], int]:
    """The groups that are written, and the index from which they have reasoning."""
    groups = _grouped(turns)
    if not thinks:
        return groups, len(groups)
    if not drops_reasoning or any(group[0].tools for group in groups):
        return groups, 0
    question = max(_last_question(groups, is_v41), 0)
    kept_roles = (*_ASKING, "system", "assistant", "latest_reminder", "direct_search_results")
    groups[:question] = [group for group in groups[:question] if group[0].role in kept_roles]
    return groups, _last_question(groups, is_v41)


def _grouped(turns: list[Turn]) -> list[_Group]:
    groups: list[_Group] = []
    for turn in turns:
        first = groups[-1][0] if groups else None
        if (
            first
            and first.role in _ASKING
            and (turn.role == "tool" or (turn.role == "user" and first.task is None))
        ):
            groups[-1].append(turn)
        else:
            groups.append([Turn("tool", turn.text, call_id=turn.call_id) if turn.role == "tool" else turn])
    order: dict[str, int] = {}
    for group in groups:
        if calls := group[0].calls:
            order = {call["id"]: place for place, call in enumerate(calls) if call.get("id")}
        elif len(group) > 1:
            # Results take the order of their calls, and the user's texts stay where they are.
            results = iter(
                sorted((t for t in group if t.role == "tool"), key=lambda t: order.get(t.call_id, 0))
            )
            group[:] = [Turn("tool", next(results).text) if turn.role == "tool" else turn for turn in group]
    return groups


def _last_question(groups: list[_Group], is_v41: bool) -> int:
    """To V4.1, a later system message is a question too, and tool results alone are none."""
    for index in range(len(groups) - 1, -1, -1):
        roles = {turn.role for turn in groups[index]}
        if roles & {"user", "developer"} or ("system" in roles and index if is_v41 else "tool" in roles):
            return index
    return -1


def _follows_task(groups: list[_Group], index: int) -> bool:
    return index > 0 and groups[index - 1][0].task is not None


def _task(name: str, thinks: bool) -> str:
    if name not in _TASKS:
        raise InvalidInput(f"DeepSeek has no task {name[:40]!r}; use one of {', '.join(_TASKS)}")
    return (ASSISTANT + (THINK if thinks else END_THINK) if name == "action" else "") + _TASKS[name]


def _request(group: _Group, dsml: Dsml) -> Written:
    """A turn of anyone but the model."""
    turn = group[0]
    match turn.role:
        case "user" | "tool":
            separator = USER
            for each in group:
                if each.role == "tool":
                    yield f"{separator}<tool_result>", each.text
                    yield "</tool_result>", ""
                else:
                    yield separator, each.text
                separator = "\n\n"
        case "system" | "developer":
            yield ("", turn.text) if turn.role == "system" else (USER, developer_text(turn))
            yield from dsml.tools(turn.tools)
            yield from _found_tools(turn.found_tools)
            if turn.response_format:
                yield _RESPONSE_FORMAT, to_json(turn.response_format)
        case "latest_reminder":
            yield _REMINDER, turn.text
        case _:
            raise unknown_role(turn)


def _found_tools(schemas: Sequence[str]) -> Written:
    # Not joined, since a small request can name one large tool many times.
    for index, schema in enumerate(schemas):
        yield "\n" if index else "\n\n### Updated Tool Schemas\n\n", schema


def _v41_reply(turn: Turn, has_reasoning: bool, is_open: bool) -> Written:
    if has_reasoning:
        yield from _grounded(turn.reasoning)
        if turn.text or turn.calls or not (is_open and turn.reasoning):
            yield END_THINK, ""
    yield from _grounded(turn.text)
    if turn.calls:
        yield from _V41_DSML.calls(turn.calls)
    if not is_open:
        yield EOS, ""


def _grounded(text: str) -> Written:
    token, start = "", 0
    # A search holds the GIL, so it covers a slice at a time.
    for window in range(0, len(text), SLICE_CHARS) if "｜" in text else ():
        for found in _GROUNDING.finditer(text, max(window, start), window + SLICE_CHARS + _LONGEST_GROUNDING):
            yield token, text[start : found.start()]
            token, start = found[0], found.end()
    yield token, text[start:]
