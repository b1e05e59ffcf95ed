"""The report's figures, in one style."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullFormatter

from loadtest.bench.report import number

_OURS = "#d1401f"
_OTHERS = {
    "plain sidecar": "#6b6b6b",
    "vllm-rs render": "#1f6fb4",
    "vllm launch render": "#1f6fb4",
    "tokenizers 0.23": "#b08a00",
    "tokenizers 1.0": "#2b8a57",
    "fastokens": "#8a5fbf",
    "gigatoken": "#149aa3",
}
_PLAIN_NUMBERS = FuncFormatter(lambda value, _: number(value))


@contextmanager
def panels(path: Path, titles: Sequence[str], height: float = 4.2) -> Iterator[list[Any]]:
    figure = Figure(figsize=(9, height), dpi=110, layout="constrained")
    axes = list(figure.subplots(1, len(titles), squeeze=False, sharey=True)[0])
    for panel, title in zip(axes, titles, strict=True):
        panel.set_title(title, loc="left", fontsize=11)
        panel.spines[["top", "right"]].set_visible(False)
        panel.set_axisbelow(True)
    yield axes
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path)


def log_lines(panel: Any, lines: Mapping[str, Mapping[Any, float]], dashed: Sequence[str] = ()) -> None:
    for name, points in lines.items():
        style = {"color": _OTHERS.get(name, _OURS), "linewidth": 1.4 if name in _OTHERS else 2.6}
        panel.loglog(
            points.keys(), points.values(), "--" if name in dashed else "o-", label=name, ms=4, **style
        )
    panel.grid(color="#e6e6e6")
    for axis in (panel.xaxis, panel.yaxis):
        axis.set_major_formatter(_PLAIN_NUMBERS)
        axis.set_minor_formatter(NullFormatter())


def dots(panel: Any, sizes: Sequence[float], seconds: Mapping[str, Sequence[float]]) -> None:
    for name, values in seconds.items():
        panel.scatter(
            sizes, [1000 * each for each in values], s=9, color=_OTHERS.get(name, _OURS), label=name
        )
    panel.grid(color="#e6e6e6")
