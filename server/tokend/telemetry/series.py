"""Prometheus series in memory shared across workers.

prometheus-client's own multiprocess mode keeps files for every process that ever lived, and costs
microseconds an update. Here every label value is known before the first fork, so each series is a
fixed cell in a table with the same rows as the worker table. A new process carries on in a dead
one's row, so counters never go down and nothing grows. Only a process's main thread writes.
"""

from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, product
from typing import Literal, Protocol

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric

from tokend.telemetry.shared_table import shared_rows


class Workers(Protocol):
    """Which row each process writes."""

    workers: int
    rows: int

    def own_row(self, worker: int) -> int: ...

    def rows_of(self, worker: int) -> tuple[int, int]: ...

    def warm_workers(self) -> list[int]: ...


class Series:
    """One process's share of a counter or gauge, or of a histogram's buckets and then its sum."""

    __slots__ = ("_bounds", "_cells")

    def __init__(self, cells: "memoryview[float]", bounds: Sequence[float]) -> None:
        self._cells = cells
        self._bounds = bounds

    def add(self, amount: float = 1.0) -> None:
        self._cells[0] += amount

    def set(self, value: float) -> None:
        self._cells[0] = value

    def observe(self, value: float) -> None:
        cells = self._cells
        cells[bisect_left(self._bounds, value)] += 1.0
        cells[-1] += value

    def observe_all(self, values: Sequence[float]) -> None:
        cells, bounds = self._cells, self._bounds
        for value in values:
            cells[bisect_left(bounds, value)] += 1.0
        cells[-1] += sum(values)


@dataclass
class Family:
    kind: Literal["counter", "gauge", "histogram"]
    name: str
    description: str
    labels: Mapping[str, Sequence[str]] = field(default_factory=dict)
    bounds: Sequence[float] = ()

    def allocate(self, worker_table: Workers) -> None:
        self._worker_table = worker_table
        self._width = len(self.bounds) + 2 if self.kind == "histogram" else 1
        self._starts = {values: n * self._width for n, values in enumerate(product(*self.labels.values()))}
        self._rows = shared_rows(worker_table.rows, len(self._starts) * self._width)

    def series(self, worker: int, *label_values: str) -> Series:
        """For the worker's own process."""
        return self.series_in_row(self._worker_table.own_row(worker), *label_values)

    def series_in_row(self, row: int, *label_values: str) -> Series:
        start = self._starts[label_values]
        return Series(self._rows[row][start : start + self._width], self.bounds)

    def worker_total(self, worker: int) -> float:
        return sum(sum(self._rows[row]) for row in self._worker_table.rows_of(worker))

    def clear_row(self, row: int) -> None:
        for column in range(len(self._rows[row])):
            self._rows[row][column] = 0.0

    def collect(self) -> Metric:
        if self.kind == "histogram":
            histogram = HistogramMetricFamily(self.name, self.description, labels=list(self.labels))
            edges = [*(str(float(bound)) for bound in self.bounds), "+Inf"]
            for values, (*counts, total) in self._totals():
                # Most pairs of method and model are never used, and each would take 20 lines.
                if any(counts) or "method" not in self.labels:
                    histogram.add_metric(values, list(zip(edges, accumulate(counts), strict=True)), total)
            return histogram
        kind = CounterMetricFamily if self.kind == "counter" else GaugeMetricFamily
        metric = kind(self.name, self.description, labels=list(self.labels))
        for values, [total] in self._totals():
            metric.add_metric(values, total)
        return metric

    def _totals(self) -> Iterator[tuple[tuple[str, ...], list[float]]]:
        totals = [sum(column) for column in zip(*self._rows, strict=True)]
        for values, start in self._starts.items():
            yield values, totals[start : start + self._width]
