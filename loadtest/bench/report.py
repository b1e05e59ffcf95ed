"""What a section hands back, and the page that is made of the sections."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field


@dataclass
class Target:
    claim: str
    # None if a peer that it needs could not run.
    value: float | None
    goal: float
    unit: str = "x"
    at_most: bool = False

    def row(self) -> list[str]:
        goal = f"{'at most' if self.at_most else 'at least'} {self.goal:g}{self.unit}"
        if self.value is None:
            return [self.claim, goal, "not measured", ""]
        is_met = self.value <= self.goal if self.at_most else self.value >= self.goal
        return [self.claim, goal, f"{number(self.value)}{self.unit}", "met" if is_met else "**missed**"]


@dataclass
class Section:
    markdown: str
    targets: list[Target] = field(default_factory=list)


def number(value: float) -> str:
    """Three figures, which is all that a shared machine gives."""
    rounded = float(f"{value:.3g}")
    return f"{rounded:,.0f}" if rounded >= 100 else f"{rounded:g}"


def ratio(above: float | None, below: float | None) -> float | None:
    return above / below if above is not None and below else None


def size_name(size: int) -> str:
    return f"{size >> 20} MB" if size >= 1 << 20 else f"{size >> 10} KB" if size >= 1 << 10 else f"{size} B"


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    cells = [[number(cell) if isinstance(cell, int | float) else str(cell) for cell in row] for row in rows]
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *cells])


def percentile(values: Sequence[float], share: float) -> float:
    return sorted(values)[min(len(values) - 1, int(share * len(values)))]


def require_same_ids(digests: Mapping[str, str]) -> None:
    if len(set(digests.values())) > 1:
        raise SystemExit(f"the contenders gave different ids, so their times mean nothing: {list(digests)}")


def page(sections: Sequence[Section], setting: str) -> str:
    targets = table(
        ["Measure", "Target", "Result", ""],
        [target.row() for section in sections for target in section.targets],
    )
    introduction = f"""# Performance

`make bench` measures all of this and writes this page; see [Reproducing](#reproducing). The model is Gemma
3 and the text is English prose that the server has not seen, unless a row says otherwise. A server has one
core, and its caller another. Within a section the contenders get the same texts, mostly in turns, and must
give the same ids. The machine is shared, so trust the ratios more than the times.

## Targets

{targets}"""
    return (
        "\n\n".join([introduction, *(section.markdown.strip() for section in sections), setting.strip()])
        + "\n"
    )
