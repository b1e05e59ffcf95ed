"""More work than the server can do."""

import asyncio
import contextlib
import itertools
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from harness.server import Server
from loadtest.cases import TextCase
from loadtest.faults import probes
from loadtest.faults.bystander import Bystander
from loadtest.faults.trial import MIB, Trial, percentile
from tokend_client import AsyncClient, Overloaded, TokendError

_OVERLOAD = 3
# The generator's own bound. An arrival beyond it counts as a failure, as the wait has then run away.
_MAX_WAITING = 50_000
_FLOOD_CPU_SHARE = 0.1
# Twice the default of --max-queue-ms, since the throttle slows the reading too.
_FLOOD_WAIT_MS = 4000


@dataclass
class _Outcomes:
    """Latencies count from the scheduled arrival, so a generator that falls behind hides nothing."""

    client: AsyncClient
    started: float = field(default_factory=time.monotonic)
    accepted: list[float] = field(default_factory=list)
    refused: list[float] = field(default_factory=list)
    failed: Counter[str] = field(default_factory=Counter)
    wrong: int = 0
    goodput: float = 0.0

    async def call(self, case: TextCase, due: float) -> None:
        try:
            reply = await self.client.encode(case.text)
            self.accepted.append(time.monotonic() - due)
            self.wrong += not case.matches(reply)
        except Overloaded:
            self.refused.append(time.monotonic() - due)
        except TokendError as error:
            self.failed[type(error).__name__] += 1

    def close_window(self) -> None:
        self.goodput = len(self.accepted) / (time.monotonic() - self.started)


async def _closed_loop(
    client: AsyncClient, cases: Sequence[TextCase], callers: int, seconds: float
) -> _Outcomes:
    outcomes, turns = _Outcomes(client), itertools.cycle(cases)

    async def caller() -> None:
        while (now := time.monotonic()) < outcomes.started + seconds:
            await outcomes.call(next(turns), now)

    await asyncio.gather(*(caller() for _ in range(callers)))
    outcomes.close_window()
    return outcomes


async def _open_loop(
    client: AsyncClient, cases: Sequence[TextCase], rate: float, seconds: float
) -> _Outcomes:
    outcomes, waiting = _Outcomes(client), set[asyncio.Task[None]]()
    for number in range(max(1, round(rate * seconds))):
        due = outcomes.started + number / rate
        if (early := due - time.monotonic()) > 0 or number % 64 == 0:
            await asyncio.sleep(early)
        if len(waiting) >= _MAX_WAITING:
            outcomes.failed["never sent"] += 1
            continue
        waiting.add(task := asyncio.create_task(outcomes.call(cases[number % len(cases)], due)))
        task.add_done_callback(waiting.discard)
    outcomes.close_window()
    await asyncio.gather(*waiting)
    return outcomes


async def _exceed_capacity(
    trial: Trial, server: Server, cases: list[TextCase], callers: int, seconds: int, cpu_share: float = 1
) -> tuple[_Outcomes, _Outcomes, _Outcomes]:
    """Finds the peak, offers three times as much, and then half as much."""
    async with AsyncClient(server.address, coalesce=False) as client:
        await _closed_loop(client, cases, 1, 0.2)
        with probes.throttled(server.worker_pids()[0], cpu_share):
            peak = await _closed_loop(client, cases, callers, trial.amount(1, 4))
            over = await _open_loop(client, cases, _OVERLOAD * peak.goodput, seconds)
            after = await _open_loop(client, cases, peak.goodput / 2, trial.amount(1, 3))
    trial.note("Peak, closed-loop", peak.goodput, "/s")
    trial.measure(f"Goodput over {seconds} s", 100 * over.goodput / peak.goodput, "%", least=80)
    trial.count("Wrong replies", peak.wrong + over.wrong + after.wrong, most=0)
    trial.measure("Refusals at half of capacity, straight afterwards", len(after.refused), "", most=0)
    bound = 250 if cpu_share == 1 else 1000  # A throttled worker spends most of any wait paused.
    trial.measure("Calls then, p99", percentile(after.accepted, 0.99) * 1000, "ms", most=bound)
    return peak, over, after


