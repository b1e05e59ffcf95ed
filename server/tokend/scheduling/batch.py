"""A request as a job, and the jobs that go to the backend together."""

import logging
from collections.abc import Callable, Generator, Hashable, Sequence
from time import monotonic
from typing import Any, Generic, Protocol, TypeVar

from tokend.errors import RequestError

logger = logging.getLogger(__name__)

Result = TypeVar("Result")


class Operation(Protocol[Result]):
    """One kind of work on one model."""

    # How long a byte takes, relative to the kernel; infinite if there is no telling.
    cost_per_byte: float

    def memory(self, size: int, options: Any) -> int:
        """The most working memory that `size` bytes of items can take."""

    def run(self, items: list[Any], options: Any, threads: int) -> Sequence[Result]:
        """A result for each item, on any thread."""

    def record(self, items: list[Any], results: Sequence[Result]) -> None:
        """Updates the metrics, on the event loop."""


Kind = tuple[Operation[Result], Hashable]


class Job(Generic[Result]):
    """A request's place in a queue, and then its results.

    A call's handler awaits it, and resumes the moment that it is done, where a future would take a turn of
    the loop. Cancelling it gives up the place.
    """

    __slots__ = (
        "_on_done", "caller", "deadline", "items", "kind", "memory", "outcome", "queued_at", "size",
        "withdraw",
    )  # fmt: skip

    withdraw: Callable[["Job[Result]"], None]

    def __init__(
        self, kind: Kind[Result], items: Sequence[Any], size: int, caller: Hashable, deadline: float
    ) -> None:
        # The operation and its options. Jobs of one kind can share a backend call.
        self.kind = kind
        self.items = items
        self.size = size
        self.caller = caller
        self.deadline = deadline
        self.queued_at = monotonic()
        self.memory = 0
        self.outcome: Sequence[Result] | RequestError | None = None
        self._on_done: Callable[[Job[Result]], None] | None = None

    def __await__(self) -> Generator["Job[Result]", None, Sequence[Result]]:
        while self.outcome is None:
            yield self
        outcome, self.outcome = self.outcome, None
        if isinstance(outcome, RequestError):
            raise outcome
        return outcome

    def add_done_callback(self, on_done: Callable[["Job[Result]"], None]) -> None:
        self._on_done = on_done

    def finish(self, outcome: Sequence[Result] | RequestError, batch: "Batch | None" = None) -> None:
        """`batch` is the one that ran it, which a traced job takes its times from."""
        self.outcome, on_done, self._on_done = outcome, self._on_done, None
        if on_done is not None:
            on_done(self)

    def cancel(self) -> None:
        self._on_done = None
        self.withdraw(self)


class Batch:
    """Only `run` may happen off the event loop."""

    __slots__ = ("_items", "_jobs", "_results", "cost", "count", "memory", "seconds", "size", "started")

    # Set by `run`.
    started: float
    seconds: float

    def __init__(self) -> None:
        self._jobs: dict[Kind[Any], list[Job[Any]]] = {}
        self._items: list[list[Any]] = []
        self._results: list[Sequence[Any]] = []
        self.count = self.size = self.memory = 0
        # In bytes of the kernel's work.
        self.cost = 0.0

    def add(self, job: Job[Any]) -> None:
        self._jobs.setdefault(job.kind, []).append(job)
        self.count += 1
        self.size += job.size
        self.memory += job.memory
        self.cost += job.size * job.kind[0].cost_per_byte

    def run(self, threads: int) -> float:
        """Gives the seconds that it took, and never raises."""
        self.started = started = monotonic()
        for kind, jobs in self._jobs.items():
            self._items.append(items := [item for job in jobs for item in job.items])
            self._results.append(_results(kind, items, threads))
        self.seconds = seconds = monotonic() - started
        return seconds

    def answer(self) -> None:
        for (kind, jobs), items, results in zip(self._jobs.items(), self._items, self._results, strict=True):
            kind[0].record(items, results)
            start = 0
            for job in jobs:
                end = start + len(job.items)
                job.finish(results[start:end], self)
                start = end


def _results(kind: Kind[Any], items: list[Any], threads: int) -> Sequence[Any]:
    operation, options = kind
    try:
        return operation.run(items, options, threads)
    except BaseException:  # A panic in the library is no Exception, and a lane must outlive it.
        if len(items) == 1:
            logger.exception("the backend failed")
            return [RequestError("the backend failed on this input, which is a fault in tokend; see its log")]
    # Whatever broke, only the item that broke it should fail.
    return [_results(kind, [item], 1)[0] for item in items]
