"""`tokend verify`: checks that a running tokend and an engine give the same ids."""

import json
import os
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from tokend.cli.connect import connect, json_flag, server_flags
from tokend.cli.inputs import decode_file
from tokend.cli.option_types import FILE
from tokend.cli.verify.diagnosis import (
    CAUSES,
    KnownIds,
    context,
    first_difference,
    likely_cause,
)
from tokend.cli.verify.engine import Engine, Refused
from tokend.cli.verify.probes import Probe, built_in, read_probes
from tokend.errors import StartupError
from tokend_client import Client, InvalidArgument, TokendError, Unimplemented

Finding = dict[str, Any]


class _CannotCompare(click.ClickException):
    exit_code = 2


@click.command(short_help="Check that an engine gives the same ids.")
@click.argument("url")
@click.option(
    "--prompts",
    "--file",
    "-f",
    type=FILE,
    multiple=True,
    show_default="built-in probes",
    help="JSON Lines of request bodies, or plain lines; repeatable.",
)
@click.option(
    "--engine-model", metavar="NAME", show_default="the engine's own", help="The model to ask it for."
)
@click.option("--engine-token-file", type=FILE, help="Its API key. TOKEND_ENGINE_TOKEN can hold it instead.")
@click.option("--engine-ca", type=FILE, help="The CA that signed its certificate.")
@click.option("--show", type=click.IntRange(0), default=10, metavar="N", help="How many findings to print.")
@json_flag
@server_flags
def verify(url: str, **flags: Any) -> None:
    """Compare a running tokend's ids with those of the engine at URL.

    URL is the engine's /tokenize route or one of its render routes. Exits with 1 if any ids differ,
    and with 2 if nothing could be compared.
    """
    try:
        results = _run(url, flags)
    except (click.ClickException, StartupError, TokendError) as error:
        raise _CannotCompare(str(error)) from None
    if results["different"]:
        raise SystemExit(1)
    if not results["same"]:
        raise _CannotCompare("the engine refused every prompt; mend the cause that it gave")


def _run(url: str, flags: dict[str, Any]) -> Counter[str]:
    token = _engine_token(flags["engine_token_file"])
    engine = Engine(url, flags["engine_model"], token, flags["engine_ca"], flags["timeout"])
    probes = [probe for path in flags["prompts"] for probe in read_probes(path)]
    results, causes = Counter[str](), Counter[str]()
    with connect(flags) as client:
        vocabulary = _vocabulary(client, flags["model"])
        special = vocabulary.spell([max(vocabulary.special)]) if vocabulary.special else None
        for probe in probes or built_in(special):
            finding = {"name": probe.name, **_compare(probe, client, engine, vocabulary)}
            results[result := finding["result"]] += 1
            if result == "different":
                causes[finding["cause"]] += 1
            if flags["as_json"]:
                click.echo(json.dumps(finding))
            elif result != "same" and results[result] <= flags["show"]:
                click.echo(_describe(finding))
    for warning in vocabulary.warnings:
        click.echo(f"warning: {warning}", err=flags["as_json"])
    tally = f" ({', '.join(f'{cause}: {count}' for cause, count in causes.most_common())})" if causes else ""
    summary = f"{results['same']} same, {results['different']} different{tally}, {results['skipped']} skipped"
    click.echo(summary, err=flags["as_json"])
    return results


def _engine_token(path: Path | None) -> str | None:
    """Never TOKEND_TOKEN: tokend's own secret does not go to another server."""
    token = decode_file(path.read_bytes(), str(path)) if path else os.environ.get("TOKEND_ENGINE_TOKEN")
    if token is not None and not re.fullmatch(r"[!-~]+", token.strip()):
        raise StartupError(f"{path or 'TOKEND_ENGINE_TOKEN'} must hold one key of printable ASCII")
    return token and token.strip()


def _vocabulary(client: Client, name: str | None) -> KnownIds:
    # Decoders strip a leading space, unless a token comes before it.
    anchor = client.encode("a", add_special_tokens=False).ids
    anchor_text = client.decode(anchor, skip_special_tokens=False)
    model = next(model for model in client.info().models if not name or name in (model.name, *model.aliases))

    def spell(ids: Sequence[int]) -> str:
        try:
            return client.decode([*anchor, *ids], skip_special_tokens=False).removeprefix(anchor_text)
        except InvalidArgument:  # A vocabulary may have gaps.
            return "\ufffd"

    bos = model.special_ids.get("bos_token")
    return KnownIds(model.vocab_size, bos, frozenset(model.all_special_ids), spell, model.warnings)


def _compare(probe: Probe, client: Client, engine: Engine, vocabulary: KnownIds) -> Finding:
    try:
        theirs = engine.encode(probe)
    except Refused as refusal:
        return {"result": "skipped", "reason": f"the engine refused it: {refusal}"}
    try:
        ours = _encode(client, probe)
    except (InvalidArgument, Unimplemented) as error:
        return {
            "result": "different",
            "cause": "refused",
            "reason": f"only tokend refused it: {str(error)!r}",
        }
    if ours == theirs:
        return {"result": "same", "count": len(ours)}
    position, cause = first_difference(ours, theirs), likely_cause(probe, ours, theirs, vocabulary)
    sides = {
        side: {"count": len(ids), "tokens": context(ids, position, vocabulary)}
        for side, ids in (("tokend", ours), ("engine", theirs))
    }
    return {"result": "different", "cause": cause, "reason": CAUSES[cause], "position": position, **sides}


def _encode(client: Client, probe: Probe) -> list[int]:
    if probe.is_chat:
        return client.render(probe.request, probe.api).ids
    return client.encode(probe.request["prompt"]).ids


def _describe(finding: Finding) -> str:
    if "position" not in finding:
        return f"{finding['name']}: {finding['result']}, {finding['reason']}\n"
    position = finding["position"]
    lines = [f"{finding['name']}: first difference at token {position}"]
    for side in ("tokend", "engine"):
        count, tokens = finding[side]["count"], finding[side]["tokens"]
        words = [_word(token, token["position"] == position) for token in tokens]
        lines.append(f"  {side} ({count} ids): {' '.join(words)}{' [end]' if position == count else ''}")
    return "\n".join([*lines, f"  likely cause: {finding['cause']}: {finding['reason']}\n"])


def _word(token: dict[str, Any], differs: bool) -> str:
    # repr makes white space visible, and keeps control characters from the terminal.
    word = f"{token['id']}:{'?' if token['text'] is None else repr(token['text'])}"
    return f"[{word}]" if differs else word
