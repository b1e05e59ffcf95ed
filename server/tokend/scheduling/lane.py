"""A queue and a thread. It runs one batch at a time, and its next batch is whatever arrived meanwhile."""

import asyncio
import math
from collections.abc import Hashable, Iterable
from functools import partial
from time import monotonic
from typing import Any

from tokend.errors import Expired, Overloaded, RequestError, TooSlow
from tokend.scheduling.batch import ON_LOOP, Batch, Job
from tokend.scheduling.fair_queue import FairQueue
from tokend.scheduling.lane_thread import LaneThread
from tokend.scheduling.limits import Limits, Tuning
from tokend.scheduling.worker_table import WorkerTable
from tokend.telemetry.metrics import Metrics

# For a moving average of seconds per byte. The prior keeps one slow, tiny batch from setting it.
_DECAY = 0.95
_PRIOR_BYTES = 256 << 10
# A chat may be rendered several times, each under the 5 s limit of a template.
_SECONDS_PER_CHAT = 30.0
# After two turns with one request each, this many more are taken to be alone, and run at once.
_LONE_RUNS = 31
# One with less time left than this goes through the queue, which looks at deadlines.
_DUE_SECONDS = 0.005


class Lane:
    name = "short"
    niceness = 0

    def __init__(
        self, limits: Limits, tuning: Tuning, metrics: Metrics, worker_table: WorkerTable, worker: int
    ) -> None:
        self._limits, self._tuning = limits, tuning
        self._worker_table, self._worker = worker_table, worker
        self._loop = asyncio.get_running_loop()
        self.thread = LaneThread(self.name, self.niceness)
        self._queue = FairQueue()
        self._recent_seconds = self._recent_bytes = self._ms_per_byte = 0.0
        # Below this size and before this time, the queue is sure to have room.
        self._full_bytes: float = self._limits.max_queue_bytes
        self._late_at = 0.0
        self._busy = False
        self._timer: asyncio.TimerHandle | None = None
        self._queued_gauge = metrics.queued_bytes.series(worker, self.name)
        self._queue_wait = metrics.queue_wait.series(worker, self.name)
        self._backend_time = metrics.engine_time.series(worker, self.name)
        self._batch_size = metrics.batch_size.series(worker, self.name)

    def admit(self, job: Job[Any]) -> None:
        queue = self._queue
        # An empty queue takes any one request: otherwise a large one could never succeed.
        if not queue.size:
            self._late_at = job.queued_at + self._limits.max_queue_ms / 1000
        elif queue.size + job.size > self._full_bytes or job.queued_at > self._late_at:
            self._check_room(job)
        job.withdraw = self._withdraw
        queue.push(job)
        self._queued_gauge.add(job.size)
        if not self._busy:
            self._busy = True
            self._schedule()
        elif self._timer is not None and queue.size >= self._tuning.batch_bytes:
            self._timer.cancel()
            self._schedule()

    def check_bytes(self, caller: Hashable, size: int) -> bool:
        """Whether another caller must give way first. Raises if the queue is full and none has to."""
        queue, limit = self._queue, self._limits.max_queue_bytes
        is_full = bool(queue.size) and queue.size + size > limit
        if is_full and not queue.heaviest(above=queue.size_of(caller) + size):
            raise self._full(f"would pass {limit} bytes", "--max-queue-bytes")
        return is_full

    def _check_room(self, job: Job[Any]) -> None:
        queue, limits = self._queue, self._limits
        waited_ms = (job.queued_at - queue.waiting_since) * 1000
        if waited_ms > limits.max_queue_ms or queue.size * self._ms_per_byte > limits.max_queue_ms:
            # A caller with less queued than another goes ahead of it, so only its own wait counts.
            size = queue.size_of(job.caller) + job.size
            if not queue.heaviest(size) or queue.served_with(size) * self._ms_per_byte > limits.max_queue_ms:
                raise self._full(f"is more than {limits.max_queue_ms} ms behind", "--max-queue-ms")
        while self.check_bytes(job.caller, job.size):
            heaviest = queue.heaviest(above=0)
            assert heaviest is not None
            self._withdraw(shed := heaviest.newest)
            self._fail(shed, self._full("is full, and this caller has the most in it", "--max-queue-bytes"))

    def _full(self, state: str, flag: str) -> Overloaded:
        return Overloaded(
            f"the queue of {self.name} requests {state}; "
            f"retry later, add capacity, or raise the server's {flag}"
        )

    def _withdraw(self, job: Job[Any]) -> None:
        if self._queue.remove(job):
            self._queued_gauge.add(-job.size)

    def _fail(self, job: Job[Any], error: RequestError) -> None:
        """Not at once, since its handler could come back to this lane in the middle of a change."""
        self._loop.call_soon(job.finish, error)

    def _schedule(self) -> None:
        if self._tuning.batch_wait_ms and self._queue.size < self._tuning.batch_bytes:
            self._timer = self._loop.call_later(self._tuning.batch_wait_ms / 1000, self._start_batch)
        else:
            # Not at once: other requests that arrived in this turn of the loop are about to join.
            self._timer = None
            self._loop.call_soon(self._start_batch)

    def _start_batch(self) -> None:
        self._timer = None
        now, batch, queued, cost = monotonic(), Batch([]), self._queue.size, 0.0
        for job in self._next_jobs(batch):
            if job.deadline < now:
                self._fail(job, Expired("the deadline passed in the queue; allow more time"))
            else:
                batch.add(job)
                cost += job.size * job.kind[0].cost_per_byte
        self._queued_gauge.add(self._queue.size - queued)
        self._worker_table.mark_active(self._worker, now)
        self._queue_wait.observe_all([now - job.queued_at for job in batch.jobs])
        if cost <= self._tuning.inline_bytes:
            batch.run(1)
            self._finish_batch(batch, None)
        else:
            work, then = partial(batch.run, self._threads(batch)), partial(self._finish_batch, batch)
            self.thread.run(
                work, then, batch.size, _SECONDS_PER_CHAT * batch.count if cost == math.inf else 0
            )

    def _next_jobs(self, batch: Batch) -> Iterable[Job[Any]]:
        if self._queue.size <= self._tuning.batch_bytes:
            return self._queue.pop_all()
        return self._queue.pop_while(partial(self._fits, batch), lambda _: False)

    def _fits(self, batch: Batch, job: Job[Any]) -> bool:
        return not batch.count or batch.size + job.size <= self._tuning.batch_bytes

    def _threads(self, batch: Batch) -> int:
        return 1

    def _finish_batch(self, batch: Batch, _: None) -> None:
        if batch.count:
            seconds = batch.seconds
            self._recent_seconds = self._recent_seconds * _DECAY + seconds
            self._recent_bytes = self._recent_bytes * _DECAY + batch.size
            self._ms_per_byte = 1000 * self._recent_seconds / (self._recent_bytes + _PRIOR_BYTES)
            in_time = self._limits.max_queue_ms / self._ms_per_byte if self._ms_per_byte else math.inf
            self._full_bytes = min(self._limits.max_queue_bytes, in_time)
            self._backend_time.observe(seconds)
            self._batch_size.observe(batch.count)
        self._continue(ran=bool(batch.count))
        batch.answer()

    def _continue(self, ran: bool) -> None:
        if self._queue.size:
            self._loop.call_soon(self._start_batch)
        else:
            self._busy = False


