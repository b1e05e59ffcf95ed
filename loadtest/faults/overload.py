"""More work than the server can do."""

import asyncio
import itertools
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Self

from harness.server import Server
from loadtest.cases import TextCase
from loadtest.faults import probes
from loadtest.faults.bystander import WRONG, Bystander, plainly
from loadtest.faults.plain_clients import OK, TIMEOUT
from loadtest.faults.trial import MIB, Trial, percentile
from loadtest.load_generator import closed_loop, even_gaps, for_seconds, open_loop
from tokend_client import AsyncClient, Overloaded, TokendError

_OVERLOAD = 3
# The generator's own bound. An arrival beyond it counts as a failure, as the wait has then run away.
_MAX_WAITING = 50_000
# So that one Python caller can offer three times what the worker answers.
_FLOOD_CPU_SHARE = 0.04
# Twice the default of --max-queue-ms, since the throttle slows the reading too.
_FLOOD_WAIT_MS = 4000
_REFUSED = Overloaded.__name__


@dataclass
class _Phase:
    """A stretch of load. Every answered call's ids are checked."""

    client: AsyncClient
    cases: Sequence[TextCase]
    # By outcome: OK, WRONG or the name of an error.
    waits: defaultdict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    dropped: int = 0
    # Calls a second, until the last was sent.
    offered: float = 0.0
    goodput: float = 0.0

    @property
    def answered(self) -> int:
        return len(self.waits[OK]) + len(self.waits[WRONG])

    @property
    def failures(self) -> int:
        others = self.waits.keys() - {OK, WRONG, _REFUSED}
        return self.dropped + sum(len(self.waits[kind]) for kind in others)

    def wait_ms(self, share: float, *outcomes: str) -> float:
        return 1000 * percentile([wait for kind in outcomes for wait in self.waits[kind]], share)

    async def closed(self, callers: int, seconds: float) -> Self:
        async def timed(case: TextCase) -> None:
            started = time.perf_counter()
            outcome = await self._call(case)
            self._record(time.perf_counter() - started, outcome)

        self.offered, calls = await closed_loop(timed, for_seconds(self.cases, seconds), callers)
        self.goodput = self.offered * self.answered / len(calls)
        return self

    async def open(self, rate: float, seconds: float) -> Self:
        def arrivals() -> Iterator[TextCase]:
            started, count = time.perf_counter(), max(1, round(rate * seconds))
            yield from itertools.islice(itertools.cycle(self.cases), count)
            elapsed = time.perf_counter() - started
            self.offered, self.goodput = count / elapsed, self.answered / elapsed

        gaps = even_gaps(rate)
        self.dropped = await open_loop(self._call, arrivals(), gaps, self._record, most_waiting=_MAX_WAITING)
        return self

    async def _call(self, case: TextCase) -> str:
        try:
            return OK if case.matches(await self.client.encode(case.text)) else WRONG
        except TokendError as error:
            return type(error).__name__

    def _record(self, wait: float, outcome: str) -> None:
        self.waits[outcome].append(wait)


async def _exceed_capacity(
    trial: Trial, server: Server, cases: list[TextCase], callers: int, seconds: int, cpu_share: float = 1
) -> tuple[_Phase, list[_Phase]]:
    """Finds the capacity, offers three times as much, and then half. Gives the overload, and every phase."""
    async with AsyncClient(server.address, coalesce=False, timeout=TIMEOUT) as client:
        phases, step = [await _Phase(client, cases).closed(1, 0.2)], 3 if trial.long else 0.5
        with probes.throttled(server.worker_pids()[0], cpu_share):
            # Callers that wait for replies leave a throttled worker idle, and its batches small. So they
            # give only a first rate, and the same arrivals as below then climb until the worker falls behind.
            climb = [await _Phase(client, cases).closed(callers, step)]
            for _ in range(trial.amount(1, 10)):
                climb.append(last := await _Phase(client, cases).open(1.5 * climb[-1].offered, step))
                if last.goodput < 0.8 * last.offered:
                    break
            capacity = max(phase.goodput for phase in climb)
            over = await _Phase(client, cases).open(_OVERLOAD * capacity, seconds)
            # On a busy machine no rate is sure to be under capacity, but one call at a time is.
            calm = _Phase(client, cases)
            after = await (calm.open(capacity / 2, 3) if trial.long else calm.closed(1, step))
    phases += [*climb, over, after]
    trial.note("Capacity", capacity, "/s")
    trial.measure("Offered, against capacity", over.offered / capacity, "x", least=0.9 * _OVERLOAD)
    # Far more than the capacity would show that it was mismeasured, and that there was no overload.
    trial.measure(f"Goodput over {seconds} s", 100 * over.goodput / capacity, "%", least=80, most=125)
    trial.count("Replies checked in the overload", over.answered, least=1)
    trial.count("Wrong replies", sum(len(phase.waits[WRONG]) for phase in phases), most=0)
    trial.count("Other failures", sum(phase.failures for phase in phases), most=0)
    trial.count("Refusals straight afterwards, under capacity", len(after.waits[_REFUSED]), most=0)
    bound = 250 if cpu_share == 1 else 1000  # A throttled worker spends most of any wait paused.
    trial.measure("Calls then, p99", after.wait_ms(0.99, OK), "ms", most=bound)
    return over, phases


