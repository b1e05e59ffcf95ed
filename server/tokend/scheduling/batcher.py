"""Takes the requests that are waiting together to the engine together.

There are two lanes, so a short request never waits for a long one. Batches grow with the load, and a lone
request waits for nothing.
"""

import asyncio
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import partial
from typing import Any

from tokend.scheduling.admission import Admission
from tokend.scheduling.batch import Batch, Job, Operation, Result
from tokend.scheduling.call import Call
from tokend.scheduling.lane import Lane
from tokend.scheduling.limits import Tuning
from tokend.scheduling.worker_table import WorkerTable
from tokend.scheduling.working_memory import POLL_SECONDS, WorkingMemory
from tokend.telemetry.metrics import Metrics

# What an item costs beyond its text, so that a flood of empty requests is bounded too.
ITEM_BYTES = 64
# The least work that is worth a further core.
_BYTES_PER_CORE = 128 << 10
# Requests up to this size never wait for memory, since taking turns would cost more than they do.
_ORDINARY_BYTES = 256 << 10


class Batcher:
    job_type: Callable[..., Job[Any]] = Job

    def __init__(
        self,
        admission: Admission,
        tuning: Tuning,
        memory: WorkingMemory,
        metrics: Metrics,
        worker_table: WorkerTable,
        worker: int,
    ) -> None:
        self._memory = memory
        self._short_bytes = tuning.short_bytes + ITEM_BYTES
        self._short = Lane(admission, tuning, metrics, worker_table, worker)
        self._long = LongLane(admission, tuning, memory, metrics, worker_table, worker)
        admission.budget.shed, admission.check_queue = self._long.shed, self._check_queue

    def submit(
        self,
        call: Call,
        operation: Operation[Result],
        options: Hashable,
        items: Sequence[Any],
        size: int,
        memory: int | None = None,
    ) -> Job[Result]:
        """`memory` is for a request whose size does not tell what it needs."""
        size += ITEM_BYTES * len(items)
        job = self.job_type((operation, options), items, size, call.caller.key, call.deadline)
        if size <= self._short_bytes:
            # Bounded by their queue alone, so that large requests cannot shut them out.
            self._short.admit(job)
        else:
            job.memory = operation.memory(size, options) if memory is None else memory
            self._memory.check(job.memory)
            call.make_room(size)
            self._long.admit(job)
        return job

    def _check_queue(self, caller: Hashable, size: int) -> None:
        if size > self._short_bytes:
            self._long.check_bytes(caller, size)

    async def run_on_every_thread(self, work: Callable[[], None]) -> None:
        work()
        for lane in (self._short, self._long):
            done = asyncio.get_running_loop().create_future()
            lane.thread.run(work, done.set_result)
            await done


class LongLane(Lane):
    """Its batches wait for working memory, and may borrow idle cores."""

    name = "long"
    # On a busy core, the loop and the short lane must not wait out this thread's time slice.
    niceness = 5

    def __init__(
        self,
        admission: Admission,
        tuning: Tuning,
        memory: WorkingMemory,
        metrics: Metrics,
        worker_table: WorkerTable,
        worker: int,
    ) -> None:
        super().__init__(admission, tuning, metrics, worker_table, worker)
        self._admission, self._memory = admission, memory
        self._took_common = False

    def _next_jobs(self, batch: Batch) -> Iterable[Job[Any]]:
        return self._queue.pop_while(partial(self._fits, batch), self._must_wait)

    def _fits(self, batch: Batch, job: Job[Any]) -> bool:
        if self._took_common or (batch.count and batch.memory + job.memory > self._memory.own):
            return False
        return super()._fits(batch, job)

    def _must_wait(self, job: Job[Any]) -> bool:
        if job.size <= _ORDINARY_BYTES:
            return False
        if self._replies_overflow():  # A reply can be many times its request, so they must not pile up.
            return True
        if job.memory <= self._memory.own:
            return False
        self._took_common = self._memory.take_common()
        return not self._took_common

    def _replies_overflow(self) -> bool:
        return bool(self._admission.unsent) and self._budget.held > self._budget.limit

    def _threads(self, batch: Batch) -> int:
        return self._worker_table.claim_cores(self._worker, batch.size // _BYTES_PER_CORE)

    def _continue(self, ran: bool) -> None:
        self._worker_table.release_cores(self._worker)
        if self._took_common:
            self._took_common = False
            self._loop.call_later(POLL_SECONDS, self._release_common)
        if self._queue.size and not ran:
            self._loop.call_later(POLL_SECONDS, self._start_batch)
        else:
            super()._continue(ran)

    def _release_common(self) -> None:
        """The memory is in use until the reply has gone, or fits in the budget."""
        if self._replies_overflow():
            self._loop.call_later(POLL_SECONDS, self._release_common)
        else:
            self._memory.release_common()
