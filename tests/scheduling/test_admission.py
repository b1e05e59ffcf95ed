"""Whatever happens to a call, and in whatever order, it ends once and leaves nothing behind."""

import asyncio
import random
from collections import Counter

import pytest

from tests.scheduling.rig import LONG, Rig
from tokend.errors import Cancelled, Expired, RequestError
from tokend.scheduling.call import Call, Caller
from tokend.scheduling.limits import MIB, Limits
from tokend.scheduling.working_memory import WorkingMemory


@pytest.mark.parametrize("seed", range(30))
async def test_any_interleaving(seed):
    rng, outcomes, calls = random.Random(seed), {}, {}
    limits = Limits(max_request_bytes=MIB, max_inflight_bytes=4 * MIB, max_queue_bytes=MIB)
    rig = Rig(limits, WorkingMemory(12 * MIB, 2), batch_bytes=rng.choice([0, 200, 3 * LONG]))
    rig.operation.cost_per_byte = rng.choice([1, 100])
    callers = [Caller(rig.admission) for _ in range(3)]
    asyncio.get_running_loop().set_exception_handler(lambda _, context: outcomes.update(fault=[context]))

    async def handle(call, name, size):
        for _ in range(rng.randrange(2)):
            await asyncio.sleep(0)
        call.allocate().reserve(rng.choice([0, 1000]))
        if rng.random() < 0.05:
            raise ZeroDivisionError
        return await rig.batcher.submit(call, rig.operation, None, [name], size)

    def start(name):
        outcomes[name], size = [], rng.choice([10, 10, LONG, 4 * LONG, MIB, 2 * MIB])
        call = calls[name] = Call(rng.choice(callers), "Upper", {}, outcomes[name].append)
        if rng.random() < 0.3:
            call.expire_after(rng.choice([0, 0.001, 0.01]))
        try:
            call.receive(size, rng.random() < 0.5)
        except RequestError as error:
            call.fail(error)
        else:
            call.run(handle(call, name, size))

    for number in range(300):
        action, index = rng.random(), rng.randrange(len(callers))
        if action < 0.6 or not calls:
            start(f"call {number}")
        elif action < 0.7:
            rng.choice(list(calls.values())[-5:]).cancel()
        elif action < 0.72:
            callers[index].close()
            callers[index] = Caller(rig.admission)
        elif action < 0.77:
            for reply in list(callers[index].unread):
                callers[index].release_reply(reply)
            callers[index].hold_reply(rng.choice([0, 0, 1000, 5 * MIB]), lambda _: None)
        else:
            await asyncio.sleep(rng.choice([0, 0, 0, 0.001]))
    for caller in callers:
        for reply in list(caller.unread):
            caller.release_reply(reply)
    async with asyncio.timeout(30):
        while rig.budget.held or any(caller.calls for caller in callers):
            await asyncio.sleep(0.001)

    statuses = Counter()
    for name, [outcome] in outcomes.items():
        assert isinstance(outcome, RequestError) or outcome == [name.upper()]
        statuses[outcome.status.name if isinstance(outcome, RequestError) else "OK"] += 1
    assert rig.counted() == statuses and len(statuses) >= 4
    assert rig.admission.unread_replies == 0 and not rig.admission.expiring


async def test_thousands_of_calls_end_over_several_turns():
    rig, ended = Rig(), []
    leaving = Caller(rig.admission)
    for _ in range(2000):
        Call(leaving, "Upper", {}, ended.append)
        Call(rig.caller, "Upper", {}, ended.append).expire_after(0)
    leaving.close()
    assert 0 < len(ended) < 2000
    async with asyncio.timeout(30):
        while len(ended) < 4000:
            await asyncio.sleep(0.001)
    assert rig.counted() == {"CANCELLED": 2000, "DEADLINE_EXCEEDED": 2000}


async def test_a_deadline_ends_a_call_that_is_running():
    rig = Rig()
    later, running = rig.submit("later", timeout=3600), rig.submit("hold", timeout=0.05)
    assert isinstance(await running, Expired)
    assert await rig.release(later) == [["LATER"]]


async def test_cancelling_at_the_deadline_counts_as_the_deadline():
    rig = Rig()
    early, on_time = rig.submit("early", timeout=3600), rig.submit("on time", timeout=0.004)
    early.call.cancel()
    on_time.call.cancel()
    assert (type(early.result()), type(on_time.result())) == (Cancelled, Expired)
    assert rig.counted() == {"CANCELLED": 1, "DEADLINE_EXCEEDED": 1}


async def test_a_request_that_is_alone_fits_though_it_is_held_twice():
    rig = Rig(Limits(max_inflight_bytes=MIB))
    outcome = asyncio.Future()
    call = Call(rig.caller, "Upper", {}, outcome.set_result)
    call.receive(MIB - 1000)

    async def handle():
        return await rig.batcher.submit(call, rig.operation, None, ["a"], MIB - 1000)

    call.run(handle())
    assert await outcome == ["A"]
