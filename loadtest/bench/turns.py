"""Times contenders in turns, so that a machine whose speed drifts is equally unkind to all of them."""

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from loadtest.bench.report import require_same_ids
from loadtest.bench.texts import digest

# From some inputs to the seconds that each took, and a digest of the results.
Contender = Callable[[Sequence[Any]], tuple[list[float], str]]


def timed(
    call: Callable[[Any], Any],
    ids_of: Callable[[Any], Iterable[int]] = lambda ids: ids,
    prepare: Callable[[Any], Any] = lambda value: value,
) -> Contender:
    """Only `call` is timed."""

    def run(inputs: Sequence[Any]) -> tuple[list[float], str]:
        seconds, digests = [], ""
        for value in map(prepare, inputs):
            started = time.perf_counter()
            result = call(value)
            seconds.append(time.perf_counter() - started)
            digests += digest([ids_of(result)])
            del result  # Or each call would pay for fresh pages.
        return seconds, digests

    return run


def in_turns(
    contenders: Mapping[str, Contender], warm: Sequence[Any], inputs: Sequence[Any], per_turn: int
) -> dict[str, list[float]]:
    """Each contender's seconds for each input. They must agree on every result."""
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for run in contenders.values():
        run(warm)
    for start in range(0, len(inputs), per_turn):
        digests = {}
        for name, run in contenders.items():
            times, digests[name] = run(inputs[start : start + per_turn])
            seconds[name] += times
        require_same_ids(digests)
    return seconds
