"""One run of one scenario: its settings, and the figures by which it passes or fails."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from loadtest.bench.models import HUB
from loadtest.cases import Cases

MIB = 1 << 20
SLOW_SOURCE = "google-t5/t5-small"
BYTE_LEVEL_SOURCE = "HuggingFaceTB/SmolLM2-135M-Instruct"
UNIGRAM_SOURCE = "FacebookAI/xlm-roberta-base"

cases_for = functools.cache(Cases)


@dataclass(frozen=True)
class Figure:
    name: str
    value: str
    criterion: str = ""
    passed: bool = True
    amount: float = 0


@dataclass
class Trial:
    # The short form judges correctness, and counts of calls and bytes. The long form judges time too.
    long: bool = False
    source: str = "demo"
    slow_source: str = SLOW_SOURCE
    # Multiplies the durations and counts of the long form.
    scale: float = 1.0
    soak_minutes: float = 20.0
    byte_level_source: str = BYTE_LEVEL_SOURCE
    unigram_source: str = UNIGRAM_SOURCE
    # A folder that has the real models by name. Without it they come from the Hub.
    real_models: Path | None = None
    # Matches the names of the dimensions that `stalls` grows.
    dimensions: str = ""
    figures: list[Figure] = field(default_factory=list)
    models: set[str] = field(default_factory=set)

    @property
    def failures(self) -> list[Figure]:
        return [figure for figure in self.figures if not figure.passed]

    def cases(self, source: str) -> Cases:
        cases = cases_for(source)
        self.models.add(cases.model.name)
        return cases

    def real_model(self, name: str) -> str:
        """As an argument of `tokend serve`."""
        self.models.add(name)
        return f"{name}={self.real_models / name if self.real_models else HUB[name]}"

    def amount(self, short: int, long: int) -> int:
        return max(short, round(long * self.scale)) if self.long else short

    def note(self, name: str, value: float, unit: str = "") -> None:
        self.figures.append(Figure(name, _show(value, unit), amount=value))

    def require(self, name: str, holds: bool, otherwise: str = "") -> None:
        self.figures.append(Figure(name, "yes" if holds else f"no {otherwise}".strip(), "yes", holds))

    def count(
        self, name: str, value: float, unit: str = "", *, least: float = -math.inf, most: float = math.inf
    ) -> None:
        """A figure that holds on any machine, however busy."""
        bounds = [f"≥ {_show(least, unit)}"] * (least > -math.inf)
        bounds += [f"≤ {_show(most, unit)}" if most else "0"] * (most < math.inf)
        criterion = _show(most, unit) if least == most else ", ".join(bounds)
        self.figures.append(Figure(name, _show(value, unit), criterion, least <= value <= most, value))

    def measure(
        self, name: str, value: float, unit: str, *, least: float = -math.inf, most: float = math.inf
    ) -> None:
        """A time, or the memory of this process, which pytest may share. Only the long form judges it."""
        if self.long:
            self.count(name, value, unit, least=least, most=most)
        else:
            self.note(name, value, unit)


def percentile(values: Sequence[float], share: float) -> float:
    """Of no values it is NaN, which meets no criterion."""
    return sorted(values)[math.ceil(share * len(values)) - 1] if values else math.nan


def _show(value: float, unit: str) -> str:
    number = f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
    return f"{number}{unit}" if unit in ("", "%", "x", "/s") else f"{number} {unit}"
