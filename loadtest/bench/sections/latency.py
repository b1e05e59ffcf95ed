"""One call at a time, against the size of the prompt."""

import contextlib
import math
from itertools import pairwise
from pathlib import Path
from statistics import median

from loadtest.bench import callers, plots
from loadtest.bench.contenders import SIDECAR, TOKEND, VLLM
from loadtest.bench.lab import Lab
from loadtest.bench.report import Section, Target, number, ratio, size_name, table
from loadtest.bench.texts import KB, Fresh
from loadtest.bench.turns import Contender, in_turns, timed

# For each size: how many prompts, and how many in a turn.
_PROMPTS = {
    256: (400, 50),
    KB: (280, 40),
    4 * KB: (160, 20),
    16 * KB: (40, 8),
    128 * KB: (28, 4),
    1024 * KB: (3, 1),
}
_LONG = 128 * KB


def measure(lab: Lab) -> Section:
    fresh = Fresh()
    warm = fresh.take(_LONG, 12) + fresh.take(KB, 500)
    texts = {size: fresh.take(size, count) for size, (count, _) in _PROMPTS.items()}
    with contextlib.ExitStack() as stack:
        contenders = _servers(stack, lab, lab.gemma)
        if lab.vllm_rs:
            exchange = stack.enter_context(callers.http_caller(stack.enter_context(lab.vllm()).address))
            contenders[VLLM] = timed(
                lambda text: callers.rendered_ids(
                    exchange(callers.http_request(callers.COMPLETIONS, prompt=text))
                )
            )
        contenders |= {name: stack.enter_context(lab.in_process(name))[0] for name in lab.libraries}
        medians: dict[str, dict[int, float]] = {name: {} for name in contenders}
        for size, (_, per_turn) in _PROMPTS.items():
            for name, seconds in in_turns(
                contenders, warm if size == 256 else [], texts[size], per_turn
            ).items():
                medians[name][size] = 1000 * median(seconds)
    _plot(lab, medians)

    with contextlib.ExitStack() as stack:
        qwen = in_turns(_servers(stack, lab, lab.qwen), warm, texts[_LONG], 4)
    qwen_ms = {name: 1000 * median(seconds) for name, seconds in qwen.items()}
    lone, empty = _beside_an_empty_call(lab)

    wins = "; ".join(
        f"{library} {_wins_from(medians[TOKEND], medians[library])}" for library in lab.libraries
    )
    rows = [
        [name + " (in-process)" * (name in lab.libraries), *row.values()] for name, row in medians.items()
    ]
    markdown = f"""
## Latency against prompt size

Median milliseconds of one call at a time, from a `str` to the caller's result, over loopback TCP. For
tokend that result is the ids' buffer, and for a library its own result object; for neither is it a Python
list.

![Latency against prompt size](images/latency.png)

{table(["", *map(size_name, _PROMPTS)], rows)}

Offloading starts to win against {wins}.

On Qwen 3, which the library engine serves, 128 KB takes {_listed(qwen_ms)}. A lone 4 KB call through the
client takes {number(lone)} ms, and an empty grpcio round trip {number(empty)} ms. The difference is the
kernel, the payload and the deadline, and then tokend's own Python, which runs from cold processor caches.
"""
    long = {name: row[_LONG] for name, row in medians.items()}
    fastest = min(long[library] for library in lab.libraries) if lab.peer_python else None
    targets = [
        Target("128 KB round trip, against the fastest library in-process", ratio(fastest, long[TOKEND]), 2),
        Target("128 KB round trip, against `vllm-rs render`", ratio(long.get(VLLM), long[TOKEND]), 5),
        Target("128 KB round trip, against the plain sidecar", ratio(long.get(SIDECAR), long[TOKEND]), 5),
        Target("The same on Qwen 3", ratio(qwen_ms.get(SIDECAR), qwen_ms[TOKEND]), 20),
        Target("A lone 4 KB call, over an empty grpcio round trip", lone / empty, 1.3, at_most=True),
    ]
    return Section(markdown, targets)


def _servers(stack: contextlib.ExitStack, lab: Lab, model: Path) -> dict[str, Contender]:
    client = stack.enter_context(stack.enter_context(lab.tokend(model=model)).client())
    servers = {TOKEND: timed(lambda text: client.encode(text).buffer)}
    if lab.peer_python:
        channel = stack.enter_context(
            callers.channel_to(stack.enter_context(lab.plain_sidecar(model)).address)
        )
        servers[SIDECAR] = timed(callers.sidecar_method(channel), lambda reply: reply.ids)
    return servers


def _beside_an_empty_call(lab: Lab) -> tuple[float, float]:
    fresh = Fresh()
    lone: list[float] = []
    empty: list[float] = []
    with (
        lab.tokend() as server,
        server.client() as client,
        lab.empty_server() as peer,
        callers.channel_to(peer.address) as channel,
    ):
        encode, nothing = (
            timed(lambda text: client.encode(text).buffer),
            timed(channel.unary_unary(callers.ENCODE)),
        )
        for turn in range(50):
            ours, floor = encode(fresh.take(4 * KB, 50))[0], nothing([b""] * 50)[0]
            if turn >= 10:
                lone, empty = lone + ours, empty + floor
    return 1000 * median(lone), 1000 * median(empty)


def _wins_from(ours: dict[int, float], theirs: dict[int, float]) -> str:
    """Where the two lines of the plot last cross."""
    lead = {size: math.log(theirs[size] / ours[size]) for size in ours}
    if lead[max(lead)] <= 0:
        return "never"
    for small, large in reversed(list(pairwise(lead))):
        if lead[small] <= 0:
            crossing = small * (large / small) ** (lead[small] / (lead[small] - lead[large]))
            return f"at about {crossing / KB:.2g} KB"
    return "at every size"


def _listed(milliseconds: dict[str, float]) -> str:
    return " and ".join(f"{number(value)} ms through {name}" for name, value in milliseconds.items())


def _plot(lab: Lab, medians: dict[str, dict[int, float]]) -> None:
    title = "Median time to encode one Gemma 3 prompt (solid: over a socket; dashed: in-process)"
    with plots.panels(lab.images / "latency.png", [title], height=4.8) as [panel]:
        plots.log_lines(panel, medians, dashed=lab.libraries)
        panel.set_xticks(list(_PROMPTS), [size_name(size) for size in _PROMPTS])
        panel.set_xticks([], minor=True)
        panel.set(xlabel="prompt size", ylabel="milliseconds")
        panel.legend(frameon=False)
