"""Prints all of a scenario's figures, and keeps one row for it in a Markdown page."""

import datetime
import os
import platform
import re
from dataclasses import replace
from operator import attrgetter
from pathlib import Path

import psutil

from loadtest.faults.scenarios import SCENARIOS
from loadtest.faults.trial import Figure, Trial

START, END = "<!-- figures: written by `make soak` -->", "<!-- end of figures -->"
_HEADER = ["| Scenario | Measured |", "|---|---|"]


def details(name: str, trial: Trial) -> str:
    rows = [
        f"| {_cell(figure.name)} | {_cell(figure.value)} | {figure.criterion} | "
        f"{('pass' if figure.passed else '**FAIL**') if figure.criterion else ''} |"
        for figure in trial.figures
    ]
    form = f"long form at scale {trial.scale:g}" if trial.long else "short form"
    title = f"### {name}: {form}, on {', '.join(sorted(trial.models))}"
    return "\n".join(
        [
            title,
            "",
            SCENARIOS[name].fault,
            "",
            "| Figure | Measured | Criterion | |",
            "|---|---|---|---|",
            *rows,
        ]
    )


def row(name: str, trial: Trial) -> str:
    """The highest of the figures that failed, or else of the scenario's headline figures."""
    if failed := trial.failures:
        worst = max(failed, key=attrgetter("amount"))
        shown = f"**FAIL** on {len(failed)}, such as {worst.name}: {worst.value} ({worst.criterion})"
    else:
        worst = max(headlines(name, trial), key=attrgetter("amount"))
        shown = f"{worst.name}: {worst.value}"
    return f"| `{name}` | {_cell(shown)} |"


def headlines(name: str, trial: Trial) -> list[Figure]:
    matches = [(figure, re.search(SCENARIOS[name].headline, figure.name, re.I)) for figure in trial.figures]
    return [replace(figure, name=found[0][0].upper() + found[0][1:]) for figure, found in matches if found]


def merge(page: Path, name: str, new_row: str) -> None:
    """The rows of other scenarios stay as they are."""
    content = page.read_text(encoding="utf-8") if page.exists() else ""
    if START not in content:
        content += f"{START}\n{END}\n"
    before, _, rest = content.partition(START)
    table, _, after = rest.partition(END)
    rows = {match[1]: match[0] for match in re.finditer(r"(?m)^\| `(\S+)` \|.*", table)} | {name: new_row}
    lines = [*_HEADER, *(rows[scenario] for scenario in SCENARIOS if scenario in rows)]
    page.write_text(
        "\n\n".join([before + START, "\n".join(lines), _setting(), END + after]), encoding="utf-8"
    )


def _cell(text: str) -> str:
    return " ".join(text.split()).replace("|", "\\|")


def _setting() -> str:
    [cpu, *_] = [*re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()), platform.machine()]
    return (
        f"{len(os.sched_getaffinity(0))} cores of {cpu}, {psutil.virtual_memory().total / 2**30:.0f} GiB, "
        f"Python {platform.python_version()}, {datetime.date.today()}."
    )
