"""One call at a time, against the size of the prompt."""

from collections.abc import Sequence
from pathlib import Path
from statistics import median

from loadtest.bench import callers, plots
from loadtest.bench.contenders import SIDECAR, TOKEND, VLLM
from loadtest.bench.lab import Lab
from loadtest.bench.report import Section, Target, number, ratio, require_same_ids, size_name, table
from loadtest.bench.texts import KB, Fresh, digest

_PROMPTS = {256: 400, KB: 300, 4 * KB: 200, 16 * KB: 60, 128 * KB: 21, 1024 * KB: 3}
_LONG = 128 * KB
Timing = tuple[list[float], str]


def measure(lab: Lab) -> Section:
    fresh = Fresh()
    warm = fresh.take(_LONG, 12) + fresh.take(KB, 500)
    sizes = [size for size, count in _PROMPTS.items() for _ in range(count)]
    texts = [text for size, count in _PROMPTS.items() for text in fresh.take(size, count)]

    runs = _over_the_network(lab, lab.gemma, warm, texts)
    if lab.vllm_rs:
        runs[VLLM] = _through_vllm(lab, warm, texts)
    for library in lab.libraries:
        run = lab.in_process(library, warm, texts)
        runs[library] = run["seconds"], run["digest"]
    require_same_ids({name: ids for name, (_, ids) in runs.items()})
    medians = {
        name: {
            size: 1000 * median(s for s, of in zip(seconds, sizes, strict=True) if of == size)
            for size in _PROMPTS
        }
        for name, (seconds, _) in runs.items()
    }
    _plot(lab, medians)

    qwen = _over_the_network(
        lab, lab.qwen, warm, [text for text, of in zip(texts, sizes, strict=True) if of == _LONG]
    )
    require_same_ids({name: ids for name, (_, ids) in qwen.items()})
    qwen_ms = {name: 1000 * median(seconds) for name, (seconds, _) in qwen.items()}
    lone, empty = _beside_an_empty_call(lab)

    wins = "; ".join(
        f"{library}, {_wins_from(medians[TOKEND], medians[library])}" for library in lab.libraries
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

Where offloading starts to win against each library: {wins}.

On Qwen 3, which the library engine serves, 128 KB takes {_listed(qwen_ms)}. In alternating rounds, a lone 4
KB call through the client takes {number(lone)} ms, and an empty grpcio round trip {number(empty)} ms.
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


def _over_the_network(lab: Lab, model: Path, warm: Sequence[str], texts: Sequence[str]) -> dict[str, Timing]:
    runs = {}
    with lab.tokend(model=model) as server, server.client() as client:
        seconds, buffers = callers.time_each(lambda text: client.encode(text).buffer, [*warm, *texts])
        runs[TOKEND] = seconds[len(warm) :], digest(buffers[len(warm) :])
    if lab.peer_python:
        with lab.plain_sidecar(model) as peer, callers.channel_to(peer.address) as channel:
            seconds, replies = callers.time_each(callers.sidecar_method(channel), [*warm, *texts])
            runs[SIDECAR] = seconds[len(warm) :], digest(reply.ids for reply in replies[len(warm) :])
    return runs


def _through_vllm(lab: Lab, warm: Sequence[str], texts: Sequence[str]) -> Timing:
    with lab.vllm() as peer, callers.http_caller(peer.address) as exchange:
        seconds, encodings = callers.time_each(
            lambda text: callers.rendered_ids(
                exchange(callers.http_request(callers.COMPLETIONS, prompt=text))
            ),
            [*warm, *texts],
        )
    return seconds[len(warm) :], digest(encodings[len(warm) :])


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
        nothing = channel.unary_unary(callers.ENCODE)
        for round_number in range(20):
            ours, _ = callers.time_each(lambda text: client.encode(text).buffer, fresh.take(4 * KB, 125))
            floor, _ = callers.time_each(nothing, [b""] * 125)
            if round_number >= 4:
                lone, empty = lone + ours, empty + floor
    return 1000 * median(lone), 1000 * median(empty)


def _wins_from(ours: dict[int, float], theirs: dict[int, float]) -> str:
    losses = [size for size in ours if ours[size] >= theirs[size]]
    larger = [size for size in ours if size > max(losses, default=0)]
    if not larger:
        return "never"
    return f"between {size_name(max(losses))} and {size_name(larger[0])}" if losses else "at every size"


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