def overload(trial: Trial) -> None:
    """Prompts of 256 KB arrive at three times the capacity of one worker on one core."""
    cases = trial.cases(trial.slow_source).texts_of_size(8, 256_000)
    flags = () if trial.long else ("--max-queue-bytes", MIB // 2)
    with probes.server_on_one_core(trial.slow_source, *flags) as server, server.client() as client:
        limits, memory = client.info().limits, probes.PeakMemory(server.worker_pids()[0])
        over, phases = asyncio.run(_exceed_capacity(trial, server, cases, 3, trial.amount(1, 60)))
        trial.measure("Accepted calls, p99", over.wait_ms(0.99, OK), "ms", most=1.5 * limits["max-queue-ms"])
        trial.count("Refusals", len(over.waits[_REFUSED]), least=1)
        trial.measure("Refusals, p99", over.wait_ms(0.99, _REFUSED), "ms", most=100)
        refusals = sum(len(phase.waits[_REFUSED]) for phase in phases)
        counted = server.metric("tokend_requests_total", status="RESOURCE_EXHAUSTED")
        trial.require("The metric counts each", counted == refusals, f"({counted:.0f} of {refusals})")
        trial.count("Rise in memory", memory.rise() / MIB, "MiB", most=limits["max-inflight-bytes"] / MIB)
        probes.require_nothing_held(trial, server)
        probes.require_unharmed(trial, server)


def flood(trial: Trial) -> None:
    """Unary calls of 16 tokens arrive at three times the capacity of a worker held to 4% of a core."""
    cases = trial.cases(trial.source).texts(256, 16)
    with probes.server_on_one_core(trial.source) as server:
        memory = probes.PeakMemory(server.worker_pids()[0])
        with Bystander(plainly(server, ["gRPC"]), cases) as bystander:
            over, _ = asyncio.run(
                _exceed_capacity(trial, server, cases, 64, trial.amount(1, 5), _FLOOD_CPU_SHARE)
            )
        trial.note("Refusals", len(over.waits[_REFUSED]))
        own = over.wait_ms(0.99, OK, _REFUSED)
        if probes.is_on_grpcio():  # It sheds a backlog in C, whoever's calls are in it.
            trial.measure("The flood's own p99", own, "ms", most=_FLOOD_WAIT_MS)
            bystander.report(trial, "Another caller", 1, None, ["gRPC CANCELLED", "gRPC RESOURCE_EXHAUSTED"])
        else:  # Refusing so small a call costs as much as answering it, so the backlog waits in its caller.
            trial.note("The flood's own p99", own, "ms")
            bystander.report(trial, "Another caller", 1, _FLOOD_WAIT_MS)
        trial.count("Rise in memory", memory.rise() / MIB, "MiB", most=256)
        probes.require_nothing_held(trial, server)
        probes.require_unharmed(trial, server)


def short_beside_long(trial: Trial) -> None:
    """Short requests, 200 a second, beside four callers that send 1 MB prompts without pause."""
    cases, seconds = trial.cases(trial.slow_source), trial.amount(2, 15)
    shorts, longs = cases.texts(256, 48), cases.texts_of_size(4, MIB)

    async def offer(address: str) -> tuple[_Phase, _Phase, _Phase]:
        async with AsyncClient(address) as quick, AsyncClient(address) as bulk:
            await _Phase(quick, shorts).closed(1, 0.1)
            alone = await _Phase(bulk, longs).closed(1, trial.amount(1, 2))
            together = _Phase(quick, shorts).open(200, seconds), _Phase(bulk, longs).closed(4, seconds)
            return alone, *await asyncio.gather(*together)

    with Server(trial.slow_source) as server:
        alone, short, long = phases = asyncio.run(offer(server.address))
        trial.note("One long encode, alone", one_long := alone.wait_ms(0.5, OK), "ms")
        trial.count("Long prompts answered", len(long.waits[OK]), least=4)
        trial.count("Short requests answered", len(short.waits[OK]), least=200 * seconds)
        trial.note("Short requests, p50", short.wait_ms(0.5, OK), "ms")
        trial.measure("Short requests, p99", short.wait_ms(0.99, OK), "ms", most=one_long / 8)
        trial.count("Wrong replies", sum(len(p.waits[WRONG]) for p in phases), most=0)
        trial.count("Failed calls", sum(p.failures + len(p.waits[_REFUSED]) for p in phases), most=0)
        probes.require_unharmed(trial, server)
