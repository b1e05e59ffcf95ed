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
    # Matches the names of the figures that its row of the report shows.
    headlines: str


def _described(*rows: tuple[Callable[[Trial], None], str]) -> dict[str, Scenario]:
    """Each by its function's name and docstring."""
    return {run.__name__.replace("_", "-"): Scenario(run, run.__doc__ or "", shown) for run, shown in rows}


ISOLATION = {
    name: Scenario(rudeness.run, rudeness.fault, "longest wait")
    for name, rudeness in isolation.RUDENESS.items()
} | _described(
    (turnover.fatal_request, "workers killed"),
    (turnover.keep_alive, "Keep-alive callers: (calls|refused)|longest wait"),
    (turnover.pipelined_drain, "requests: refused"),
    (turnover.supervisor_memory, "Growth|Loads"),
)
SCENARIOS = ISOLATION | _described(
    (stalls.stalls, "^Requests|^The longest"),
    (stalls.library_stalls, "^The longest"),
    (crashes.kill, "Slowest|Failed"),
    (crashes.kill_unix, "Slowest|Failed"),
    (crashes.freeze, "Slowest|Failed"),
    (crashes.rolling_restart, "Longest|Failed"),
    (crashes.restarts, "Restarts|Growth in memory"),
    (reloads.reload, "as ok|Failed|Slowest call|Growth in memory"),
    (reloads.reload_unix, "Failed|Slowest call"),
    (overload.overload, "Goodput|(Accepted calls|Refusals), p99"),
    (overload.flood, "Goodput|own p99|longest"),
    (overload.short_beside_long, "Short requests, p99"),
    (fairness.fair_share, "polite caller: (p99|refused)"),
    (fairness.stop_strings, "Rise|longest"),
    (memory.memory_limit, "peak"),
    (callers.never_read, "Rise|Time to drop"),
    (callers.cancel, "server's memory"),
    (resets.million_cancels, "Growth"),
    (deadlines.step_deadlines, "in all"),
    (limits.over_limit, "Workers lost"),
    (scaling.scaling, "^Text"),
    (soak.soak, "Duration|checked|Growth in the server"),
)
