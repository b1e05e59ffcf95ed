"""`tokend synth`: synthetic prompts as JSON Lines."""

import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, get_args

import click
import msgspec

from tokend.errors import StartupError
from tokend.text.loading import load_model
from tokend.text.loading.sources import Source
from tokend.text.spec import Json
from tokend.text.synth import Generator, Plan, Prompt, read_corpus
from tokend.text.synth.agents import AgentApi, AgentChat, interleaved, writer_of

PROGRESS_SECONDS = 2.0
# Each is held in memory, since their steps are interleaved.
_MOST_AGENTS = 1000


@click.command()
@click.argument("source")
@click.option(
    "--count", type=int, required=True, help="How many prompts, or conversations with --turns or --agent."
)
@click.option("--tokens", type=int, help="Ids in each prompt, special tokens included.")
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
@click.option(
    "--agent",
    type=click.Choice(get_args(AgentApi)),
    help="Write this API's request bodies for coding agents, which grow to 400 KB, in place of prompts.",
)
@click.option("--like-transformers/--no-like-transformers", default=True, help="As for `tokend serve`.")
def synth(
    source: str, corpus: Path | None, agent: AgentApi | None, like_transformers: bool, **options: Any
) -> None:
    """Write prompts of exact token lengths as JSON Lines. Needs no server.

    SOURCE is a Hub id (optionally @revision), a folder, or a tokenizer.json.
    """
    rows: Iterator[object]
    if agent:
        rows = _agent_bodies(Source.parse(source).name, agent, read_corpus(corpus), options)
    elif options["tokens"] is None:
        raise click.UsageError("give the length of each prompt with --tokens")
    else:
        plan, text = Plan(**options), read_corpus(corpus)
        generator = Generator(load_model(source, like_transformers=like_transformers), plan, text)
        for warning in generator.warnings:
            click.echo(f"warning: {warning}", err=True)
        rows = _with_progress(generator)
    output = sys.stdout.buffer
    try:
        for row in rows:
            output.write(msgspec.json.encode(row) + b"\n")
        output.flush()
    except OSError as error:
        # Python flushes stdout again on exit, which would fail the same way.
        os.dup2(os.open(os.devnull, os.O_WRONLY), output.fileno())
        if not isinstance(error, BrokenPipeError):
            raise StartupError(f"cannot write the prompts ({error.strerror}); send them elsewhere") from None


def _agent_bodies(model: str, api: AgentApi, text: str, options: dict[str, Any]) -> Iterator[Json]:
    count, seed = options.pop("count"), options.pop("seed")
    for name in options:
        if click.get_current_context().get_parameter_source(name) is click.core.ParameterSource.COMMANDLINE:
            raise click.UsageError(f"--agent has lengths of its own; drop --{name.replace('_', '-')}")
    if not 1 <= count <= _MOST_AGENTS or not text.strip():
        raise click.UsageError(f"--agent needs a --count from 1 to {_MOST_AGENTS}, and a corpus with text")
    write = writer_of(text, seed)
    chats = [AgentChat(write, f"{seed} {number}") for number in range(count)]
    return ({"model": model, **body} for body in interleaved(chat.bodies(api) for chat in chats))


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
