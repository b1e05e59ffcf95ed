"""Batching, the fair share and working memory, on the batcher alone."""

import asyncio
import os
import random
import threading
from collections import Counter

import pytest

from tests.scheduling.rig import LONG, Rig, Upper
from tokend.errors import Cancelled, Expired, OverLimit, Overloaded, RequestError
from tokend.scheduling.batch import Job
from tokend.scheduling.batcher import ITEM_BYTES
from tokend.scheduling.call import Call, Caller
from tokend.scheduling.fair_queue import FairQueue
from tokend.scheduling.limits import MIB, Limits
from tokend.scheduling.worker_table import WorkerTable
from tokend.scheduling.working_memory import WorkingMemory


async def test_what_waits_together_runs_together_up_to_the_budget():
    rig = Rig(batch_bytes=3 * (10 + ITEM_BYTES))
    jobs = [await rig.hold(), *map(rig.submit, "abcde")]
    assert await rig.release(*jobs) == [["HOLD"], ["A"], ["B"], ["C"], ["D"], ["E"]]
    assert rig.operation.batches == [["hold"], ["a", "b", "c"], ["d", "e"]]
    assert threading.current_thread() not in rig.operation.threads
    assert rig.budget.held == 0


async def test_different_options_never_share_a_backend_call():
    rig = Rig()
    await asyncio.gather(*(rig.submit(item, options=item.isupper()) for item in "aBcD"))
    assert rig.operation.batches == [["a", "c"], ["B", "D"]]


async def test_a_short_request_passes_long_ones():
    rig = Rig()
    long_jobs = [await rig.hold(LONG), rig.submit("long", LONG)]
    assert await rig.submit("short") == ["SHORT"]
    assert not any(job.done() for job in long_jobs)
    await rig.release(*long_jobs)


@pytest.mark.parametrize(("held_size", "size"), [(10, 10), (LONG, LONG), (MIB, LONG)])
async def test_a_text_passes_a_slow_chat_of_any_size(held_size, size):
    rig = Rig()
    held, chats = await rig.hold(held_size), rig.operation
    rig.operation = Upper()
    rig.operation.cost_per_byte = 1
    assert await rig.submit("text", size) == ["TEXT"] and not held.done()
    chats.release.set()
    await held


async def test_cancelled_and_expired_requests_never_run():
    rig = Rig()
    held, cancelled = await rig.hold(), rig.submit("cancelled")
    expired, kept = rig.submit("expired", timeout=0), rig.submit("kept")
    cancelled.call.cancel()
    assert isinstance(cancelled.result(), Cancelled)
    _, error, _ = await rig.release(held, expired, kept)
    assert isinstance(error, Expired)
    assert rig.operation.batches == [["hold"], ["kept"]]
    assert rig.budget.held == 0


async def test_an_item_that_breaks_the_backend_fails_alone():
    rig = Rig()
    first, [error], last = await asyncio.gather(*map(rig.submit, ["secret", "break", "b"]))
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
    rig = Rig(limits)
    held, queued = await rig.hold(LONG), rig.submit("queued", LONG)
    await asyncio.sleep(0.01)
    refusal = rig.submit("refused", LONG).result()
    assert isinstance(refusal, Overloaded) and flag in str(refusal)
    assert await rig.submit("short") == ["SHORT"]
    queued.call.cancel()
    assert await rig.release(held, rig.submit("next", LONG)) == [["HOLD"], ["NEXT"]]


