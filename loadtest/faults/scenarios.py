"""Every scenario by name, in running order."""

from collections.abc import Callable
from typing import NamedTuple

from loadtest.faults import (
    callers,
    crashes,
    deadlines,
    fairness,
    isolation,
    limits,
    memory,
    overload,
    reloads,
    resets,
    scaling,
    soak,
    stalls,
    turnover,
)
from loadtest.faults.trial import Trial


class Scenario(NamedTuple):
    run: Callable[[Trial], None]
    fault: str
    # Matches the name of the figure that its row of the report shows.
    headline: str


def _described(*rows: tuple[Callable[[Trial], None], str]) -> dict[str, Scenario]:
    """Each by its function's name and docstring."""
    return {run.__name__.replace("_", "-"): Scenario(run, run.__doc__ or "", shown) for run, shown in rows}


ISOLATION = {
    name: Scenario(rudeness.run, rudeness.fault, "longest wait")
    for name, rudeness in isolation.RUDENESS.items()
} | _described(
    (turnover.fatal_request, "workers killed"),
    (turnover.keep_alive, "longest wait"),
    (turnover.pipelined_drain, "refused or failed"),
    (turnover.supervisor_memory, "Growth"),
)
SCENARIOS = ISOLATION | _described(
    (stalls.stalls, "^Requests$"),
    (stalls.library_stalls, "^Requests$"),
    (crashes.kill, "Slowest replacement"),
    (crashes.kill_unix, "Slowest replacement"),
    (crashes.freeze, "Slowest replacement"),
    (crashes.rolling_restart, "Longest call"),
    (crashes.restarts, "Growth in memory"),
    (reloads.reload, "Slowest call"),
    (reloads.reload_unix, "Slowest call"),
    (overload.overload, "Goodput"),
    (overload.flood, "Goodput"),
    (overload.short_beside_long, "Short requests, p99"),
    (fairness.fair_share, "polite caller: p99"),
    (fairness.stop_strings, "longest wait"),
    (memory.memory_limit, "peak memory"),
    (callers.never_read, "Rise in memory"),
    (callers.cancel, "Growth in the server's memory"),
    (resets.million_cancels, "Growth"),
    (deadlines.step_deadlines, "Streams in all"),
    (limits.over_limit, "Workers lost"),
    (scaling.scaling, "^Text.*time"),
    (soak.soak, "Duration"),
)
