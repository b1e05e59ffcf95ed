"""Takes the requests that are waiting together to the engine together.

There are two lanes, each with its own queue and thread, so a short request never waits for a long
one. A lane runs one batch at a time, and its next batch is whatever arrived meanwhile: batches grow
with the load, and a lone request waits for nothing.
"""

import asyncio
import math
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from time import monotonic
from typing import Any

from tokend.errors import Expired, Overloaded
from tokend.scheduling.batch import Batch, Job, Operation, Result
from tokend.scheduling.budget import Budget
from tokend.scheduling.lane_thread import LaneThread
from tokend.scheduling.limits import Limits, Tuning
from tokend.scheduling.metrics import Metrics
from tokend.scheduling.worker_table import WorkerTable

# What an item costs beyond its text, so that a flood of empty requests is bounded too.
ITEM_BYTES = 64
# The least work that is worth a further core.
_BYTES_PER_CORE = 128 << 10
# On a busy core, the loop and the short lane must not wait out the long lane's time slice.
_LONG_NICENESS = 5
# A lane's pace is that of its last few dozen batches. The prior keeps one slow, tiny batch from setting it.
_DECAY = 0.95
_PRIOR_BYTES = 256 << 10


class Batcher:
    def __init__(
        self,
        limits: Limits,
        tuning: Tuning,
        budget: Budget,
        metrics: Metrics,
        worker_table: WorkerTable,
        worker: int,
    ) -> None:
        self._loop = asyncio.get_running_loop()
        self._short_bytes = tuning.short_bytes
        self._short, self._long = (
            Lane(name, limits, tuning, budget, metrics, worker_table, worker) for name in ("short", "long")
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
        lane = self._short if size <= self._short_bytes + ITEM_BYTES else self._long
        lane.admit(job)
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
        worker_table: WorkerTable,
        worker: int,
    ) -> None:
        self._name, self._limits, self._tuning = name, limits, tuning
        self._worker_table, self._worker = worker_table, worker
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
        job.withdraw = self._withdraw
        self._waiting[job] = None
        self._waiting_bytes += job.size
        self._queued_gauge.set(self._waiting_bytes)
        if not self._busy:
            self._busy = True
            self._schedule()
        elif self._timer is not None and self._waiting_bytes >= self._tuning.batch_bytes:
            self._timer.cancel()
            self._schedule()

    def _withdraw(self, job: Job[Any]) -> None:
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
        batch = self._take_batch()
        if batch.cost <= self._tuning.inline_bytes:
            self._finish_batch(batch, batch.run(1))
            return
        is_long = self._name == "long"
        threads = (
            self._worker_table.claim_cores(self._worker, batch.size // _BYTES_PER_CORE) if is_long else 1
        )
        self.thread.run(partial(batch.run, threads), partial(self._finish_batch, batch))

    def _take_batch(self) -> Batch:
        now, batch = monotonic(), Batch()
        while self._waiting:
            job = next(iter(self._waiting))
            if batch.count and batch.size + job.size > self._tuning.batch_bytes:
                break
            if job.deadline < now:
                self._withdraw(job)
                job.set_exception(Expired("the deadline passed in the queue; allow more time"))
            else:
                del self._waiting[job]
                batch.add(job)
                self._queue_wait.observe(now - job.queued_at)
        self._waiting_bytes -= batch.size
        self._queued_gauge.set(self._waiting_bytes)
        self._worker_table.mark_active(self._worker, now)
        return batch

    def _finish_batch(self, batch: Batch, seconds: float) -> None:
        self._release_bytes(batch.size)
        if self._name == "long":
            self._worker_table.release_cores(self._worker)
        if self._waiting:
            self._loop.call_soon(self._start_batch)
        else:
            self._busy = False
        if batch.count:
            self._recent_seconds = self._recent_seconds * _DECAY + seconds
            self._recent_bytes = self._recent_bytes * _DECAY + batch.size
            self._engine_time.observe(seconds)
            self._batch_size.observe(batch.count)
        batch.answer()
