"""The batcher alone, over an operation that the test can hold up."""

import asyncio
import math
import threading
import time

import pytest

from tokend.errors import Expired, Overloaded, RequestError
from tokend.scheduling.batcher import ITEM_BYTES, Batcher
from tokend.scheduling.budget import Budget
from tokend.scheduling.limits import Limits, Tuning
from tokend.scheduling.metrics import Metrics
from tokend.scheduling.worker_table import WorkerTable

LONG = 100_000


class Upper:
    """Blocks on the item "hold" until released, and breaks on "break"."""

    slowness = math.inf

    def __init__(self):
        self.batches, self.threads = [], set()
        self.holding, self.release = threading.Event(), threading.Event()

    def run(self, items, options, threads):
        self.batches.append(list(items))
        self.threads.add(threading.current_thread())
        if "hold" in items:
            self.holding.set()
            assert self.release.wait(30)
        if "break" in items:
            raise KeyboardInterrupt  # Like a panic, no Exception.
        return [item.upper() for item in items]

    def record(self, items, results):
        pass


class Bench:
    def __init__(self, limits=None, **tuning):
        limits, worker_table = limits or Limits(), WorkerTable(1, 1)
        metrics = Metrics([], [], worker_table)
        self.budget = Budget(limits.max_inflight_bytes, metrics.inflight_bytes.series(0))
        self.batcher = Batcher(limits, Tuning(**tuning), self.budget, metrics, worker_table, 0)
        self.operation = Upper()

    def submit(self, item, size=10, options=None, deadline=math.inf):
        return self.batcher.submit(self.operation, options, [item], size, deadline)

    async def hold(self, size=10):
        job = self.submit("hold", size)
        await asyncio.to_thread(self.operation.holding.wait, 30)
        return job

    async def release(self, *jobs):
        self.operation.release.set()
        return await asyncio.gather(*jobs, return_exceptions=True)


async def test_what_waits_together_runs_together_up_to_the_budget():
    bench = Bench(batch_bytes=3 * (10 + ITEM_BYTES))
    jobs = [await bench.hold(), *map(bench.submit, "abcde")]
    assert await bench.release(*jobs) == [["HOLD"], ["A"], ["B"], ["C"], ["D"], ["E"]]
    assert bench.operation.batches == [["hold"], ["a", "b", "c"], ["d", "e"]]
    assert threading.current_thread() not in bench.operation.threads
    assert bench.budget.held == 0


async def test_different_options_never_share_an_engine_call():
    bench = Bench()
    await asyncio.gather(*(bench.submit(item, options=item.isupper()) for item in "aBcD"))
    assert bench.operation.batches == [["a", "c"], ["B", "D"]]


async def test_a_short_request_passes_long_ones():
    bench = Bench()
    long_jobs = [await bench.hold(LONG), bench.submit("long", LONG)]
    assert await bench.submit("short") == ["SHORT"]
    assert not any(job.done() for job in long_jobs)
    await bench.release(*long_jobs)


async def test_cancelled_and_expired_requests_never_run():
    bench = Bench()
    held, cancelled = await bench.hold(), bench.submit("cancelled")
    expired, kept = bench.submit("expired", deadline=time.monotonic()), bench.submit("kept")
    cancelled.cancel()
    _, error, _ = await bench.release(held, expired, kept)
    assert isinstance(error, Expired)
    assert bench.operation.batches == [["hold"], ["kept"]]
    assert bench.budget.held == 0


async def test_an_item_that_breaks_the_engine_fails_alone():
    bench = Bench()
    first, [error], last = await asyncio.gather(*map(bench.submit, ["secret", "break", "b"]))
    assert (first, last) == (["SECRET"], ["B"])
    assert type(error) is RequestError and "secret" not in str(error)


@pytest.mark.parametrize(
    ("limits", "flag"),
    [
        (Limits(max_queue_bytes=LONG * 3 // 2), "--max-queue-bytes"),
        (Limits(max_inflight_bytes=LONG * 5 // 2), "--max-inflight-bytes"),
        (Limits(max_queue_ms=1), "--max-queue-ms"),
    ],
)
async def test_a_full_lane_refuses_at_once_and_recovers(limits, flag):
    bench = Bench(limits)
    held, queued = await bench.hold(LONG), bench.submit("queued", LONG)
    await asyncio.sleep(0.01)
    with pytest.raises(Overloaded, match=flag):
        bench.submit("refused", LONG)
    assert await bench.submit("short") == ["SHORT"]
    queued.cancel()
    assert await bench.release(held, bench.submit("next", LONG)) == [["HOLD"], ["NEXT"]]


async def test_the_optional_wait_ends_when_the_batch_is_full():
    bench = Bench(batch_wait_ms=3_600_000, batch_bytes=2 * (10 + ITEM_BYTES))
    first = bench.submit("a")
    await asyncio.sleep(0.02)
    await asyncio.gather(first, bench.submit("b"))
    assert bench.operation.batches == [["a", "b"]]


async def test_only_small_batches_of_quick_work_skip_the_thread():
    bench = Bench(inline_bytes=1000)
    bench.operation.slowness = 1
    await bench.submit("small", 500)
    assert bench.operation.threads == {threading.current_thread()}
    await bench.submit("large", 2000)
    assert len(bench.operation.threads) == 2


def test_long_prompts_borrow_only_idle_cores():
    worker_table = WorkerTable(3, 4)
    assert [
        worker_table.claim_cores(0, 3),
        worker_table.claim_cores(1, 8),
        worker_table.claim_cores(2, 8),
    ] == [3, 1, 1]
    worker_table.mark_dead(0)
    assert worker_table.claim_cores(1, 8) == 3
