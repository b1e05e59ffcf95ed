"""A request as a job, and the jobs that go to the backend together."""

import logging
from collections.abc import Callable, Generator, Hashable, Sequence
from time import monotonic
from typing import Any, Generic, Protocol, TypeVar

from tokend.errors import RequestError, TooSlow

logger = logging.getLogger(__name__)

Result = TypeVar("Result")

# As `threads`: the work is on the event loop, and raises TooSlow if it turns out not to be brief.
ON_LOOP = 0


class Operation(Protocol[Result]):
    """One kind of work on one model."""

    # How long a byte takes, relative to the kernel; infinite if there is no telling.
    cost_per_byte: float
    # The same on the event loop, where work with no telling may be tried under a tight limit: see ON_LOOP.
    inline_cost_per_byte: float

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
        # Takes it out of its queue, if it is in one.
        self.withdraw: Callable[[Job[Result]], None] | None = None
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
        if self.withdraw is not None:
            self.withdraw(self)


class Batch:
    """Only `run` may happen off the event loop."""

    __slots__ = ("_outcomes", "count", "jobs", "memory", "seconds", "size", "started")

    # Set by `run`.
    started: float
    seconds: float

    def __init__(self, jobs: list[Job[Any]]) -> None:
        self.jobs, self.count = jobs, len(jobs)
        # Of the jobs that come through `add`.
        self.size = self.memory = 0
        self._outcomes: list[tuple[Kind[Any], list[Job[Any]], list[Any], Sequence[Any]]] = []

    def add(self, job: Job[Any]) -> None:
        self.jobs.append(job)
        self.count += 1
        self.size += job.size
        self.memory += job.memory

    def run(self, threads: int) -> None:
        """Raises nothing but TooSlow, and that only ON_LOOP."""
        self.started = started = monotonic()
        by_kind: dict[Kind[Any], list[Job[Any]]] = {}
        last: Kind[Any] | None = None
        for job in self.jobs:
            if job.kind != last:  # Neighbours are mostly alike, and comparing is cheaper than hashing.
                alike = by_kind.setdefault(last := job.kind, [])
            alike.append(job)
        for kind, jobs in by_kind.items():
            items = [item for job in jobs for item in job.items]
            self._outcomes.append((kind, jobs, items, _results(kind, items, threads)))
        self.seconds = monotonic() - started

    def answer(self) -> None:
        for kind, jobs, items, results in self._outcomes:
            kind[0].record(items, results)
            start = 0
            for job in jobs:
                job.finish(results[start : (start := start + len(job.items))], self)


def _results(kind: Kind[Any], items: list[Any], threads: int) -> Sequence[Any]:
    operation, options = kind
    try:
        return operation.run(items, options, threads)
    except TooSlow:
        raise
    except BaseException:  # A panic in the library is no Exception, and a lane must outlive it.
        if len(items) == 1:
            logger.exception("the backend failed")
            return [RequestError("the backend failed on this input, which is a fault in tokend; see its log")]
    # Whatever broke, only the item that broke it should fail.
    return [_results(kind, [item], min(threads, 1))[0] for item in items]
