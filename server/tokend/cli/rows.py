"""Reads JSON Lines of any size, a batch at a time, and accounts for the rows that are bad."""

import contextlib
import json
import sys
import time
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, NoReturn

import click

from tokend.cli.inputs import standard_input
from tokend.cli.terminal import printable

# These bound the memory. A row can be an escaped form of the longest request that a server takes by default.
MAX_ROW_BYTES = 128 << 20
BATCH_BYTES = 256 << 10
BATCH_ROWS = 1024
_PROGRESS_SECONDS = 0.2
_CLEAR_LINE = "\r\x1b[K"
_EXPORT = "export its rows, as with datasets' to_json"
# The other forms in which data sets come, by their first bytes.
_OTHER_FORMATS = {
    b"PAR1": ("a Parquet file", _EXPORT),
    b"ARROW1": ("an Arrow file", _EXPORT),
    b"\xff\xff\xff\xff": ("an Arrow stream", _EXPORT),
    b"\x1f\x8b": ("compressed with gzip", "pipe it through zcat"),
    b"\x28\xb5\x2f\xfd": ("compressed with Zstandard", "pipe it through zstdcat"),
    b"PK\x03\x04": ("a zip archive", "unpack it"),
}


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
                if first == 1:
                    _check_format(str(path or "standard input"), lines[0])
                yield str(path or "standard input"), first, lines
                first += len(lines)


def _check_format(name: str, start: bytes) -> None:
    for magic, (kind, fix) in _OTHER_FORMATS.items():
        if start.startswith(magic):
            raise click.ClickException(f"{name} is {kind}, not JSON Lines; {fix}")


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


def trimmed(line: bytes) -> str:
    """Decoded by the line, since files that were joined can have a BOM on any."""
    if len(line) > MAX_ROW_BYTES:
        raise BadRow(
            f"the row has over {MAX_ROW_BYTES >> 20} MiB; split it, and put each row on its own line"
        )
    try:
        return line.decode("utf-8-sig").strip()
    except UnicodeDecodeError as error:
        raise BadRow(
            f"the row is not valid UTF-8 at byte {error.start}; save the file as UTF-8, or decompress it"
        ) from None


def parse_row(line: str, *, is_request: bool) -> dict[str, Any]:
    """Python writes NaN into data sets, so a row may have one, unless it is to be sent as a request."""
    try:
        row = (_parse_strictly if is_request else json.loads)(line)
        if "\\ud" in line or "\\uD" in line:
            json.dumps(row, ensure_ascii=False).encode()
    except UnicodeEncodeError:
        raise BadRow("the row has a lone surrogate, which UTF-8 cannot hold; remove it") from None
    except json.JSONDecodeError as error:
        raise BadRow(
            f"the row is not valid JSON ({error.msg}: column {error.pos + 1}); "
            "write one object a line, ended by LF"
        ) from None
    except (ValueError, RecursionError):
        raise BadRow("the row is nested too deeply, or has a number that is too long; mend it") from None
    if not isinstance(row, dict):
        raise BadRow(
            "the row is not a JSON object; write one object a line, as `jq -c '.[]'` does of an array"
        )
    return row


def _refuse_constant(name: str) -> NoReturn:
    raise BadRow(f"the row has {name}, which a request cannot; write null")


_parse_strictly = json.JSONDecoder(parse_constant=_refuse_constant).decode
