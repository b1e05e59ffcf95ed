"""Takes the requests that are waiting together to the backend together.

A request waits only behind its like: there is a lane for short ones, for ordinary ones and for large ones.
Short and ordinary chats have lanes of their own, since even a small one can take seconds. Batches grow with
the load, and a lone request waits for nothing.
"""

import asyncio
import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import partial
from typing import Any, TypeVar

from tokend.errors import RequestError, checked
from tokend.scheduling.admission import Admission
from tokend.scheduling.batch import Batch, Job, Operation, Result
from tokend.scheduling.call import Call, as_request_error
from tokend.scheduling.lane import Lane, ShortLane
from tokend.scheduling.lane_thread import Watchdog
from tokend.scheduling.limits import Tuning
from tokend.scheduling.worker_table import WorkerTable
from tokend.scheduling.working_memory import POLL_SECONDS, WorkingMemory
from tokend.telemetry.metrics import Metrics

T = TypeVar("T")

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
        # Each pair has the lane for texts and ids, and then the one for chats.
        self._short = [ShortLane(admission.limits, tuning, metrics, worker_table, worker) for _ in range(2)]
        *self._ordinary, self._large = (
            LongLane(admission, tuning, memory, metrics, worker_table, worker) for _ in range(3)
        )
        self._threads = [lane.thread for lane in (*self._short, *self._ordinary, self._large)]
        self.watchdog, self.write_reply = Watchdog(self._threads), self._large.write_reply
        admission.check_queue = self._check_queue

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
        is_chat = operation.cost_per_byte == math.inf
        if size <= self._short_bytes:
            # Bounded by their queue alone, so that large requests cannot shut them out.
            self._short[is_chat].admit(job)
        else:
            job.memory = operation.memory(size, options) if memory is None else memory
            self._memory.check(job.memory)
            call.hold(size)
            (self._ordinary[is_chat] if size <= _ORDINARY_BYTES else self._large).admit(job)
        return job

    def _check_queue(self, caller: Hashable, size: int) -> None:
        if size > self._short_bytes:
            for lane in self._ordinary if size <= _ORDINARY_BYTES else [self._large]:
                lane.check_bytes(caller, size)

    async def run_on_every_thread(self, work: Callable[[], None]) -> None:
        work()
        for thread in self._threads:
            done = asyncio.get_running_loop().create_future()
            thread.run(work, done.set_result, 0)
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
        super().__init__(admission.limits, tuning, metrics, worker_table, worker)
        self._admission, self._memory = admission, memory
        self._took_common = self._took_cores = False
        self._replies_in_hand = 0
        self._poll: asyncio.TimerHandle | None = None

    async def write_reply(self, write: Callable[[], T], size: int) -> T:
        """Serializes a reply of about `size` bytes on this thread, which takes no large job meanwhile."""
        written: asyncio.Future[T | RequestError] = self._loop.create_future()

        def attempt() -> T | RequestError:
            try:
                return write()
            except Exception as error:
                return as_request_error(error)

        def finish(outcome: T | RequestError) -> None:
            if not written.cancelled():
                written.set_result(outcome)
            # After the call has handed the reply to its transport, which charges for it.
            self._loop.call_soon(self._end_reply)

        self._replies_in_hand += 1
        self.thread.run(attempt, finish, size)
        return checked(await written)

    def _end_reply(self) -> None:
        self._replies_in_hand -= 1
        if self._poll is not None:
            self._poll.cancel()
            self._look_again()

    def _look_again(self) -> None:
        self._poll = None
        self._start_batch()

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
        admission = self._admission
        admission.budget.drop_stalled()
        is_over = admission.unread_replies and admission.budget.held > admission.budget.limit
        return bool(is_over or self._replies_in_hand)

    def _threads(self, batch: Batch) -> int:
        self._took_cores = batch.size > _ORDINARY_BYTES
        if not self._took_cores:
            return 1
        return self._worker_table.claim_cores(self._worker, batch.size // _BYTES_PER_CORE)

    def _continue(self, ran: bool) -> None:
        if self._took_cores:
            self._took_cores = False
            self._worker_table.release_cores(self._worker)
        if self._took_common:
            self._took_common = False
            self._loop.call_later(POLL_SECONDS, self._release_common)
        if self._queue.size and not ran:
            self._poll = self._loop.call_later(POLL_SECONDS, self._look_again)
        else:
            super()._continue(ran)

    def _release_common(self) -> None:
        """The memory is in use until the reply has gone, or fits in the budget."""
        if self._replies_overflow():
            self._loop.call_later(POLL_SECONDS, self._release_common)
        else:
            self._memory.release_common()
