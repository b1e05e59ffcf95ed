"""Runs the sections, and writes docs/performance.md once there is a result for each."""

import importlib
import time
import traceback
from pathlib import Path

import click

from loadtest.bench import report
from loadtest.bench.lab import ROOT, WORK, Lab, setting
from loadtest.bench.models import HUB

# Modules of `sections`, in the page's order. Each has `measure(lab)`, which gives its Markdown.
_SECTIONS = (
    "short_calls",
    "latency",
    "agents",
    "vllm_chat",
    "images",
    "plugin",
    "frontend",
    "throughput",
    "load",
    "streaming",
    "datasets",
    "backends",
    "footprint",
)


@click.command(context_settings={"show_default": True})
@click.option(
    "--models",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    envvar="TOKEND_TEST_TOKENIZERS",
    show_envvar=True,
    help=f"A folder with a folder for any of {', '.join(HUB)}. The others come from the Hub.",
)
@click.option("--gemma", help="A Hub id or a folder for Gemma 3.")
@click.option("--qwen", help="A Hub id or a folder for Qwen 3.")
@click.option("--only", type=click.Choice(_SECTIONS), multiple=True, help="Rerun only this section.")
@click.option("--quick", is_flag=True, help="A smoke test: small sizes, and nothing is saved.")
def main(
    models: Path | None, gemma: str | None, qwen: str | None, only: tuple[str, ...], quick: bool
) -> None:
    """Benchmark tokend beside its peers. Run it on a quiet machine."""
    local = {name: str(models / name) for name in HUB if models and (models / name).is_dir()}
    named = {name: source for name, source in (("gemma3", gemma), ("qwen3", qwen)) if source}
    lab = Lab(HUB | local | named, quick)
    saved = {name: WORK / f"{name}.md" for name in _SECTIONS}
    failed = []
    for name in only or _SECTIONS:
        click.echo(f"Measuring {name}...", err=True)
        started = time.monotonic()
        if not quick:
            saved[name].unlink(missing_ok=True)
        try:
            markdown = importlib.import_module(f"loadtest.bench.sections.{name}").measure(lab)
        except (Exception, SystemExit):
            traceback.print_exc()
            failed.append(name)
            continue
        click.echo(markdown)
        click.echo(f"Measured {name} in {time.monotonic() - started:.0f} s", err=True)
        if not quick:
            saved[name].write_text(markdown)
    if failed:
        again = " ".join(f"--only {name}" for name in failed)
        raise click.ClickException(f"some sections failed; the others stand, so run again with {again}")
    if not quick and all(path.exists() for path in saved.values()):
        sections = [*(path.read_text() for path in saved.values()), setting()]
        (ROOT / "docs" / "performance.md").write_text(report.page(sections))
        click.echo("Wrote docs/performance.md", err=True)


if __name__ == "__main__":
    main()
