"""Runs the sections, and writes docs/performance.md once there is a result for each."""

import click
import msgspec

from loadtest.bench import report
from loadtest.bench.lab import ROOT, WORK, Lab
from loadtest.bench.sections import chat, engines, footprint, frontend, latency, load, streaming, throughput
from tokend.errors import StartupError

_SECTIONS = {
    module.__name__.rpartition(".")[2]: module.measure
    for module in (frontend, latency, engines, chat, streaming, load, throughput, footprint)
}


@click.command(context_settings={"show_default": True})
@click.option("--gemma", default="google/gemma-3-1b-it", help="A Hub id or a folder.")
@click.option("--qwen", default="Qwen/Qwen3-0.6B", help="A Hub id or a folder.")
@click.option("--only", type=click.Choice(list(_SECTIONS)), multiple=True, help="Rerun only this section.")
def main(gemma: str, qwen: str, only: tuple[str, ...]) -> None:
    """Benchmark tokend beside its peers. Run it on a quiet machine."""
    try:
        lab = Lab(gemma, qwen, ROOT / "docs" / "images")
    except StartupError as error:
        raise click.ClickException(str(error)) from None
    saved = {name: WORK / f"{name}.json" for name in _SECTIONS}
    for name in only or _SECTIONS:
        click.echo(f"Measuring: {name}", err=True)
        section = _SECTIONS[name](lab)
        saved[name].write_bytes(msgspec.json.encode(section))
        click.echo("\n".join([section.markdown, *(" | ".join(target.row()) for target in section.targets)]))
    if all(path.exists() for path in saved.values()):
        sections = [msgspec.json.decode(path.read_bytes(), type=report.Section) for path in saved.values()]
        (ROOT / "docs" / "performance.md").write_text(report.page(sections, lab.setting()))
        click.echo("Wrote docs/performance.md", err=True)


if __name__ == "__main__":
    main()
