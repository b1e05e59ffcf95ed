"""A request as a job, and the jobs that go to the engine together."""

import asyncio
import logging
from collections.abc import Callable, Hashable, Sequence
from time import monotonic
from typing import Any, Generic, Protocol, TypeVar

from tokend.errors import RequestError

logger = logging.getLogger(__name__)

Result = TypeVar("Result")


class Operation(Protocol[Result]):
    """One kind of work on one model."""

    # How long a byte takes, relative to the kernel; infinite if there is no telling.
    slowness: float

    def run(self, items: list[Any], options: Any, threads: int) -> Sequence[Result]:
        """A result for each item, on any thread."""

    def record(self, items: list[Any], results: Sequence[Result]) -> None:
        """Updates the metrics, on the event loop."""


Kind = tuple[Operation[Result], Hashable]


class Job(asyncio.Future[Sequence[Result]], Generic[Result]):
    """A request's place in a queue, and then its results. Cancelling it gives up the place."""

    __slots__ = ("deadline", "items", "kind", "queued_at", "size", "withdraw")

    # The operation and its options. Jobs of one kind can share an engine call.
    kind: Kind[Result]
    items: Sequence[Any]
    size: int
    deadline: float
    queued_at: float
    withdraw: Callable[["Job[Result]"], None]

    def cancel(self, msg: Any = None) -> bool:
        self.withdraw(self)
        return super().cancel(msg)


class Batch:
    """Only `run` may happen off the event loop."""

    __slots__ = ("_items", "_jobs", "_results", "cost", "count", "size")

    def __init__(self) -> None:
        self._jobs: dict[Kind[Any], list[Job[Any]]] = {}
        self._items: list[list[Any]] = []
        self._results: list[Sequence[Any]] = []
        self.count = self.size = 0
        # In bytes of the kernel's work.
        self.cost = 0.0

    def add(self, job: Job[Any]) -> None:
        self._jobs.setdefault(job.kind, []).append(job)
        self.count += 1
        self.size += job.size
        self.cost += job.size * job.kind[0].slowness

    def run(self, threads: int) -> float:
        """Gives the seconds that it took, and never raises."""
        started = monotonic()
        for kind, jobs in self._jobs.items():
            self._items.append(items := [item for job in jobs for item in job.items])
            self._results.append(_results(kind, items, threads))
        return monotonic() - started

    def answer(self) -> None:
        for (kind, jobs), items, results in zip(self._jobs.items(), self._items, self._results, strict=True):
            start = 0
            for job in jobs:
                end = start + len(job.items)
                if not job.done():
                    job.set_result(results[start:end])
                start = end
            kind[0].record(items, results)


def _results(kind: Kind[Any], items: list[Any], threads: int) -> Sequence[Any]:
    operation, options = kind
    try:
        return operation.run(items, options, threads)
    except BaseException:  # A panic in the library is no Exception, and a lane must outlive it.
        if len(items) == 1:
            logger.exception("the engine failed")
            return [RequestError("the engine failed on this input, which is a fault in tokend; see its log")]
    # Whatever broke, only the item that broke it should fail.
    return [_results(kind, [item], 1)[0] for item in items]
