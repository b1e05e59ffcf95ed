"""`tokend encode`, `count` and `decode`."""

import json
import os
import sys
from collections.abc import Iterator, Sequence
from itertools import cycle
from pathlib import Path
from typing import Any

import click

from tokend.cli.bodies import api_of, dropped_text
from tokend.cli.connect import connect, json_flag, server_flags
from tokend.cli.inputs import Input, read_inputs
from tokend.cli.option_types import FILE, Command
from tokend_client import Client, Encoding, InvalidArgument

# Pale backgrounds from the 256-colour palette, under black text.
_COLOURS = (153, 223, 157, 218, 189)

_file_flag = click.option("--file", "-f", "files", type=FILE, multiple=True, help="Read a file; repeatable.")
_TEXT_FLAGS = [
    click.argument("texts", metavar="[TEXT]...", nargs=-1),
    _file_flag,
    click.option("--verbatim", is_flag=True, help="Keep a file's BOM and CRLF line ends as text."),
    click.option("--chat", is_flag=True, help="The input is JSON: a list of messages, or a request body."),
    click.option(
        "--api",
        type=click.Choice(["chat", "messages", "responses"]),
        show_default="by its fields",
        help="Which API the body is for. Implies --chat.",
    ),
    click.option(
        "--escape-content", is_flag=True, default=None, help="Keep chat content from becoming control tokens."
    ),
    click.option("--no-special-tokens", is_flag=True, help="Do not add BOS and the like."),
    click.option(
        "--split-special-tokens", is_flag=True, help="Treat the text of special tokens as plain text."
    ),
    json_flag,
]


def _text_flags(command: Command) -> Command:
    for add_flag in reversed(_TEXT_FLAGS):
        command = add_flag(command)
    return command


@click.command(short_help="Print the ids of a text or a chat.")
@_text_flags
@click.option("--max-tokens", type=click.IntRange(0), metavar="N", help="Truncate to this many ids.")
@click.option(
    "--truncation-side", type=click.Choice(["right", "left"]), default="right", help="Where to drop ids."
)
@click.option("--offsets", type=click.Choice(["bytes", "chars", "utf16"]), help="Add offsets to the JSON.")
@server_flags
def encode(max_tokens: int | None, truncation_side: str, offsets: str | None, **flags: Any) -> None:
    """Print the ids of each TEXT, each file, or standard input. A terminal also shows the tokens."""
    as_json = flags["as_json"] or offsets is not None
    options = {"max_tokens": max_tokens, "truncation_side": truncation_side, "offsets": offsets}
    with connect(flags) as client:
        for source, encoding in _encode_each(client, flags, return_tokens=as_json, **options):
            if as_json:
                fields = {"ids": encoding.ids, "tokens": encoding.tokens, "count": len(encoding)}
                fields |= {"truncated": encoding.truncated, "text": encoding.text}
                _print_json(source, **fields, offsets=encoding.offsets if offsets else None)
                continue
            if _shows_tokens():
                _print_tokens(client, encoding.ids)
            click.echo(" ".join(map(str, encoding.ids)))
            if encoding.truncated:
                click.echo(f"Truncated to {max_tokens} ids.", err=True)


@click.command(short_help="Print how many ids a text or a chat has.")
@_text_flags
@server_flags
def count(**flags: Any) -> None:
    """Print the number of ids of each TEXT, each file, or standard input."""
    with connect(flags) as client:
        for source, encoding in _encode_each(client, flags, count_only=True):
            if flags["as_json"]:
                _print_json(source, count=len(encoding))
            else:
                click.echo(f"{len(encoding)}\t{source.file}" if len(flags["files"]) > 1 else len(encoding))


@click.command(short_help="Print the text of some ids.")
@click.argument("words", metavar="[ID]...", nargs=-1)
@_file_flag
@click.option("--keep-special-tokens", is_flag=True, help="Print BOS and the like too.")
@json_flag
@server_flags
def decode(words: tuple[str, ...], files: tuple[Path, ...], keep_special_tokens: bool, **flags: Any) -> None:
    """Print the text of the IDs, of each file, or of standard input. It reads what `encode` prints."""
    with connect(flags) as client:
        inputs = read_inputs([" ".join(words)] if words else [], files)
        for source in [line for each in inputs for line in each.sequences()]:
            ids = source.ids()
            text = client.decode(ids, not keep_special_tokens)
            if flags["as_json"]:
                _print_json(source, text=text)
            elif _shows_tokens():
                _print_tokens(client, ids, skip_special_tokens=not keep_special_tokens)
            else:
                # As bytes: click would strip escape codes that are part of the text.
                click.echo(_printable(text) if sys.stdout.isatty() else text.encode())


def _encode_each(client: Client, flags: dict[str, Any], **options: Any) -> Iterator[tuple[Input, Encoding]]:
    options["split_special_tokens"] = flags["split_special_tokens"]
    inputs = read_inputs(flags["texts"], flags["files"], verbatim=flags["verbatim"])
    if flags["chat"] or flags["api"]:
        for source in [line for each in inputs for line in each.json_lines()]:
            yield source, _render(client, source, flags, options)
    else:
        for source in inputs:
            yield source, client.encode(source.text, not flags["no_special_tokens"], **options)


def _render(client: Client, source: Input, flags: dict[str, Any], options: dict[str, Any]) -> Encoding:
    body = source.chat()
    api = flags["api"] or api_of(body)
    if flags["no_special_tokens"]:
        options = options | {"add_special_tokens": False}
    encoding = client.render(
        body,
        api,
        flags["model"],
        escape_content=flags["escape_content"] or None,
        return_text=not options.get("count_only"),
        **options,
    )
    if dropped := dropped_text(client, body, api, flags["model"]):
        listed = _printable(", ".join(dropped[:5])) + (f" and {len(dropped) - 5} more" if dropped[5:] else "")
        click.echo(
            f"Warning: the prompt leaves out {listed} of {source.name}; "
            "check the roles and keys, and whether the model's template reads them.",
            err=True,
        )
    return encoding


def _print_json(source: Input, **fields: Any) -> None:
    present = {name: value for name, value in {"file": source.file, **fields}.items() if value is not None}
    click.echo(json.dumps(present, ensure_ascii=False))


def _shows_tokens() -> bool:
    return sys.stdout.isatty() and not os.environ.get("NO_COLOR")


def _print_tokens(client: Client, ids: Sequence[int], skip_special_tokens: bool = False) -> None:
    """Each token's text on a colour of its own. The bytes of one character share a colour."""
    pieces: list[str] = []
    try:
        with client.decode_stream(skip_special_tokens=skip_special_tokens) as stream:
            for start in range(0, len(ids), 1024):
                run = ids[start : start + 1024]
                pieces += client.step_streams([stream] * len(run), run)
            pieces.append(stream.finish())
    except InvalidArgument:  # This model's decoder cannot go token by token.
        pieces = [client.decode(ids, skip_special_tokens)]
    for piece, colour in zip(filter(None, pieces), cycle(_COLOURS)):
        lines = _printable(piece).replace("\n", "↵\n").split("\n")
        click.echo("\n".join(click.style(line, fg=16, bg=colour) for line in lines), nl=False)
    click.echo()


def _printable(text: str) -> str:
    """Text must not be able to drive the terminal."""
    return "".join(
        repr(char)[1:-1] if (char < " " and char not in "\n\t") or "\x7f" <= char <= "\x9f" else char
        for char in text
    )
