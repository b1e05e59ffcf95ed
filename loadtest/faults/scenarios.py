"""Every scenario by name, in running order. A scenario's docstring is its line in the report."""

from collections.abc import Callable

from loadtest.faults import (
    callers,
    crashes,
    deadlines,
    fairness,
    limits,
    memory,
    overload,
    resets,
    scaling,
    soak,
)
from loadtest.faults.trial import Trial

SCENARIOS: dict[str, Callable[[Trial], None]] = {
    scenario.__name__.replace("_", "-"): scenario
    for scenario in (
        crashes.kill,
        crashes.kill_unix,
        crashes.freeze,
        crashes.rolling_restart,
        crashes.restarts,
        overload.overload,
        overload.flood,
        overload.short_beside_long,
        fairness.fair_share,
        fairness.stop_strings,
        fairness.repeated_boundary,
        memory.memory_limit,
        callers.never_read,
        callers.cancel,
        resets.million_cancels,
        deadlines.step_deadlines,
        limits.over_limit,
        scaling.scaling,
        soak.soak,
    )
}
