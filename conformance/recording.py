"""vLLM's answers to a suite, as a short hash each, for the tests to replay with no vLLM."""

import textwrap
from collections.abc import Sequence
from pathlib import Path

from conformance.answers import Answer, digest
from conformance.cases import Case

REFUSED = "-"
_FOLDER = Path(__file__).parent / "recordings"


def summary(answer: Answer) -> str:
    return REFUSED if isinstance(answer, str) else digest(answer)[:8]


def write(name: str, cases: Sequence[Case], answers: Sequence[Answer]) -> None:
    lines = textwrap.wrap(" ".join(map(summary, answers)), 110)
    (_FOLDER / f"{name}.txt").write_text("\n".join([digest(cases), *lines, ""]))


def read(name: str, cases: Sequence[Case]) -> list[str]:
    """A summary for each case."""
    of_cases, *summaries = (_FOLDER / f"{name}.txt").read_text().split()
    if of_cases != digest(cases):
        raise ValueError(f'the cases have changed; run: make conformance ARGS="{name} --record"')
    return summaries
