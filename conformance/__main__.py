"""Compares tokend with vLLM on every suite, or on those named, and shows each difference."""

import dataclasses
import json
from fnmatch import fnmatch
from itertools import groupby

import click

from conformance import engine, model_configs, recording
from conformance.answers import Answer, ask, start_tokend
from conformance.oracle import Oracle
from conformance.suites import SUITES, MissingModel, Suite, template_suites
from harness.server import Server


@click.command(help=__doc__)
@click.argument("patterns", metavar="[SUITE]...", nargs=-1)
@click.option("--record", is_flag=True, help="Rewrite the recordings that the tests replay.")
@click.option("--count", type=click.IntRange(1), help="Cases in each suite, in place of its own number.")
@click.option("--show", default=3, show_default=True, help="Differences to print for each suite.")
@click.option("--vllm", metavar="HOST:PORT", help="A vLLM that is running, set up as engine.py would.")
def main(patterns: tuple[str, ...], record: bool, count: int | None, show: int, vllm: str | None) -> None:
    if record and count:
        raise click.UsageError("a recording has the suite's own number of cases; leave out --count")
    suites = list(SUITES)
    if not patterns or any(pattern.startswith("trl") for pattern in patterns):
        suites += template_suites(engine.trl_templates())
    chosen = [suite for suite in suites if any(fnmatch(suite.name, each) for each in patterns or "*")]
    if not chosen:
        raise click.UsageError(f"choose from {', '.join(suite.name for suite in SUITES)} and 'trl-*'")
    if record and not patterns:
        model_configs.record()
    same = answered = 0
    with Oracle(vllm) as oracle:
        for _, group in groupby(chosen, lambda suite: (suite.model, suite.all_tokend_flags())):
            sharing = [dataclasses.replace(suite, count=count or suite.count) for suite in group]
            try:
                server = start_tokend(sharing)
            except MissingModel as error:
                raise click.ClickException(f"{error}; provide it, or name the other suites") from None
            with server:
                for suite in sharing:
                    matches = _compare(suite, server, oracle, show, record and suite in SUITES)
                    same, answered = same + sum(matches), answered + len(matches)
    click.echo(f"In all, {same} of {answered} are the same.")
    raise SystemExit(0 if same == answered > 0 else 1)


def _compare(suite: Suite, server: Server, oracle: Oracle, show: int, record: bool) -> list[bool]:
    """For each case that vLLM answers, whether tokend's answer is the same."""
    cases = suite.cases()
    theirs = oracle.answers(suite, cases)
    ours = list(ask(server.http, suite.name, cases, suite.fields))
    if record:
        recording.write(suite.name, cases, theirs)
    answered = [index for index, answer in enumerate(theirs) if not isinstance(answer, str)]
    matches = [ours[index] == theirs[index] for index in answered]
    for index in [index for index in answered if ours[index] != theirs[index]][:show]:
        click.echo(f"\n{suite.name}, case {index}: {cases[index].path} {json.dumps(cases[index].body)}")
        texts = [_spelled(answer[index], server, suite) for answer in (ours, theirs)]
        differing = (place for place, pair in enumerate(zip(*texts, strict=False)) if pair[0] != pair[1])
        start = max(next(differing, 0) - 80, 0)
        for side, text in zip(("tokend", "vLLM  "), texts, strict=True):
            click.echo(f"  {side} {text[start : start + 240]!r}")
    refusals = theirs.count([{"status": 400}])
    click.echo(
        f"{suite.name}: {sum(matches)} of {len(answered)} are the same"
        + (
            f", {refusals} of them refusals"
            if refusals
            else f"; vLLM refused {len(cases) - len(answered)} more"
        )
    )
    return matches


def _spelled(answer: Answer, server: Server, suite: Suite) -> str:
    """The text of the ids and then every field, so that the first difference is the most telling one."""
    if isinstance(answer, str):
        return answer
    with server.client(model=suite.name) as client:
        ids = [prompt.get("token_ids") or prompt.get("tokens") or [] for prompt in answer]
        return "".join(client.decode_batch(ids, skip_special_tokens=False)) + json.dumps(answer)


if __name__ == "__main__":
    main()
