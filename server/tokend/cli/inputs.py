"""Reads a command's input from arguments, files or standard input."""

import json
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import click


@dataclass(frozen=True)
class Input:
    text: str
    # None for an argument or standard input.
    file: str | None = None
    # For a row of JSON Lines.
    line: int | None = None
    # From a file or standard input, not an argument.
    is_read: bool = False

    @property
    def name(self) -> str:
        return (f"line {self.line} of " if self.line else "") + (self.file or "the input")

    def json_lines(self) -> list["Input"]:
        """An input for each line if most are JSON objects or arrays, though some may be broken."""
        lines = [
            (number, line.strip()) for number, line in enumerate(self.text.split("\n"), 1) if line.strip()
        ]
        rows = sum(line[0] + line[-1] in ("{}", "[]") for _, line in lines)
        if len(lines) < 2 or 2 * rows < len(lines) or _is_json(self.text):
            return [self]
        return [Input(line, self.file, number) for number, line in lines]

    def sequences(self) -> list["Input"]:
        """An input for each line that `tokend encode` printed. A column of single ids is one sequence."""
        lines = [line for line in self.text.split("\n") if line.strip()]
        if re.fullmatch(r"[0-9\s]+", self.text) and any(len(line.split()) > 1 for line in lines):
            return [Input(line, self.file) for line in lines]
        return self.json_lines() if self.text.lstrip().startswith("{") else [self]

    def ids(self) -> list[int]:
        """From what `tokend encode` prints, with or without --json, or a JSON array."""
        if self.text.lstrip().startswith("{"):
            ids = self._json().get("ids")
            if not isinstance(ids, list):
                raise click.ClickException(
                    f'{self.name} is a JSON object with no list of ids; add "ids": [...]'
                )
            return ids
        words = re.findall(r"[^\s,\[\]]+", self.text)
        for word in words:
            if not re.fullmatch(r"-?[0-9]{1,20}", word):
                raise click.ClickException(f"{word[:40]!r} in {self.name} is not an id; give whole numbers")
        return [int(word) for word in words]

    def chat(self) -> dict[str, Any]:
        """A request body. A list of messages stands for one with nothing else."""
        chat = self._json()
        chat = {"messages": chat} if isinstance(chat, list) else chat
        if not isinstance(chat, dict) or chat.keys().isdisjoint({"messages", "input"}):
            raise click.ClickException(
                f"{self.name} is not a chat; give a list of messages, or a request with messages or input"
            )
        return chat

    def _json(self) -> Any:
        try:
            return json.loads(self.text)
        except (ValueError, RecursionError) as error:
            raise click.ClickException(f"{self.name} is not valid JSON ({error}); mend it there") from None


def read_inputs(arguments: Sequence[str], files: Sequence[Path], *, verbatim: bool = False) -> list[Input]:
    if (not arguments and not files) or list(arguments) == ["-"]:
        inputs = [
            Input(decode_file(standard_input().read(), "standard input", verbatim=verbatim), is_read=True)
        ]
    else:
        inputs = [Input(argument) for argument in arguments]
    return inputs + [
        Input(decode_file(path.read_bytes(), str(path), verbatim=verbatim), str(path), is_read=True)
        for path in files
    ]


def standard_input() -> BinaryIO:
    if sys.stdin is None:
        raise click.ClickException("standard input is closed; give an argument or --file")
    if sys.stdin.isatty():
        click.echo("Reading standard input; end it with Ctrl-D.", err=True)
    return sys.stdin.buffer


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True


def decode_file(content: bytes, name: str, *, verbatim: bool = False) -> str:
    """Unless `verbatim`, a BOM is taken for the editor's doing. A prompt's line ends are text."""
    try:
        return content.decode("utf-8" if verbatim else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise click.ClickException(
            f"{name} is not valid UTF-8 at byte {error.start}; save it as UTF-8"
        ) from None
