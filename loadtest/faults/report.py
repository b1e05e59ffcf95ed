"""Writes each scenario's figures into a Markdown page, leaving those of other scenarios as they are."""

import datetime
import os
import platform
import re
from importlib.metadata import version
from pathlib import Path

import psutil

from loadtest.faults.scenarios import SCENARIOS
from loadtest.faults.trial import Trial

START, END = "<!-- figures: written by `make soak` -->", "<!-- end of figures -->"


def section(name: str, trial: Trial) -> str:
    rows = [
        f"| {_cell(figure.name)} | {_cell(figure.value)} | {figure.criterion} | "
        f"{('pass' if figure.passed else '**FAIL**') if figure.criterion else ''} |"
        for figure in trial.figures
    ]
    form = f"Long form{f' at scale {trial.scale:g}' * (trial.scale != 1)}" if trial.long else "Short form"
    setting = f"{form}, tokenizer `{', '.join(sorted(trial.models))}`, {datetime.date.today()}. {_machine()}"
    table = ["| Figure | Measured | Criterion | |", "|---|---|---|---|", *rows]
    return "\n".join([f"### {name}", "", SCENARIOS[name].__doc__ or "", "", *table, "", setting])


def merge(page: Path, name: str, text: str) -> None:
    content = page.read_text(encoding="utf-8") if page.exists() else ""
    if START not in content:
        content += f"{START}\n{END}\n"
    before, _, rest = content.partition(START)
    figures, _, after = rest.partition(END)
    sections = {
        match[1]: match[0].strip() for match in re.finditer(r"(?ms)^### (\S+).*?(?=^### |\Z)", figures)
    }
    sections[name] = text
    ordered = [sections[scenario] for scenario in SCENARIOS if scenario in sections]
    page.write_text("\n\n".join([before + START, *ordered, END + after]), encoding="utf-8")


def _cell(text: str) -> str:
    return " ".join(text.split()).replace("|", "\\|")


def _machine() -> str:
    [cpu, *_] = [*re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()), platform.machine()]
    return (
        f"{len(os.sched_getaffinity(0))} cores of {cpu}, {psutil.virtual_memory().total / 2**30:.0f} GiB, "
        f"Python {platform.python_version()}, grpcio {version('grpcio')}, tokenizers {version('tokenizers')}."
    )
