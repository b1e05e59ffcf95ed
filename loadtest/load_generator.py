"""The load generator of the benchmarks and the fault suite. A workload is a call and its inputs."""

import asyncio
import itertools
import math
import os
import random
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator
from typing import Any, TypeVar

T = TypeVar("T")
R = TypeVar("R")


async def closed_loop(
    call: Callable[[T], Awaitable[R]], inputs: Iterable[T], callers: int
) -> tuple[float, list[R]]:
    """Each caller has one call in flight. Gives the calls a second, and the results in order."""
    results: list[Any] = []
    turns = enumerate(inputs)

    async def caller() -> None:
        for index, value in turns:
            results.append(None)
            results[index] = await call(value)

    started = time.perf_counter()
    await asyncio.gather(*(caller() for _ in range(callers)))
    return len(results) / (time.perf_counter() - started), results


async def open_loop(
    call: Callable[[T], Awaitable[object]],
    inputs: Iterable[T],
    gaps: Iterable[float],
    on_reply: Callable[[float, Any], object],
    *,
    most_waiting: float = math.inf,
    spin: bool = False,
) -> int:
    """Calls arrive `gaps` apart, whether or not earlier ones have been answered.

    `on_reply` gets each latency and result. Latency counts from when the call was due, so a generator that
    falls behind hides nothing. Gives the number of arrivals that were dropped for `most_waiting`.
    With `spin` it burns a core, since timers are too coarse for gaps under a millisecond.
    """
    waiting = dropped = 0

    async def arrive(value: T, due: float) -> None:
        nonlocal waiting
        result = await call(value)
        waiting -= 1
        on_reply(time.perf_counter() - due, result)

    due = time.perf_counter()
    async with asyncio.TaskGroup() as calls:
        for number, (value, gap) in enumerate(zip(inputs, gaps, strict=False)):
            due += gap
            if spin:
                while time.perf_counter() < due:
                    os.sched_yield()
                    await asyncio.sleep(0)
            elif (early := due - time.perf_counter()) > 0 or number % 64 == 0:
                await asyncio.sleep(early)
            if waiting < most_waiting:
                waiting += 1
                calls.create_task(arrive(value, due))
            else:
                dropped += 1
    return dropped


def even_gaps(rate: float) -> Iterator[float]:
    return itertools.repeat(1 / rate)


def random_gaps(rate: float) -> Iterator[float]:
    """A Poisson process, the same on every run."""
    return map(random.Random(rate).expovariate, itertools.repeat(rate))


def for_seconds(inputs: Iterable[T], seconds: float) -> Iterator[T]:
    """The inputs, over and over, until the time is up."""
    end = time.perf_counter() + seconds
    return itertools.takewhile(lambda _: time.perf_counter() < end, itertools.cycle(inputs))
