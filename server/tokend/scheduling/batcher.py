"""Takes the requests that are waiting together to the engine together.

There are two lanes, each with its own queue and thread, so a short request never waits for a long
one. A lane runs one batch at a time, and its next batch is whatever arrived meanwhile: batches grow
with the load, and a lone request waits for nothing. All but `_run` happens on the event loop.
"""

import asyncio
import logging
import math
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from time import monotonic
from typing import Any, Generic, Protocol, TypeVar

from tokend.errors import Expired, Overloaded, RequestError
from tokend.scheduling.budget import Budget
from tokend.scheduling.lane_thread import LaneThread
from tokend.scheduling.limits import Limits, Tuning
from tokend.scheduling.metrics import Metrics
from tokend.scheduling.roster import Roster

logger = logging.getLogger(__name__)

Result = TypeVar("Result")

# What an item costs beyond its text, so that a flood of empty requests is bounded too.
ITEM_BYTES = 64
# The least work that is worth a further core.
_BYTES_PER_CORE = 128 << 10
# On a busy core, the loop and the short lane must not wait out the long lane's time slice.
_LONG_NICENESS = 5
# A lane's pace is that of its last few dozen batches. The prior keeps one slow, tiny batch from setting it.
_DECAY = 0.95
_PRIOR_BYTES = 256 << 10


class Operation(Protocol[Result]):
    """One kind of work on one model."""

    # How long a byte takes, relative to the kernel; infinite if there is no telling.
    slowness: float

    def run(self, items: list[Any], options: Any, threads: int) -> list[Result]:
        """A result for each item, on any thread."""

    def record(self, items: list[Any], results: list[Result]) -> None:
        """Updates the metrics, on the event loop."""


class Job(asyncio.Future[list[Result]], Generic[Result]):
    """A request's place in a queue, and then its results. Cancelling it gives up the place."""

    __slots__ = ("deadline", "items", "kind", "lane", "queued_at", "size")

    kind: tuple[Operation[Result], Hashable]
    items: Sequence[Any]
    size: int
    deadline: float
    queued_at: float
    lane: "Lane"

    def cancel(self, msg: Any = None) -> bool:
        self.lane.withdraw(self)
        return super().cancel(msg)


class _Group:
    """The jobs of a batch that can share one engine call."""

    __slots__ = ("items", "jobs", "operation", "options", "results")

    def __init__(self, operation: Operation[Any], options: Hashable) -> None:
        self.operation, self.options = operation, options
        self.jobs: list[Job[Any]] = []
        self.items: list[Any] = []
        self.results: list[Any] | None = None


class Batcher:
    def __init__(
        self, limits: Limits, tuning: Tuning, budget: Budget, metrics: Metrics, roster: Roster, worker: int
    ) -> None:
        self._loop = asyncio.get_running_loop()
        self._short_bytes = tuning.short_bytes
        self._short, self._long = (
            Lane(name, limits, tuning, budget, metrics, roster, worker) for name in ("short", "long")
        )

    def submit(
        self,
        operation: Operation[Result],
        options: Hashable,
        items: Sequence[Any],
        size: int,
        deadline: float = math.inf,
    ) -> Job[Result]:
        job: Job[Result] = Job(loop=self._loop)
        job.kind, job.items, job.deadline = (operation, options), items, deadline
        job.size = size = size + ITEM_BYTES * len(items)
        job.lane = self._short if size <= self._short_bytes + ITEM_BYTES else self._long
        job.lane.admit(job)
        return job

    async def run_on_every_thread(self, work: Callable[[], None]) -> None:
        work()
        for lane in (self._short, self._long):
            done = self._loop.create_future()
            lane.thread.run(work, done.set_result)
            await done


