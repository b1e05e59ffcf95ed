"""Many short requests at once, what each design choice buys, and the sizing that follows."""

import contextlib
import math
import re
import struct
import subprocess
import time
from statistics import median
from typing import Any

import uvloop

from loadtest.bench import callers, contenders
from loadtest.bench.contenders import CALLERS, SIDECAR, TOKEND, VLLM
from loadtest.bench.lab import ALL_CORES, WORK, Lab, cpu_seconds
from loadtest.bench.report import Section, Target, number, ratio, require_same_ids, table
from loadtest.bench.texts import KB, Fresh, digest
from tokend_client.proto.wire_pb2 import EncodeRequest

_COALESCED, _UNARY, _TWO_WORKERS = "tokend", "tokend, unary calls", "tokend, two workers"
# For each row: the server, its flags, and how it is placed and called.
Variant = tuple[str, list[str], dict[str, Any]]
_VARIANTS: dict[str, Variant] = {
    _COALESCED: (TOKEND, [], {}),
    "tokend, batching off": (TOKEND, ["--batch-bytes=0"], {}),
    "tokend, library engine": (TOKEND, ["--engine=library"], {}),
    "tokend, library engine, batching off": (TOKEND, ["--engine=library", "--batch-bytes=0"], {}),
    _UNARY: (TOKEND, [], {"coalesce": False}),
    _TWO_WORKERS: (TOKEND, [], {"cores": ALL_CORES[:2]}),
    SIDECAR: (SIDECAR, [], {}),
    VLLM: (VLLM, [], {}),
}
_ROUNDS, _HEADROOM = 5, 0.6
_H2LOAD_ROUNDS, _H2LOAD_CALLS = 15, 5000


def measure(lab: Lab) -> Section:
    usable = {name: variant for name, variant in _VARIANTS.items() if variant[0] in contenders.available(lab)}
    short, alone = uvloop.run(_saturate(lab, usable, 256)), {TOKEND: _VARIANTS[_COALESCED]}
    rates = {name: rate for name, (rate, _) in short.items()}
    native = _from_h2load(lab) if lab.h2load else {}
    sized = {
        "256 B, coalesced": short[_COALESCED][1],
        "256 B, unary": short[_UNARY][1],
        "4 KB, coalesced": uvloop.run(_saturate(lab, alone, 4 * KB))[TOKEND][1],
        "128 KB": uvloop.run(_saturate(lab, alone, 128 * KB))[TOKEND][1],
    }
    sizing = [[name, 1 / cost, f"{math.ceil(1e6 * cost / _HEADROOM):,}"] for name, cost in sized.items()]
    rows = [[name, rate, 1e6 * cost] for name, (rate, cost) in short.items()]
    markdown = f"""
## Many short requests

{CALLERS} asyncio callers in one process, each awaiting one 256 B text after another; the median of
{_ROUNDS} rounds. tokend's client coalesces them onto a stream, unless the row says unary. With two workers,
the caller shares its core with them, and is the limit.

{table(["", "Requests a second", "Server CPU a request, µs"], rows)}

Unary calls from `h2load`, 64 in flight, in alternating rounds. It repeats one 256 B text, so these are
**cache hits**; they measure the cost of a call.

{table(["", "Calls a second"], [[name, rate] for name, rate in native.items()])}

## Sizing

Requests for each second of a worker's CPU, under load. The last column is arithmetic, not a measurement:
the cores for a million requests a second, with each kept {_HEADROOM:.0%} busy.

{table(["Prompt", "Requests a second a core", "Cores for a million"], sizing)}

One Python caller sends about {number(rates[_COALESCED])} a second at most, so such a load has many callers
too.
"""
    ours = rates[_COALESCED]
    targets = [
        Target(
            "Unary 256 B rate, against an empty handler",
            ratio(native.get(TOKEND), native.get("empty handler")),
            0.75,
        ),
        Target("Coalesced 256 B rate, against the plain sidecar", ratio(ours, rates.get(SIDECAR)), 15),
        Target("Coalesced 256 B rate, against `vllm-rs render`", ratio(ours, rates.get(VLLM)), 1),
    ]
    return Section(markdown, targets)


async def _saturate(lab: Lab, variants: dict[str, Variant], size: int) -> dict[str, tuple[float, float]]:
    """For each: requests a second, and the server's CPU seconds for each request."""
    fresh = Fresh()
    count = fresh.left(size) // (_ROUNDS + 1)
    rates: dict[str, list[float]] = {name: [] for name in variants}
    async with contextlib.AsyncExitStack() as stack:
        servers = {
            name: await stack.enter_async_context(contenders.start(lab, server, *flags, **how))
            for name, (server, flags, how) in variants.items()
        }
        cpu = dict.fromkeys(variants, 0.0)
        for is_warm in [False] + [True] * _ROUNDS:
            texts, digests = fresh.take(size, count), {}
            for name, running in servers.items():
                before = cpu_seconds(*running.pids)
                rate, results = await callers.closed_loop(running.encode, texts, CALLERS)
                if is_warm:
                    rates[name].append(rate)
                    cpu[name] += cpu_seconds(*running.pids) - before
                digests[name] = digest(map(contenders.ids_of, results))
                del results  # Or the next contender's collections would walk them.
            require_same_ids(digests)
    return {name: (median(rates[name]), cpu[name] / (count * _ROUNDS)) for name in variants}


def _from_h2load(lab: Lab) -> dict[str, float]:
    request = EncodeRequest(text=Fresh().take(256, 100)[-1].encode()).SerializeToString()
    (WORK / "request").write_bytes(struct.pack(">BI", 0, len(request)) + request)
    calls = _H2LOAD_CALLS

    def rate(address: str) -> float:
        headers = ["-H", "content-type: application/grpc", "-H", "te: trailers"]
        load = f"-n {calls} -c 4 -m 16".split()
        command = [str(lab.h2load), *load, "-d", str(WORK / "request"), *headers]
        started = time.perf_counter()
        output = subprocess.check_output(
            [*command, f"http://{address}{callers.ENCODE}"], text=True, timeout=120
        )
        if not re.search(rf"\b{calls} succeeded", output):
            raise SystemExit(f"h2load's calls failed:\n{output}")
        return calls / (time.perf_counter() - started)

    with lab.tokend() as ours, lab.tokend("--batch-bytes=0") as unbatched, lab.empty_server() as empty:
        addresses = {
            TOKEND: ours.address,
            "tokend, batching off": unbatched.address,
            "empty handler": empty.address,
        }
        rounds = [[rate(address) for address in addresses.values()] for _ in range(_H2LOAD_ROUNDS)]
        # gRPC's failures are HTTP successes, so h2load cannot see them.
        if ours.metric("tokend_requests_total", method="Encode", status="OK") != calls * _H2LOAD_ROUNDS:
            raise SystemExit("tokend refused some of h2load's calls")
    return {name: median(rates) for name, rates in zip(addresses, zip(*rounds, strict=True), strict=True)}
