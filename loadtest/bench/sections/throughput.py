"""Many requests at once from Python, what each design choice buys, and the sizing that follows."""

import contextlib
from statistics import median

import uvloop

from loadtest.bench import contenders
from loadtest.bench.contenders import CALLERS, SIDECAR, TOKEND, VLLM
from loadtest.bench.lab import Lab, cpu_seconds
from loadtest.bench.report import require_same_ids, size_name, table
from loadtest.bench.texts import KB, Fresh, digest
from loadtest.load_generator import closed_loop

# For each row: the server, its flags, and whether the client coalesces calls.
Variant = tuple[str, list[str], bool]
_VARIANTS: dict[str, Variant] = {
    TOKEND: (TOKEND, [], True),
    "tokend, unary": (TOKEND, [], False),
    "tokend, `--batch-bytes=0`": (TOKEND, ["--batch-bytes=0"], True),
    "tokend, `--engine=library`": (TOKEND, ["--engine=library"], True),
    VLLM: (VLLM, [], True),
    SIDECAR: (SIDECAR, [], True),
}
_ROUNDS = 5


def measure(lab: Lab) -> str:
    rows = []
    for size in (256, 4 * KB, 128 * KB):
        variants = _VARIANTS if size == 256 else {TOKEND: _VARIANTS[TOKEND]}
        for name, (rate, cost) in uvloop.run(_saturate(lab, variants, size)).items():
            rows.append([name, size_name(size), rate, 1e6 * cost])
    return f"""
## Sizing

{CALLERS} asyncio callers in one process, which tokend's client coalesces onto a stream.
The plain sidecar is grpc.aio, a thread pool and
`tokenizers` 0.23.

{table(["", "Prompt", "Requests a second", "Server CPU a request, µs"], rows)}
"""


async def _saturate(lab: Lab, variants: dict[str, Variant], size: int) -> dict[str, tuple[float, float]]:
    """For each: requests a second, and the server's CPU seconds for each request."""
    fresh = Fresh()
    count = fresh.left(size) // (_ROUNDS + 1) // lab.size(1, 14)
    rates: dict[str, list[float]] = {name: [] for name in variants}
    async with contextlib.AsyncExitStack() as stack:
        servers = {
            name: await stack.enter_async_context(contenders.start(lab, server, *flags, coalesce=coalesce))
            for name, (server, flags, coalesce) in variants.items()
        }
        cpu = dict.fromkeys(variants, 0.0)
        for is_warm in [False] + [True] * _ROUNDS:
            texts, digests = fresh.take(size, count), {}
            for name, running in servers.items():
                before = cpu_seconds(*running.pids)
                rate, results = await closed_loop(running.encode, texts, CALLERS)
                if is_warm:
                    rates[name].append(rate)
                    cpu[name] += cpu_seconds(*running.pids) - before
                digests[name] = digest(map(contenders.ids_of, results))
                del results  # Or the next contender's collections would walk them.
            require_same_ids(digests)
    return {name: (median(rates[name]), cpu[name] / (count * _ROUNDS)) for name in variants}
