"""One call at a time from Python, by model, route and size."""

import contextlib
import math
from collections.abc import Callable
from itertools import pairwise
from statistics import median
from typing import Any

from loadtest.bench import callers, plots
from loadtest.bench.contenders import SIDECAR, VLLM
from loadtest.bench.lab import LIBRARIES, Lab
from loadtest.bench.models import HEADLINE, TITLES
from loadtest.bench.report import number, size_name, table, times
from loadtest.bench.texts import KB, Fresh
from loadtest.bench.turns import Contender, in_turns, timed

_LONG = 128 * KB
# For each size: how many prompts, and how many in a turn.
_PROMPTS = {256: (400, 50), KB: (200, 40), 4 * KB: (160, 20), 16 * KB: (32, 8), _LONG: (24, 4)}
_TABLED = (256, 4 * KB, _LONG)
_GRPC, _HTTP = "gRPC", "HTTP"
# Milliseconds, by contender and size.
Medians = dict[str, dict[int, float]]


def measure(lab: Lab) -> str:
    results = {model: _measure(lab, model) for model in TITLES}
    rows = [
        [
            f"{size_name(size)} {kind}",
            route,
            *(_beside(each[kind][route][size], each[kind][VLLM][size]) for each in results.values()),
        ]
        for kind in ("prompt", "chat")
        for size in _TABLED
        for route in ((_GRPC, _HTTP) if kind == "prompt" else (_HTTP,))
    ]
    leads = []
    for model, each in results.items():
        long = {name: sizes[_LONG] for name, sizes in each["prompt"].items()}
        fastest = min(long.keys() & set(LIBRARIES), key=long.__getitem__)
        leads.append(f"{times(long[fastest], long[_GRPC])} on {TITLES[model]} ({fastest})")
    headline = results[HEADLINE]["prompt"]
    _plot(lab, headline)
    wins = ", ".join(f"{library} {_wins_from(headline[_GRPC], headline[library])}" for library in LIBRARIES)
    return f"""
## Latency

Milliseconds of a lone call, and tokend's speed as a multiple of `vllm-rs render`'s. gRPC goes through the
Python client; HTTP, for both servers, through a raw socket, from the request's bytes to the reply's.
A chat is one message.

{table(["", "", *TITLES.values()], rows)}

Against the fastest library in-process, a 128 KB round trip over gRPC runs at {", ".join(leads)}.
Offloading beats {wins}.

![Latency against prompt size](images/latency.png)
"""


def _measure(lab: Lab, model: str) -> dict[str, Medians]:
    with contextlib.ExitStack() as stack:
        # A server for each route, since both get the same prompts.
        client = stack.enter_context(stack.enter_context(lab.tokend(model=model)).client())
        prompts = {_GRPC: timed(lambda text: client.encode(text).buffer)}
        chats = {}
        addresses = {
            _HTTP: stack.enter_context(lab.tokend(model=model)).http,
            VLLM: stack.enter_context(lab.vllm_rs(model=model)).address,
        }
        for name, address in addresses.items():
            exchange = stack.enter_context(callers.http_caller(address))
            prompts[name] = timed(
                exchange,
                callers.rendered_ids,
                lambda text: callers.http_request(callers.COMPLETIONS, model, prompt=text),
            )
            chats[name] = timed(
                exchange,
                callers.rendered_ids,
                lambda chat: callers.http_request(callers.CHAT, model, messages=chat),
            )
        for library in LIBRARIES:
            if model == HEADLINE or library != "tokenizers 0.23":
                prompts[library] = stack.enter_context(lab.in_process(library, model))[0]
        if model == HEADLINE:
            channel = stack.enter_context(
                callers.channel_to(stack.enter_context(lab.plain_sidecar()).address)
            )
            prompts[SIDECAR] = timed(callers.sidecar_method(channel), lambda reply: reply.ids)

        fresh = Fresh()

        def medians(
            contenders: dict[str, Contender], shape: Callable[[str], Any], warm: list[str]
        ) -> Medians:
            found: Medians = {name: {} for name in contenders}
            for size, (count, per_turn) in _PROMPTS.items():
                inputs = list(map(shape, fresh.take(size, lab.size(count, 2))))
                for name, seconds in in_turns(contenders, list(map(shape, warm)), inputs, per_turn).items():
                    found[name][size] = 1000 * median(seconds)
                warm = []
            return found

        warm = fresh.take(_LONG, lab.size(6, 1)) + fresh.take(256, lab.size(500, 5))
        return {
            "prompt": medians(prompts, str, warm),
            "chat": medians(
                chats, lambda text: [{"role": "user", "content": text}], fresh.take(256, lab.size(200, 5))
            ),
        }


def _beside(ours: float, theirs: float) -> str:
    return f"{number(ours)} ({times(theirs, ours)})"


def _wins_from(ours: dict[int, float], theirs: dict[int, float]) -> str:
    """Where the two lines of the plot last cross."""
    lead = {size: math.log(theirs[size] / ours[size]) for size in ours}
    if lead[max(lead)] <= 0:
        return "nowhere"
    for small, large in reversed(list(pairwise(lead))):
        if lead[small] <= 0:
            crossing = small * (large / small) ** (lead[small] / (lead[small] - lead[large]))
            return f"from {number(float(f'{crossing / KB:.2g}'))} KB"
    return "at every size"


def _plot(lab: Lab, medians: Medians) -> None:
    title = f"Median time to encode one {TITLES[HEADLINE]} prompt (solid: over a socket; dashed: in-process)"
    lines = {"tokend" if name == _GRPC else name: line for name, line in medians.items() if name != _HTTP}
    with plots.panels(lab.images / "latency.png", [title], height=4.8) as [panel]:
        plots.log_lines(panel, lines, dashed=LIBRARIES)
        panel.set_xticks(list(_PROMPTS), [size_name(size) for size in _PROMPTS])
        panel.set_xticks([], minor=True)
        panel.set(xlabel="prompt size", ylabel="milliseconds")
        panel.legend(frameon=False)
