"""`python -m loadtest.faults [SCENARIO...]`"""

import time
import traceback
from pathlib import Path
from typing import Any

import click

from loadtest.faults import report
from loadtest.faults.scenarios import ISOLATION, SCENARIOS
from loadtest.faults.trial import BYTE_LEVEL_SOURCE, SLOW_SOURCE, UNIGRAM_SOURCE, Trial
from tokend.errors import StartupError

_PAGE = Path(__file__).parents[2] / "docs" / "reliability.md"
_POSITIVE = click.FloatRange(0, min_open=True)


@click.command(
    context_settings={"help_option_names": ["-h", "--help"], "show_default": True},
    epilog=f"Scenarios: {', '.join(SCENARIOS)}. `isolation` stands for those up to {[*ISOLATION][-1]}.",
)
@click.argument("names", metavar="[SCENARIO]...", nargs=-1, type=click.Choice([*SCENARIOS, "isolation"]))
@click.option(
    "--skip", metavar="SCENARIO", multiple=True, type=click.Choice(list(SCENARIOS)), help="Repeatable."
)
@click.option("--source", default="demo", help="The tokenizer to serve. It needs a chat template.")
@click.option("--slow-source", default=SLOW_SOURCE, help="For the scenarios that keep the backend busy.")
@click.option("--byte-level-source", default=BYTE_LEVEL_SOURCE, help="For `fair-share` and `memory-limit`.")
@click.option("--unigram-source", default=UNIGRAM_SOURCE, help="For `memory-limit`.")
@click.option(
    "--models",
    "real_models",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="A folder that has gemma4, gptoss and qwen3vl. [default: the Hub]",
)
@click.option("--dimensions", default="", metavar="REGEX", help="Narrows `stalls` to these.")
@click.option("--short", is_flag=True, help="The form that CI runs, which does not judge time.")
@click.option("--scale", default=1.0, type=_POSITIVE, help="Multiplies durations and counts.")
@click.option("--soak-minutes", default=20.0, type=_POSITIVE, help="The duration of `soak`.")
@click.option(
    "--report",
    "page",
    type=click.Path(dir_okay=False, path_type=Path),
    help="The page for the figures. [default: docs/reliability.md, unless the run is shortened]",
)
def main(
    names: tuple[str, ...], skip: tuple[str, ...], short: bool, page: Path | None, **settings: Any
) -> None:
    """Runs the fault suite against servers of its own, and exits with 1 if a criterion is missed."""
    page = page or (None if short or settings["scale"] != 1 or settings["dimensions"] else _PAGE)
    failed = []
    chosen = [each for name in names for each in (ISOLATION if name == "isolation" else [name])]
    for name in [name for name in chosen or SCENARIOS if name not in skip]:
        trial = Trial(long=not short, **settings)
        started = time.monotonic()
        click.echo(f"Running {name}...", err=True)
        try:
            SCENARIOS[name].run(trial)
        except StartupError as error:
            raise click.ClickException(str(error)) from None
        except Exception as error:
            traceback.print_exc()
            trial.require("Ran to its end", False, f"({type(error).__name__})")
        click.echo(f"{report.details(name, trial)}\n")
        click.echo(f"{name} took {time.monotonic() - started:.0f} s.", err=True)
        if page:
            report.merge(page, name, report.row(name, trial))
        if trial.failures:
            failed.append(name)
    if failed:
        raise click.ClickException(f"these scenarios missed a criterion: {', '.join(failed)}")


main()
