"""`tokend encode`, `count` and `decode`."""

import json
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from tokend.cli.connect import connect, json_flag, server_flags
from tokend.cli.encoder import Encoder, open_tokenizer
from tokend.cli.inputs import Input, read_inputs
from tokend.cli.option_types import FILE, Command
from tokend.cli.rows import Tally
from tokend.cli.terminal import print_tokens, printable, shows_tokens
from tokend_client import Client, Encoding

if TYPE_CHECKING:
    from tokend.cli.local import LocalTokenizer

    Show = Callable[[Client | LocalTokenizer, Input, Encoding], None]

_file_flag = click.option("--file", "-f", "files", type=FILE, multiple=True, help="Read a file; repeatable.")
_TEXT_FLAGS = [
    click.argument("texts", metavar="[TEXT]...", nargs=-1),
    _file_flag,
    click.option("--verbatim", is_flag=True, help="Keep a file's BOM as text."),
    click.option("--chat", is_flag=True, help="The input is JSON: a list of messages, or a request body."),
    click.option(
        "--api",
        type=click.Choice(["chat", "messages", "responses"]),
        show_default="chat",
        help="Which API the body is for. Implies --chat.",
    ),
    click.option(
        "--escape-content", is_flag=True, default=None, help="Keep chat content from becoming control tokens."
    ),
    click.option(
        "--fit-tokens",
        type=click.IntRange(0),
        metavar="N",
        help="Drop a chat's oldest turns until it has at most this many ids. Implies --chat.",
    ),
    click.option(
        "--no-generation-prompt", is_flag=True, help="Do not start an assistant's turn. Implies --chat."
    ),
    click.option("--no-special-tokens", is_flag=True, help="Do not add BOS and the like."),
    click.option(
        "--split-special-tokens", is_flag=True, help="Treat the text of special tokens as plain text."
    ),
    json_flag,
    click.option(
        "--jsonl", is_flag=True, help="Stream JSON Lines, and print each row with its result added."
    ),
    click.option(
        "--field",
        metavar="NAME",
        show_default="text; with --chat, the whole row",
        help="The field to encode. Implies --jsonl.",
    ),
    click.option(
        "--output-field",
        metavar="NAME",
        show_default="ids, or count",
        help="The field to add. Implies --jsonl.",
    ),
    click.option("--skip-bad-rows", is_flag=True, help="Name each bad row of JSON Lines, and go on."),
    click.option(
        "--source", metavar="MODEL", help="Use no server, but this Hub id, folder or tokenizer.json."
    ),
    click.option(
        "--like-transformers/--no-like-transformers",
        default=True,
        help="With --source: as for `tokend serve`.",
    ),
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

    def show(tokenizer: "Client | LocalTokenizer", source: Input, encoding: Encoding) -> None:
        if as_json:
            fields = {"ids": encoding.ids, "tokens": encoding.tokens, "count": len(encoding)}
            fields |= {"truncated": encoding.truncated, "text": encoding.text, **_dropped(encoding, flags)}
            _print_json(source, **fields, offsets=encoding.offsets if offsets else None)
            return
        if shows_tokens():
            print_tokens(tokenizer, encoding.ids)
        click.echo(" ".join(map(str, encoding.ids)))
        _report_cuts(source, encoding)

    options = {"max_tokens": max_tokens, "truncation_side": truncation_side, "offsets": offsets}
    _run(flags, options, show, with_texts=as_json)


@click.command(short_help="Print how many ids a text or a chat has.")
@_text_flags
@server_flags
def count(**flags: Any) -> None:
    """Print the number of ids of each TEXT, each file, or standard input."""

    def show(tokenizer: "Client | LocalTokenizer", source: Input, encoding: Encoding) -> None:
        if flags["as_json"]:
            _print_json(source, count=len(encoding), **_dropped(encoding, flags))
            return
        click.echo(f"{len(encoding)}\t{source.file}" if len(flags["files"]) > 1 else len(encoding))
        _report_cuts(source, encoding)

    _run(flags, {"count_only": True}, show)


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
            elif shows_tokens():
                print_tokens(client, ids, skip_special_tokens=not keep_special_tokens)
            else:
                # As bytes: click would strip escape codes that are part of the text.
                click.echo(printable(text) if sys.stdout.isatty() else text.encode())


def _run(flags: dict[str, Any], options: dict[str, Any], show: "Show", with_texts: bool = False) -> None:
    flags["chat"] |= bool(flags["api"] or flags["no_generation_prompt"] or flags["fit_tokens"] is not None)
    is_dataset = flags["jsonl"] or flags["field"] is not None or flags["output_field"] is not None
    if is_dataset and flags["texts"] not in ((), ("-",)):
        raise click.UsageError("--jsonl reads a file or standard input, not arguments; name the file with -f")
    if (
        not flags["like_transformers"]
        and flags["source"] is None
        and not _is_from_environment("like_transformers")
    ):
        raise click.UsageError("--no-like-transformers needs --source; otherwise give it to `tokend serve`")
    if with_texts and not is_dataset:
        options |= {"return_tokens": True} | ({"return_text": True} if flags["chat"] else {})
    tally = Tally(flags["skip_bad_rows"], flags["files"])
    with open_tokenizer(flags) as tokenizer:
        encoder = Encoder(tokenizer, flags, options, tally.warn)
        try:
            if is_dataset:
                # Not at the top: it loads NumPy.
                from tokend.cli.datasets import Dataset

                Dataset(encoder, tally, flags["field"], flags["output_field"]).run(flags["files"])
            else:
                for source in read_inputs(flags["texts"], flags["files"], verbatim=flags["verbatim"]):
                    for each, encoding in _encode_input(encoder, source, tally):
                        show(tokenizer, each, encoding)
        finally:
            tally.clear()
    tally.finish()


def _encode_input(encoder: Encoder, source: Input, tally: Tally) -> Iterator[tuple[Input, Encoding]]:
    rows = source.json_lines()
    if not encoder.is_chat and (len(rows) > 1 or (source.file or "").endswith((".jsonl", ".ndjson"))):
        tally.warn(f"Note: {source.name} is taken as one text, JSON and all; for its rows, add --jsonl.")
    if not encoder.is_chat and source.is_read and "\r\n" in source.text:
        tally.warn(f"Note: {source.name} has CRLF line ends, which are encoded as they are.")
    for each in rows if encoder.is_chat else [source]:
        result: Encoding | Exception
        try:
            result = (
                encoder.chat(each.chat(), each.name) if encoder.is_chat else encoder.texts([each.text])[0]
            )
        except click.ClickException as error:
            result = error
        if isinstance(result, Encoding):
            tally.advance(1)
            yield each, result
        elif each.line and isinstance(result, click.ClickException):
            tally.bad_row(each.name, result.message.replace(each.name, "the row", 1))
        elif each.line and encoder.is_fault_of_input(result):
            tally.bad_row(each.name, result)
        else:
            raise result


def _is_from_environment(name: str) -> bool:
    """A server's own variables may be set where a command runs."""
    return click.get_current_context().get_parameter_source(name) is click.core.ParameterSource.ENVIRONMENT


def _dropped(encoding: Encoding, flags: dict[str, Any]) -> dict[str, int]:
    is_fitted = encoding.dropped_messages or flags["fit_tokens"] is not None
    return {"dropped_messages": encoding.dropped_messages} if is_fitted else {}


def _report_cuts(source: Input, encoding: Encoding) -> None:
    if encoding.truncated:
        click.echo(f"Truncated to {len(encoding)} ids.", err=True)
    if encoding.dropped_messages:
        click.echo(f"Dropped {encoding.dropped_messages} messages of {source.name}.", err=True)


def _print_json(source: Input, **fields: Any) -> None:
    present = {name: value for name, value in {"file": source.file, **fields}.items() if value is not None}
    click.echo(json.dumps(present, ensure_ascii=False))
