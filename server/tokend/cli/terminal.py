"""Shows text and tokens on a terminal."""

import os
import sys
from collections.abc import Sequence
from itertools import cycle
from typing import TYPE_CHECKING

import click

from tokend_client import Client, InvalidArgument

if TYPE_CHECKING:
    from tokend.cli.local import LocalTokenizer

# Pale backgrounds from the 256-colour palette, under black text.
_COLOURS = (153, 223, 157, 218, 189)


def shows_tokens() -> bool:
    return sys.stdout.isatty() and not os.environ.get("NO_COLOR")


def print_tokens(
    tokenizer: "Client | LocalTokenizer", ids: Sequence[int], skip_special_tokens: bool = False
) -> None:
    """Each token's text on a colour of its own. The bytes of one character share a colour."""
    try:
        if isinstance(tokenizer, Client):
            pieces = _decode_each(tokenizer, ids, skip_special_tokens)
        else:
            pieces = tokenizer.decode_each(ids, skip_special_tokens)
    except InvalidArgument:  # This model's decoder cannot go token by token.
        pieces = [tokenizer.decode(ids, skip_special_tokens)]
    for piece, colour in zip(filter(None, pieces), cycle(_COLOURS)):
        lines = printable(piece).replace("\n", "↵\n").split("\n")
        click.echo("\n".join(click.style(line, fg=16, bg=colour) for line in lines), nl=False)
    click.echo()


def _decode_each(client: Client, ids: Sequence[int], skip_special_tokens: bool) -> list[str]:
    pieces: list[str] = []
    with client.decode_stream(skip_special_tokens=skip_special_tokens) as stream:
        for start in range(0, len(ids), 1024):
            run = ids[start : start + 1024]
            pieces += client.step_streams([stream] * len(run), run)
        return [*pieces, stream.finish()]


def printable(text: str) -> str:
    """Text must not be able to drive the terminal."""
    return "".join(
        repr(char)[1:-1] if (char < " " and char not in "\n\t") or "\x7f" <= char <= "\x9f" else char
        for char in text
    )
