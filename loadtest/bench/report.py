"""Formats results, and joins the sections' Markdown into a page."""

from collections.abc import Iterable, Mapping, Sequence


def number(value: float) -> str:
    """Three figures, which is all that a shared machine gives."""
    rounded = float(f"{value:.3g}")
    return f"{rounded:,.0f}" if rounded >= 100 else f"{rounded:g}"


def times(above: float, below: float) -> str:
    return f"{float(f'{above / below:.2g}'):g}x"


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


def page(sections: Iterable[str]) -> str:
    introduction = """# Performance

`make bench` writes this page. Unless it says otherwise, the model is Gemma 4, the text is English prose that
the server has not seen, and figures are medians. A server has one core, and its caller another. Contenders
get the same texts in turns, and must give the same ids. The machine is shared, so trust the ratios more
than the times."""
    return "\n\n".join(part.strip() for part in (introduction, *sections)) + "\n"