def overload(trial: Trial) -> None:
    """Prompts of 256 KB arrive at three times the capacity of one worker on one core."""
    cases = trial.cases(trial.slow_source).texts_of_size(8, 256_000)
    flags = () if trial.long else ("--max-queue-bytes", MIB // 2)
    with probes.server_on_one_core(trial.slow_source, *flags) as server, server.client() as client:
        limits, memory = client.info().limits, probes.PeakMemory(server.worker_pids()[0])
        phases = asyncio.run(_exceed_capacity(trial, server, cases, 3, trial.amount(1, 60)))
        over, bound = phases[1], 1.5 * limits["max-queue-ms"]
        trial.measure("Accepted calls, p99", percentile(over.accepted, 0.99) * 1000, "ms", most=bound)
        trial.count("Refusals", len(over.refused), least=1)
        trial.measure("Refusals, p99", percentile(over.refused, 0.99) * 1000, "ms", most=100)
        refusals = sum(len(phase.refused) for phase in phases)
        counted = server.metric("tokend_requests_total", status="RESOURCE_EXHAUSTED")
        trial.require("The metric counts each", counted == refusals, f"({counted:.0f} of {refusals})")
        trial.count("Other failures", sum(phase.failed.total() for phase in phases), most=0)
        trial.measure("Rise in memory", memory.rise() / MIB, "MiB", most=limits["max-inflight-bytes"] / MIB)
        probes.require_nothing_held(trial, server)
        probes.require_unharmed(trial, server)


def flood(trial: Trial) -> None:
    """Unary calls of 16 tokens arrive at three times the capacity of a worker held to a tenth of a core."""
    cases = trial.cases(trial.source).texts(256, 16)
    with probes.server_on_one_core(trial.source) as server:
        memory = probes.PeakMemory(server.worker_pids()[0])
        with Bystander(server, cases) as bystander:
            _, over, _ = asyncio.run(
                _exceed_capacity(trial, server, cases, 64, trial.amount(1, 5), _FLOOD_CPU_SHARE)
            )
        trial.count("Accepted calls", len(over.accepted), least=1)
        trial.note("Refusals", len(over.refused))
        own = percentile(over.accepted + over.refused, 0.99) * 1000
        if probes.is_on_grpcio():  # It sheds a backlog in C, whoever's calls are in it.
            trial.measure("The flood's own p99", own, "ms", most=_FLOOD_WAIT_MS)
        else:  # Refusing so small a call costs as much as answering it, so the backlog waits in its caller.
            trial.note("The flood's own p99", own, "ms")
            bystander.report(trial, "Another caller", 1, _FLOOD_WAIT_MS)
        trial.count("Other failures", over.failed.total(), most=0)
        trial.measure("Rise in memory", memory.rise() / MIB, "MiB", most=256)
        probes.require_nothing_held(trial, server)
        probes.require_unharmed(trial, server)


def short_beside_long(trial: Trial) -> None:
    """Short requests, 200 a second, beside four callers that send 1 MB prompts without pause."""
    cases, seconds = trial.cases(trial.slow_source), trial.amount(2, 15)
    shorts, longs = cases.texts(256, 48), cases.texts_of_size(4, MIB)

    async def offer(address: str) -> tuple[_Outcomes, _Outcomes, _Outcomes]:
        async with contextlib.AsyncExitStack() as stack:
            quick, bulk = [await stack.enter_async_context(AsyncClient(address)) for _ in range(2)]
            await _closed_loop(quick, shorts, 1, 0.1)
            alone = await _closed_loop(bulk, longs, 1, trial.amount(1, 2))
            together = _open_loop(quick, shorts, 200, seconds), _closed_loop(bulk, longs, 4, seconds)
            return alone, *await asyncio.gather(*together)

    with Server(trial.slow_source) as server:
        alone, short, long = phases = asyncio.run(offer(server.address))
        one_long = percentile(alone.accepted, 0.5) * 1000
        trial.note("One long encode, alone", one_long, "ms")
        trial.count("Long prompts answered", len(long.accepted), least=4)
        trial.count("Short requests answered", len(short.accepted), least=200 * seconds)
        trial.note("Short requests, p50", percentile(short.accepted, 0.5) * 1000, "ms")
        trial.measure("Short requests, p99", percentile(short.accepted, 0.99) * 1000, "ms", most=one_long / 8)
        trial.count("Wrong replies", sum(p.wrong for p in phases), most=0)
        trial.count("Failed calls", sum(p.failed.total() + len(p.refused) for p in phases), most=0)
        probes.require_unharmed(trial, server)