class ShortLane(Lane):
    """While it is idle, one turn's requests skip the queue and run on the loop. A lone one runs at once."""

    def __init__(
        self, limits: Limits, tuning: Tuning, metrics: Metrics, worker_table: WorkerTable, worker: int
    ) -> None:
        super().__init__(limits, tuning, metrics, worker_table, worker)
        self._room = 0 if tuning.batch_wait_ms else min(tuning.inline_bytes, tuning.batch_bytes)
        self._turn: list[Job[Any]] = []
        self._turn_cost = 0.0
        self._lone_runs, self._was_lone = 0, False

    def admit(self, job: Job[Any]) -> None:
        cost = self._turn_cost + job.size * job.kind[0].inline_cost_per_byte
        if self._busy or cost > self._room or job.deadline < job.queued_at + _DUE_SECONDS:
            super().admit(job)
            return
        if self._lone_runs:
            self._lone_runs -= 1
            self._run([job])
            return
        if not self._turn:
            self._loop.call_soon(self._run_turn)
        self._turn.append(job)
        self._turn_cost = cost

    def _run_turn(self) -> None:
        jobs, self._turn, self._turn_cost = self._turn, [], 0.0
        self._lone_runs = _LONE_RUNS if len(jobs) == 1 and self._was_lone else 0
        self._was_lone = len(jobs) == 1
        self._run(jobs)

    def _run(self, jobs: list[Job[Any]]) -> None:
        batch = Batch(jobs)
        try:
            batch.run(ON_LOOP)
        except TooSlow:
            for job in jobs:
                self._queue_after_all(job)
            return
        now = batch.started
        self._worker_table.mark_active(self._worker, now)
        self._queue_wait.observe_all([now - job.queued_at for job in jobs])
        self._backend_time.observe(batch.seconds)
        self._batch_size.observe(batch.count)
        batch.answer()

    def _queue_after_all(self, job: Job[Any]) -> None:
        try:
            super().admit(job)
        except Overloaded as error:
            self._fail(job, error)