async def test_a_full_lane_refuses_its_heaviest_caller_before_the_upload():
    rig = Rig(Limits(max_queue_bytes=3 * LONG))
    held, queued = await rig.hold(LONG), rig.submit("queued", 5 * LONG // 2)
    with pytest.raises(Overloaded, match="--max-queue-bytes"), Call(rig.caller, "Upper", {}) as call:
        call.expect(LONG)
    with Call(Caller(rig.admission), "Upper", {}) as call:
        call.expect(LONG)
    assert await rig.release(held, queued) == [["HOLD"], ["QUEUED"]] and rig.budget.held == 0


async def test_the_optional_wait_ends_when_the_batch_is_full():
    rig = Rig(batch_wait_ms=3_600_000, batch_bytes=2 * (10 + ITEM_BYTES))
    first = rig.submit("a")
    await asyncio.sleep(0.02)
    await asyncio.gather(first, rig.submit("b"))
    assert rig.operation.batches == [["a", "b"]]


async def test_only_small_batches_of_quick_work_skip_the_thread():
    rig = Rig(inline_bytes=1000)
    rig.operation.cost_per_byte = 1
    await rig.submit("small", 500)
    assert rig.operation.threads == {threading.current_thread()}
    await rig.submit("large", 2000)
    assert len(rig.operation.threads) == 2


@pytest.mark.parametrize("seed", range(20))
def test_callers_that_keep_waiting_get_the_same_bytes(seed):
    rng, queue, served = random.Random(seed), FairQueue(), Counter()
    largest = {caller: rng.choice([100, 1000, 10_000]) for caller in range(rng.randrange(2, 6))}
    numbers, expected = Counter(), Counter()

    def push(caller):
        queue.push(Job(None, [numbers[caller]], rng.randint(1, largest[caller]), caller, 0))
        numbers[caller] += 1

    for caller in largest:
        for _ in range(rng.randrange(2, 50)):
            push(caller)
    for _ in range(2000):
        job = next(queue.pop_while(lambda _: True, lambda _: False))
        assert job.items == [expected[job.caller]]
        expected[job.caller] += 1
        served[job.caller] += job.size
        push(job.caller)
        assert max(served.values()) - min(served[caller] for caller in largest) <= max(largest.values())


@pytest.mark.parametrize("connections", [1, 20])
@pytest.mark.parametrize(
    "limits",
    [Limits(max_queue_bytes=20 * LONG), Limits(max_inflight_bytes=21 * LONG), Limits(max_queue_ms=100)],
    ids=["bytes", "budget", "time"],
)
async def test_a_polite_caller_goes_next_and_the_greedy_one_is_refused(limits, connections):
    rig = Rig(limits, batch_bytes=0)
    greedy = [Caller(rig.admission) for _ in range(connections)]
    held = await rig.hold(LONG - ITEM_BYTES, greedy[0])
    queued = [rig.submit("greedy", LONG - ITEM_BYTES, caller=greedy[n % connections]) for n in range(20)]
    await asyncio.sleep(0.11 if limits.max_queue_ms == 100 else 0)
    assert isinstance(rig.submit("more", LONG, caller=greedy[0]).result(), Overloaded)
    polite = rig.submit("polite", LONG // 3)
    answer, _, *others = await rig.release(polite, held, *queued)
    assert answer == ["POLITE"] and rig.operation.batches[1] == ["polite"]
    assert sum(isinstance(other, Overloaded) for other in others) <= 1 or limits.max_queue_ms == 100
    assert rig.budget.held == 0


async def test_a_request_too_large_for_the_working_memory_is_refused_by_name():
    rig = Rig(memory=WorkingMemory(40 * MIB, 2))
    assert await rig.submit("fits", 3 * MIB - ITEM_BYTES) == ["FITS"]
    refusal = rig.submit("large", 3 * MIB).result()
    assert isinstance(refusal, OverLimit) and "--max-working-bytes" in str(refusal)


async def test_a_large_request_waits_for_another_workers_and_holds_up_nobody():
    memory, (taken, tell), (told, end) = WorkingMemory(40 * MIB, 2), os.pipe(), os.pipe()
    if (other_worker := os.fork()) == 0:
        os.write(tell, bytes([memory.take_common()]))
        os._exit(len(os.read(told, 1)))  # It dies holding the memory.
    try:
        assert os.read(taken, 1) == b"\1"
        rig = Rig(memory=memory)
        large = [rig.submit(item, 2 * MIB) for item in "ab"]
        assert await rig.submit("other", MIB // 2, caller=Caller(rig.admission)) == ["OTHER"]
        assert not any(outcome.done() for outcome in large)
    finally:
        os.write(end, b".")
        os.waitpid(other_worker, 0)
    assert await asyncio.gather(*large) == [["A"], ["B"]]


async def test_large_requests_wait_while_unread_replies_overflow_the_budget():
    rig = Rig(Limits(max_inflight_bytes=4 * MIB))
    held, large, slow_reader = await rig.hold(3 * LONG), rig.submit("large", MIB), Caller(rig.admission)
    ordinary = rig.submit("ordinary", LONG, caller=Caller(rig.admission))
    slow_reader.hold_reply(5 * MIB, pytest.fail)
    await rig.release(held, ordinary)
    await asyncio.sleep(0.02)
    assert not large.done()
    slow_reader.close()
    assert await large == ["LARGE"]


def test_long_prompts_borrow_only_idle_cores():
    worker_table = WorkerTable(3, 4)
    assert [
        worker_table.claim_cores(0, 3),
        worker_table.claim_cores(1, 8),
        worker_table.claim_cores(2, 8),
    ] == [3, 1, 1]
    worker_table.mark_dead(0)
    assert worker_table.claim_cores(1, 8) == 3