class Lane:
    def __init__(
        self,
        name: str,
        limits: Limits,
        tuning: Tuning,
        budget: Budget,
        metrics: Metrics,
        roster: Roster,
        worker: int,
    ) -> None:
        self._name, self._limits, self._tuning = name, limits, tuning
        self._roster, self._worker = roster, worker
        # Short requests are bounded by their queue alone, so that large ones cannot shut them out.
        self._take_bytes = budget.reserve if name == "long" else budget.hold
        self._release_bytes = budget.release
        self._loop = asyncio.get_running_loop()
        self.thread = LaneThread(name, _LONG_NICENESS if name == "long" else 0)
        self._waiting: OrderedDict[Job[Any], None] = OrderedDict()
        self._waiting_bytes = 0
        self._recent_seconds = self._recent_bytes = 0.0
        self._busy = False
        self._timer: asyncio.TimerHandle | None = None
        self._queued_gauge = metrics.queued_bytes.series(worker, name)
        self._queue_wait = metrics.queue_wait.series(worker, name)
        self._engine_time = metrics.engine_time.series(worker, name)
        self._batch_size = metrics.batch_size.series(worker, name)

    def admit(self, job: Job[Any]) -> None:
        job.queued_at = now = monotonic()
        # An empty queue takes any one request: otherwise a large one could never succeed.
        if self._waiting:
            if self._waiting_bytes + job.size > self._limits.max_queue_bytes:
                raise self._full(f"would pass {self._limits.max_queue_bytes} bytes", "--max-queue-bytes")
            waited = now - next(iter(self._waiting)).queued_at
            to_wait = self._waiting_bytes * self._recent_seconds / (self._recent_bytes + _PRIOR_BYTES)
            if max(waited, to_wait) * 1000 > self._limits.max_queue_ms:
                raise self._full(f"is more than {self._limits.max_queue_ms} ms behind", "--max-queue-ms")
        self._take_bytes(job.size)
        self._waiting[job] = None
        self._waiting_bytes += job.size
        self._queued_gauge.set(self._waiting_bytes)
        if not self._busy:
            self._busy = True
            self._schedule()
        elif self._timer is not None and self._waiting_bytes >= self._tuning.batch_bytes:
            self._timer.cancel()
            self._schedule()

    def withdraw(self, job: Job[Any]) -> None:
        if job in self._waiting:
            del self._waiting[job]
            self._waiting_bytes -= job.size
            self._queued_gauge.set(self._waiting_bytes)
            self._release_bytes(job.size)

    def _full(self, state: str, flag: str) -> Overloaded:
        return Overloaded(
            f"the queue of {self._name} requests {state}; "
            f"retry later, add capacity, or raise the server's {flag}"
        )

    def _schedule(self) -> None:
        if self._tuning.batch_wait_ms and self._waiting_bytes < self._tuning.batch_bytes:
            self._timer = self._loop.call_later(self._tuning.batch_wait_ms / 1000, self._start_batch)
        else:
            # Not at once: other requests that arrived in this turn of the loop are about to join.
            self._timer = None
            self._loop.call_soon(self._start_batch)

    def _start_batch(self) -> None:
        self._timer = None
        groups, size, cost = self._take_batch()
        if cost <= self._tuning.inline_bytes:
            self._finish_batch(groups, size, _run(groups, 1))
            return
        is_long = self._name == "long"
        threads = self._roster.claim_cores(self._worker, size // _BYTES_PER_CORE) if is_long else 1
        self.thread.run(partial(_run, groups, threads), partial(self._finish_batch, groups, size))

    def _take_batch(self) -> tuple[list[_Group], int, float]:
        now, waiting = monotonic(), self._waiting
        groups: dict[object, _Group] = {}
        size, cost = 0, 0.0
        while waiting and (not groups or size + next(iter(waiting)).size <= self._tuning.batch_bytes):
            job = waiting.popitem(last=False)[0]
            size += job.size
            if job.deadline < now:
                job.set_exception(
                    Expired("the deadline passed while the request was queued; allow more time")
                )
                continue
            group = groups.get(job.kind)
            if group is None:
                group = groups[job.kind] = _Group(*job.kind)
            group.jobs.append(job)
            group.items += job.items
            cost += job.size * group.operation.slowness
            self._queue_wait.observe(now - job.queued_at)
        self._waiting_bytes -= size
        self._queued_gauge.set(self._waiting_bytes)
        self._roster.mark_active(self._worker, now)
        return list(groups.values()), size, cost

    def _finish_batch(self, groups: list[_Group], size: int, seconds: float) -> None:
        self._release_bytes(size)
        if self._name == "long":
            self._roster.release_cores(self._worker)
        if self._waiting:
            self._loop.call_soon(self._start_batch)
        else:
            self._busy = False
        if groups:
            self._recent_seconds = self._recent_seconds * _DECAY + seconds
            self._recent_bytes = self._recent_bytes * _DECAY + size
            self._engine_time.observe(seconds)
            self._batch_size.observe(sum([len(group.jobs) for group in groups]))
        for group in groups:
            _answer(group)


def _run(groups: list[_Group], threads: int) -> float:
    started = monotonic()
    for group in groups:
        group.results = _results(group, group.items, threads)
        if group.results is None:
            # Whatever broke, only the item that broke it should fail.
            group.results = [(_results(group, [item], 1) or [_internal_error()])[0] for item in group.items]
    return monotonic() - started


def _results(group: _Group, items: list[Any], threads: int) -> list[Any] | None:
    try:
        return group.operation.run(items, group.options, threads)
    except BaseException:  # A panic in the library is no Exception, and a lane must outlive it.
        logger.exception("the engine failed")
        return None


def _internal_error() -> RequestError:
    return RequestError("the engine failed on this input, which is a fault in tokend; see the server's log")


def _answer(group: _Group) -> None:
    results, start = group.results or [], 0
    for job in group.jobs:
        end = start + len(job.items)
        if not job.done():
            job.set_result(results[start:end])
        start = end
    group.operation.record(group.items, results)
