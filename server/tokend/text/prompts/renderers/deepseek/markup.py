"""What the three formats share: turns, control tokens, and DSML, the markup of tool calls."""

import json
from collections.abc import Iterator, Sequence
from importlib import resources
from typing import Any

from msgspec import Struct

from tokend.errors import InvalidInput
from tokend.text.prompts.json_output import dumps
from tokend.text.spec import Json

# The format's own text, and then the caller's. Escaping has to tell them apart.
Written = Iterator[tuple[str, str]]

BOS, EOS = "<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>"
USER, ASSISTANT = "<｜User｜>", "<｜Assistant｜>"
THINK, END_THINK = "<think>", "</think>"

_ENCODER = json.JSONEncoder(ensure_ascii=False)


class Turn(Struct, gc=False):
    role: str
    text: str = ""
    task: str | None = None
    reasoning: str = ""
    # In OpenAI's shape, with parsed arguments.
    calls: Sequence[Json] = ()
    # Of the call that a tool's turn answers.
    call_id: str = ""
    # Each as JSON.
    tools: Sequence[str] = ()
    found_tools: Sequence[str] = ()
    response_format: Any = None


def fixed_text(name: str) -> str:
    return resources.files(__package__).joinpath("prompts", f"{name}.txt").read_text("utf-8")


def to_json(value: Any) -> str:
    return dumps(value, _ENCODER)


def unknown_role(turn: Turn) -> InvalidInput:
    return InvalidInput(
        f"DeepSeek has no role {turn.role[:40]!r}; use system, developer, user, assistant or tool"
    )


def developer_text(turn: Turn) -> str:
    if not turn.text:
        raise InvalidInput("DeepSeek takes no empty developer message; leave it out")
    return turn.text


class Dsml:
    """Each version has its own names for the tags."""

    def __init__(self, version: str, calls: str, call: str, parameter: str) -> None:
        self._before_tools, self._after_tools = f"\n\n{fixed_text(f'{version}_tools')}".split("{}")
        self._calls, self._end_calls = f"\n\n<｜DSML｜{calls}>", f"\n</｜DSML｜{calls}>"
        self._call, self._end_call = f'\n<｜DSML｜{call} name="', f"\n</｜DSML｜{call}>"
        self._parameter, self._end_parameter = f'\n<｜DSML｜{parameter} name="', f"</｜DSML｜{parameter}>"

    def tools(self, schemas: Sequence[str]) -> Written:
        if schemas:
            yield self._before_tools, "\n".join(schemas)
            yield self._after_tools, ""

    def calls(self, calls: Sequence[Json]) -> Written:
        yield self._calls, ""
        for call in calls:
            arguments = call["function"]["arguments"]
            yield self._call, call["function"]["name"]
            yield '">' if arguments else '">\n', ""
            for name, value in arguments.items():
                yield self._parameter, name
                yield (
                    ('" string="true">', value)
                    if type(value) is str
                    else ('" string="false">', to_json(value))
                )
                yield self._end_parameter, ""
            yield self._end_call, ""
        yield self._end_calls, ""
