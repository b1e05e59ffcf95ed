"""Latency against offered load, open-loop."""

import gc
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

import grpc
import uvloop

from loadtest.bench import contenders, plots
from loadtest.bench.lab import Lab
from loadtest.bench.report import number, percentile
from loadtest.bench.texts import Fresh
from loadtest.load_generator import closed_loop, open_loop, random_gaps
from tokend_client import Overloaded

_RATES = (500, 1000, 2000, 4000, 8000, 16_000, 32_000, 48_000, 64_000, 96_000, 128_000)
_SECONDS = 2
_WARM_UP = 3000
# A median this long means that the queue only grows.
_SATURATED_MS = 20


def measure(lab: Lab) -> str:
    curves = {name: uvloop.run(_climb(lab, name)) for name in contenders.NAMES}
    with plots.panels(lab.images / "load.png", ["Median", "p99"]) as axes:
        for index, panel in enumerate(axes):
            plots.log_lines(
                panel, {n: {rate: ms[index] for rate, ms in curve.items()} for n, curve in curves.items()}
            )
            panel.set_xlabel("256 B requests offered a second")
        axes[0].set_ylabel("milliseconds")
        axes[0].legend(frameon=False)
    reach = []
    for name, curve in curves.items():
        if kept_up := [rate for rate, (middle, _) in curve.items() if middle <= _SATURATED_MS]:
            reach.append(f"{name} {kept_up[-1]:,} (p99 {number(curve[kept_up[-1]][1])} ms)")
    return f"""
## Latency against load

256 B texts arrive at random from one Python caller, open-loop, and latency counts from when each was due.
The highest rates sustained: {", ".join(reach)}.

![Latency against offered load](images/load.png)
"""


async def _climb(lab: Lab, name: str) -> dict[int, tuple[float, float]]:
    curve: dict[int, tuple[float, float]] = {}
    rates = list(lab.size(_RATES, _RATES[:1]))
    while rates:
        # A new server whenever the corpus runs out, so that no text is ever a repeat.
        fresh = Fresh()
        most = fresh.left(256) - _WARM_UP
        async with contenders.start(lab, name) as server:
            await closed_loop(server.encode, fresh.take(256, lab.size(_WARM_UP, 16)), 16)
            while rates and (count := min(rates[0] * _SECONDS, most)) <= fresh.left(256):
                rate = rates.pop(0)
                try:
                    seconds = await _offer(server.encode, fresh.take(256, count), rate)
                except ExceptionGroup as failures:
                    if failures.subgroup((grpc.RpcError, Overloaded)) is None:
                        raise
                    return curve
                curve[rate] = 1000 * percentile(seconds, 0.5), 1000 * percentile(seconds, 0.99)
                if curve[rate][0] > _SATURATED_MS:
                    return curve
    return curve


async def _offer(encode: Callable[[str], Awaitable[Any]], texts: Sequence[str], rate: int) -> list[float]:
    seconds: list[float] = []
    gc.collect()
    gc.disable()  # The caller's pauses are not the server's.
    try:
        await open_loop(encode, texts, random_gaps(rate), lambda wait, _: seconds.append(wait), spin=True)
    finally:
        gc.enable()
    return seconds
