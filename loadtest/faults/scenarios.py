"""Every scenario by name, in running order. A scenario's docstring is its line in the report."""

from collections.abc import Callable
from typing import NamedTuple

from loadtest.faults import (
    callers,
    crashes,
    deadlines,
    fairness,
    limits,
    memory,
    overload,
    reloads,
    resets,
    scaling,
    soak,
)
from loadtest.faults.trial import Trial


class Scenario(NamedTuple):
    run: Callable[[Trial], None]
    # Matches the names of the figures that its row of the report shows.
    headlines: str


SCENARIOS = {
    run.__name__.replace("_", "-"): Scenario(run, headlines)
    for run, headlines in (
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
        (fairness.fair_share, "polite caller: (p99|none)"),
        (fairness.stop_strings, "Rise|longest"),
        (fairness.repeated_boundary, "longest"),
        (memory.memory_limit, "peak"),
        (callers.never_read, "Rise|Time to drop"),
        (callers.cancel, "server's memory"),
        (resets.million_cancels, "Growth"),
        (deadlines.step_deadlines, "in all"),
        (limits.over_limit, "Workers lost"),
        (scaling.scaling, "^Text"),
        (soak.soak, "Duration|checked|Growth in the server"),
    )
}
