"""`tokend synth`: synthetic prompts as JSON Lines."""

import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click
import msgspec

from tokend.errors import StartupError
from tokend.text.loading import load_model
from tokend.text.synth import Generator, Plan, Prompt, read_corpus

PROGRESS_SECONDS = 2.0


@click.command()
@click.argument("source")
@click.option("--count", type=int, required=True, help="How many prompts, or conversations with --turns.")
@click.option("--tokens", type=int, required=True, help="Ids in each prompt, special tokens included.")
@click.option(
    "--corpus", type=click.Path(path_type=Path), help="Text to draw on.  [default: built-in English]"
)
@click.option("--seed", type=int, default=0, show_default=True, help="The same seed gives the same file.")
@click.option("--stdev", type=float, default=0, help="Vary lengths normally around --tokens.")
@click.option("--min-tokens", type=int, help="The shortest length, with --stdev.")
@click.option("--max-tokens", type=int, help="The longest length, with --stdev.")
@click.option("--prefixes", type=int, default=0, help="How many shared prefixes the prompts take turns with.")
@click.option("--prefix-tokens", type=int, default=0, help="Ids in a shared prefix; part of --tokens.")
@click.option("--chat", is_flag=True, help="Write messages whose length is exact after the chat template.")
@click.option("--turns", type=int, default=1, help="Turns in a conversation, a line each; implies --chat.")
@click.option("--turn-tokens", type=int, help="Ids that each later turn adds.  [default: --tokens]")
@click.option("--like-transformers/--no-like-transformers", default=True, help="As for `tokend serve`.")
def synth(source: str, corpus: Path | None, like_transformers: bool, **options: Any) -> None:
    """Write prompts of exact token lengths as JSON Lines. Needs no server.

    SOURCE is a Hub id (optionally @revision), a folder, or a tokenizer.json.
    """
    plan, text = Plan(**options), read_corpus(corpus)
    generator = Generator(load_model(source, like_transformers=like_transformers), plan, text)
    for warning in generator.warnings:
        click.echo(f"warning: {warning}", err=True)
    output = sys.stdout.buffer
    try:
        for prompt in _with_progress(generator):
            output.write(msgspec.json.encode(prompt) + b"\n")
        output.flush()
    except OSError as error:
        # Python flushes stdout again on exit, which would fail the same way.
        os.dup2(os.open(os.devnull, os.O_WRONLY), output.fileno())
        if not isinstance(error, BrokenPipeError):
            raise StartupError(f"cannot write the prompts ({error.strerror}); send them elsewhere") from None


def _with_progress(generator: Generator) -> Iterator[Prompt]:
    started = reported = time.monotonic()
    total = len(generator)
    for done, prompt in enumerate(generator, 1):
        yield prompt
        now = time.monotonic()
        if now - reported >= PROGRESS_SECONDS or (done == total and reported > started):
            reported = now
            left = (now - started) * (total - done) / done
            click.echo(f"{done:,} of {total:,} prompts, {left:.0f} s left", err=True)
