"""Flag values that click does not know, and flags made from a dataclass's fields."""

import contextlib
import dataclasses
import json
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import click

from tokend.errors import StartupError
from tokend.text.loading.sources import read_text_file

Command = TypeVar("Command", bound=Callable[..., Any])
Group = TypeVar("Group")

FILE = click.Path(exists=True, dir_okay=False, path_type=Path)

_UNITS = {"": 1, "k": 1 << 10, "m": 1 << 20, "g": 1 << 30}


class Size(click.IntRange):
    name = "size"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        match = re.fullmatch(r"(\d+) ?(?:([kmg])i?)?b?", str(value).strip().lower())
        if match is None:
            self.fail(f"{value!r} is not a size; write bytes, or a number with KiB, MiB or GiB", param, ctx)
        return super().convert(int(match[1]) * _UNITS[match[2] or ""], param, ctx)


class Listed(click.types.StringParamType):
    """Several values in one variable are separated by commas or white space."""

    def split_envvar_value(self, rv: str) -> Sequence[str]:
        return rv.replace(",", " ").split()


def file_mode(text: str) -> int:
    if not re.fullmatch(r"0?[0-7]{3}", text):
        raise ValueError(f"{text!r} is not a file mode; write three octal digits, such as 660")
    return int(text, 8)


def json_object(example: str) -> Callable[[str], dict[str, Any]]:
    def parse(text: str) -> dict[str, Any]:
        with contextlib.suppress(ValueError):
            if isinstance(arguments := json.loads(text), dict):
                return arguments
        raise ValueError(f"{text!r} is not a JSON object; write one such as {example}")

    return parse


def read_tokens(path: Path | None, variable: str = "TOKEND_TOKEN") -> list[str]:
    """One a line. A token has no flag of its own, since every user of a host can see a command line."""
    text = read_text_file(path) if path else os.environ.get(variable)
    if text is None:
        return []
    tokens = [line.strip() for line in text.splitlines() if line.strip()]
    if not tokens or not all(re.fullmatch(r"[!-~]+", token) for token in tokens):
        raise StartupError(
            f"{path or variable} must hold one token of printable ASCII a line, without spaces"
        )
    return tokens


def read_token(path: Path | None) -> str | None:
    """The one that a caller sends."""
    return next(iter(read_tokens(path)), None)


def flags_of(group: Any) -> list[click.Option]:
    return [_flag_of(field) for field in dataclasses.fields(group)]


def _flag_of(field: dataclasses.Field[Any]) -> click.Option:
    is_size = field.name.endswith("_bytes")
    kind = Size if is_size else click.IntRange if field.type is int else click.FloatRange
    return click.Option(
        [f"--{field.name.replace('_', '-')}"],
        type=kind(min=field.metadata["minimum"]),
        metavar="SIZE" if is_size else "N",
        default=field.default,
        help=field.metadata["help"],
    )


def take(group: type[Group], values: dict[str, Any]) -> Group:
    return group(**{field.name: values[field.name] for field in dataclasses.fields(group)})  # type: ignore[arg-type]
