"""Rewrites the docs' tables of flags and metrics from the code. With --check, only compares.

A table follows a comment that names it, such as `<!-- flags: Limits -->`.
"""

import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import click
from prometheus_client.parser import text_string_to_metric_families

from harness.server import Server
from tokend.cli.option_types import Size
from tokend.cli.serve_flags import GROUPS

DOCS = Path(__file__).parent.parent / "docs"


def table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    def line(cells: Sequence[str]) -> str:
        return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |\n"

    return line(headings) + "|---" * len(headings) + "|\n" + "".join(map(line, rows))


def markdown(help_text: str) -> str:
    """Sets flags and variables as code."""
    return re.sub(r"--[a-z][a-z-]+|\b[A-Z]+(?:_[A-Z]+)+\b", r"`\g<0>`", help_text)


def flag_row(option: click.Option) -> list[str]:
    usage = (option.secondary_opts or option.opts)[0]
    if isinstance(option.type, click.Choice):
        usage += " " + "|".join(option.type.choices)
    elif isinstance(option.type, click.Path):
        usage += " FILE"
    elif option.metavar not in (None, "N", "SIZE"):
        usage += f" {option.metavar}"
    return [f"`{usage}`", default_of(option), markdown(option.help or "")]


def default_of(option: click.Option) -> str:
    default = option.to_info_dict()["default"]
    if isinstance(option.show_default, str):
        return option.show_default
    if option.is_flag:
        return "on" if default and not option.secondary_opts else "off"
    if isinstance(option.type, Size):
        for unit, shift in (("GiB", 30), ("MiB", 20), ("KiB", 10)):
            if default and not default % (1 << shift):
                return f"{default >> shift} {unit}"
    if isinstance(default, int | float):
        return f"{default:,}".removesuffix(".0")
    return ", ".join(f"`{each}`" for each in (default if option.multiple else [default]) or () if each)


def metric_rows() -> Iterable[list[str]]:
    """What a real server exposes, once a request has given the latency histogram a series."""
    with Server() as server, server.client() as client:
        client.encode("Hello")
        exposition = server.get("/metrics")[1]
    for family in text_string_to_metric_families(exposition):
        name = family.name + ("_total" if family.type == "counter" else "")
        labels = ", ".join(f"`{label}`" for label in family.samples[0].labels if label != "le")
        yield [f"`{name}`", family.type, labels, markdown(family.documentation)]


def with_tables(page: Path, tables: Mapping[str, str]) -> str:
    text = page.read_text(encoding="utf-8")
    for name in re.findall(r"^<!-- (.*) -->$", text, re.MULTILINE):
        if name not in tables:
            sys.exit(f"docs/{page.name} asks for the table '{name}', which the code lacks; remove it")
    for name, content in tables.items():
        marker = f"<!-- {name} -->\n"
        before, found, after = text.partition(marker)
        if not found:
            sys.exit(f"docs/{page.name} has no place for a table; add the line {marker}")
        text = before + marker + content + re.sub(r"\A(\|.*\n)*", "", after)
    return text


if __name__ == "__main__":
    pages = {
        DOCS / "configuration.md": {
            f"flags: {heading}": table(["Flag", "Default", "Meaning"], map(flag_row, options))
            for heading, options in GROUPS.items()
        },
        DOCS / "metrics.md": {"metrics": table(["Metric", "Type", "Labels", "Meaning"], metric_rows())},
    }
    for page, tables in pages.items():
        text = with_tables(page, tables)
        if "--check" not in sys.argv:
            page.write_text(text, encoding="utf-8")
        elif text != page.read_text(encoding="utf-8"):
            sys.exit(
                f"a table in docs/{page.name} is out of date; edit the code's help, and run `make tables`"
            )
