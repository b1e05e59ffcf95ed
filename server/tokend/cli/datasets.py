"""`--jsonl`: each row comes back as it was written, with the result added at its end."""

import os
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import click
import orjson

from tokend.cli.encoder import Encoder
from tokend.cli.rows import BadRow, Tally, parse_row, read_batches, trimmed
from tokend.text.backends.ids_json import ids_to_json
from tokend_client import Encoding, TokendError

_DROPPED = "dropped_messages"


class Dataset:
    def __init__(self, encoder: Encoder, tally: Tally, field: str | None, output_field: str | None) -> None:
        self._encoder, self._tally, self._field = encoder, tally, field
        options = encoder.options
        self._counts = bool(options.get("count_only"))
        self._output_field = output_field or ("count" if self._counts else "ids")
        self._opening = b"," + orjson.dumps(self._output_field) + b":"
        # Each is an attribute of an Encoding, and is added if its option is given.
        further = {"truncated": "max_tokens", "offsets": "offsets", _DROPPED: "fit_tokens"}
        self._further = [name for name, option in further.items() if options.get(option) is not None]

    def run(self, files: Sequence[Path]) -> None:
        for name, first, lines in read_batches(files):
            rows = [self._read(line) for line in lines]
            results = iter(self._encode(name, first, rows))
            parts: list[bytes] = []
            try:
                for number, row in enumerate(rows, first):
                    result = next(results) if isinstance(row, tuple) else row
                    if isinstance(result, Exception):
                        if not (isinstance(result, BadRow) or self._encoder.is_fault_of_input(result)):
                            raise click.ClickException(f"stopped before line {number} of {name}: {result}")
                        self._tally.bad_row(f"line {number} of {name}", result)
                    elif result is not None and isinstance(row, tuple):
                        parts.append(self._with_result(row[0], result))
            finally:
                # So that the output always ends just before the line that an error names.
                _write(b"".join(parts))
            self._tally.advance(len(parts), sum(map(len, lines)))

    def _read(self, line: bytes) -> tuple[bytes, Any] | BadRow | None:
        """The row's JSON and what to encode. None for a blank line."""
        try:
            if not (text := trimmed(line)):
                return None
            row = parse_row(text, is_request=self._encoder.is_chat)
            if self._output_field in row:
                raise BadRow(f"the row already has {self._output_field!r}; name another --output-field")
            for name in self._further:
                if name in row:
                    raise BadRow(f"the row already has {name!r}, which would be added; rename it")
            return text.encode(), self._body(row) if self._encoder.is_chat else self._text(row)
        except BadRow as error:
            return error

    def _text(self, row: dict[str, Any]) -> str:
        if isinstance(text := _value(row, field := self._field or "text"), str):
            return text
        advice = "add --chat if it is a chat" if isinstance(text, list | dict) else "make it one"
        raise BadRow(f"the row's {field!r} is {_kind(text)}, not a string; {advice}")

    def _body(self, row: dict[str, Any]) -> dict[str, Any]:
        """The row is a request body, unless the field holds a whole one."""
        if self._field is None:
            if row.keys().isdisjoint(("messages", "input")):
                _value(row, "messages")
            return row
        chat = _value(row, self._field)
        if isinstance(chat, dict) and not chat.keys().isdisjoint(("messages", "input")):
            return chat
        if not isinstance(chat, list):
            raise BadRow(f"the row's {self._field!r} is {_kind(chat)}; give a list of messages, or a request")
        others = {
            name: value for name, value in row.items() if name not in (self._field, "messages", "input")
        }
        return others | {"input" if self._encoder.api == "responses" else "messages": chat}

    def _encode(self, name: str, first: int, rows: Sequence[object]) -> Iterable[Encoding | TokendError]:
        if not self._encoder.is_chat:
            return self._encoder.texts([row[1] for row in rows if isinstance(row, tuple)])
        return (
            self._encoder.chat(row[1], f"line {number} of {name}")
            for number, row in enumerate(rows, first)
            if isinstance(row, tuple)
        )

    def _with_result(self, line: bytes, encoding: Encoding) -> bytes:
        value = b"%d" % len(encoding) if self._counts else ids_to_json(encoding.buffer)
        # A body can ask to be fitted by itself.
        is_unasked = self._encoder.is_chat and encoding.dropped_messages and _DROPPED not in self._further
        for name in [*self._further, _DROPPED] if is_unasked else self._further:
            value += b',"%b":%b' % (name.encode(), orjson.dumps(getattr(encoding, name)))
        return b"".join((line[:-1], self._opening, value, b"}\n"))


def _value(row: dict[str, Any], field: str) -> Any:
    if field not in row:
        names = ", ".join(repr(name[:40]) for name in list(row)[:10]) or "none"
        raise BadRow(f"the row has no field {field!r}; name one of its fields with --field: {names}")
    return row[field]


def _kind(value: Any) -> str:
    kinds = {type(None): "null", str: "a string", bool: "a boolean", list: "a list", dict: "an object"}
    return kinds.get(type(value), "a number")


def _write(data: bytes) -> None:
    output = sys.stdout.buffer
    try:
        output.write(data)
        output.flush()
    except BrokenPipeError:  # click ends quietly on this one.
        raise
    except OSError as error:
        # Python flushes stdout again on exit, which would fail the same way.
        os.dup2(os.open(os.devnull, os.O_WRONLY), output.fileno())
        raise click.ClickException(f"cannot write the rows ({error.strerror}); send them elsewhere") from None
