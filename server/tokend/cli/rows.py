"""Reads JSON Lines of any size, a batch at a time, and accounts for the rows that are bad."""

import codecs
import contextlib
import json
import sys
import time
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import click
import msgspec

from tokend.cli.inputs import standard_input
from tokend.cli.terminal import printable

# These bound the memory. A row can be an escaped form of the longest request that a server takes by default.
MAX_ROW_BYTES = 128 << 20
BATCH_BYTES = 256 << 10
BATCH_ROWS = 1024
_PROGRESS_SECONDS = 0.2
_CLEAR_LINE = "\r\x1b[K"

_decode = msgspec.json.Decoder().decode


class BadRow(Exception):
    """The cause and the fix. Whoever reports it names the line."""


class Tally:
    """Stops at a bad row, or counts it. Shows progress on a terminal that the output does not go to."""

    def __init__(self, skips_bad_rows: bool, files: Sequence[Path] = ()) -> None:
        self._skips = skips_bad_rows
        self._done = self._skipped = self._bytes = 0
        self._total = sum(path.stat().st_size for path in files)
        self._shows_progress = sys.stderr.isatty() and not sys.stdout.isatty()
        self._shown_at: float | None = None

    def bad_row(self, where: str, cause: object) -> None:
        # A template's refusal can quote the row.
        error = printable(str(cause))
        if not self._skips:
            raise click.ClickException(f"{where}: {error}. --skip-bad-rows goes on past such rows")
        self._skipped += 1
        self.warn(f"Skipped {where}: {error}")

    def warn(self, message: str) -> None:
        self.clear()
        click.echo(message, err=True)

    def advance(self, rows: int, size: int = 0) -> None:
        self._done, self._bytes = self._done + rows, self._bytes + size
        now = time.monotonic()
        if self._shows_progress and size and now - (self._shown_at or 0) >= _PROGRESS_SECONDS:
            self._shown_at = now
            share = f", {min(self._bytes / self._total, 1):.0%}" if self._total else ""
            line = f"{self._done:,} rows, {self._bytes / 1e6:,.1f} MB{share}"
            click.echo(_CLEAR_LINE + line, err=True, nl=False)

    def clear(self) -> None:
        if self._shown_at is not None:
            self._shown_at = None
            click.echo(_CLEAR_LINE, err=True, nl=False)

    def finish(self) -> None:
        if self._skipped and not self._done:
            raise click.ClickException("every row was skipped; mend what the messages above name")
        if self._skipped:
            self.warn(f"Skipped {self._skipped:,} of {self._skipped + self._done:,} rows.")


def read_batches(files: Sequence[Path]) -> Iterator[tuple[str, int, list[bytes]]]:
    """The file's name, the number of the batch's first line, and its lines, blank ones included."""
    paths: Sequence[Path | None] = files or (None,)
    for path in paths:
        with path.open("rb", BATCH_BYTES) if path else contextlib.nullcontext(standard_input()) as file:
            first = 1
            for lines in _batches(file):
                yield str(path or "standard input"), first, lines
                first += len(lines)


def _batches(file: BinaryIO) -> Iterator[list[bytes]]:
    lines: list[bytes] = []
    size = 0
    for line in iter(partial(file.readline, MAX_ROW_BYTES + 1), b""):
        rest = line
        while len(rest) > MAX_ROW_BYTES and not rest.endswith(b"\n"):
            rest = file.readline(MAX_ROW_BYTES + 1)
        lines.append(line)
        size += len(line)
        if size >= BATCH_BYTES or len(lines) == BATCH_ROWS:
            yield lines
            lines, size = [], 0
    if lines:
        yield lines


def trimmed(line: bytes) -> bytes:
    """Files that were joined can have a BOM on any line."""
    if len(line) > MAX_ROW_BYTES:
        raise BadRow(
            f"the row has over {MAX_ROW_BYTES >> 20} MiB; split it, and put each row on its own line"
        )
    return line.removeprefix(codecs.BOM_UTF8).strip()


def parse_row(line: bytes) -> dict[str, Any]:
    try:
        row = _decode(line)
    except (ValueError, RecursionError):
        row = _parse_like_python(line)
    if not isinstance(row, dict):
        raise BadRow(
            "the row is not a JSON object; write one object a line, as `jq -c '.[]'` does of an array"
        )
    return row


def _parse_like_python(line: bytes) -> Any:
    """Python's own parser is slower, but takes the NaN that it writes, and says where a fault is."""
    try:
        row = json.loads(line.decode())
        json.dumps(row, ensure_ascii=False).encode()
    except UnicodeDecodeError as error:
        fault = f"is not valid UTF-8 at byte {error.start}; save the file as UTF-8, or decompress it"
    except UnicodeEncodeError:
        fault = "has a lone surrogate, which UTF-8 cannot hold; remove it"
    except json.JSONDecodeError as error:
        fault = (
            f"is not valid JSON ({error.msg}: column {error.pos + 1}); write one object a line, ended by LF"
        )
    except (ValueError, RecursionError):
        fault = "is nested too deeply, or has a number that is too long; mend it"
    else:
        return row
    raise BadRow(f"the row {fault}")
