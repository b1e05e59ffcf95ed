"""vLLM's own frontend, as it ships and with the plugin."""

import contextlib
import os
import subprocess
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from random import Random

from conformance import engine
from harness.server import Server
from loadtest.bench.callers import CHAT, http_caller, http_request, rendered_ids
from loadtest.bench.lab import ALL_CORES, SERVER_CORE, WORK, Lab, cpu_seconds
from loadtest.bench.models import HEADLINE
from loadtest.bench.report import number, percentile, require_same_ids, table, times
from loadtest.bench.texts import KB, Fresh, as_chat, digest

_STOCK, _FAST, _PLUGIN = "Stock", "`VLLM_USE_FASTOKENS=1`", "Plugin"
# The least that vLLM accepts.
_FASTOKENS = "fastokens>=0.3.6"
_SHORT, _LONG = 256, 128 * KB
_CALLERS, _SHORT_PER_LONG = 8, 9


@dataclass(frozen=True)
class _Frontend:
    address: str
    pid: int


@dataclass
class _Totals:
    # By the size of the chat's text.
    latencies: dict[int, list[float]] = field(default_factory=lambda: defaultdict(list))
    seconds: float = 0
    frontend_cpu: float = 0
    tokend_cpu: float = 0

    def ms(self, size: int, share: float) -> float:
        return 1000 * percentile(self.latencies[size], share)

    def per_chat(self, seconds: float) -> float:
        return 1000 * seconds / sum(map(len, self.latencies.values()))


@contextlib.contextmanager
def _frontends(lab: Lab, tokend: Server) -> Iterator[dict[str, _Frontend]]:
    """They start at once on every core, and then move to the server's."""
    plugin = engine.plugin_variables(tokend.address)
    setups: dict[str, tuple[list[str], dict[str, str]]] = {
        _STOCK: ([], {}),
        _PLUGIN: (engine.PLUGIN_FLAGS, plugin),
    }
    pip = [f"{engine.environment()}/bin/python", "-m", "pip", "install", "-q", "--no-deps", "--upgrade"]
    if not subprocess.run([*pip, "--target", WORK / "fastokens", _FASTOKENS], capture_output=True).returncode:
        setups[_FAST] = [], {"PYTHONPATH": str(WORK / "fastokens"), "VLLM_USE_FASTOKENS": "1"}
    folder = lab.model()

    def start(index: int, name: str) -> _Frontend:
        os.sched_setaffinity(0, ALL_CORES)  # This thread's, for the child to inherit.
        flags, variables = setups[name]
        flags = [*flags, "--tool-call-parser", HEADLINE, "--disable-uvicorn-access-log"]
        flags += ["--served-model-name", HEADLINE]
        address, pid = stack.enter_context(engine.running(f"ab-{index}", folder, flags, variables))
        move = ["taskset", "--all-tasks", "--pid", "--cpu-list", str(SERVER_CORE[0]), str(pid)]
        subprocess.run(move, check=True, stdout=subprocess.DEVNULL)
        return _Frontend(address, pid)

    with contextlib.ExitStack() as stack, ThreadPoolExecutor() as pool:
        yield dict(zip(setups, pool.map(start, range(len(setups)), setups), strict=True))


def _send(address: str, requests: Sequence[bytes], callers: int) -> list[tuple[float, bytes]]:
    """Each one's seconds and reply. A caller sends the next request as soon as it has a reply."""

    def send(request: bytes) -> tuple[float, bytes]:
        exchange = exchanges.pop()
        started = time.perf_counter()
        reply = exchange(request)
        seconds = time.perf_counter() - started
        exchanges.append(exchange)
        return seconds, reply

    with contextlib.ExitStack() as stack, ThreadPoolExecutor(callers) as pool:
        exchanges = [stack.enter_context(http_caller(address)) for _ in range(callers)]
        return list(pool.map(send, requests))


def _in_turns(
    frontends: Mapping[str, _Frontend],
    tokend: Server,
    fresh: Fresh,
    turns: list[list[int]],
    callers: int,
    shape: Callable[[str], list[dict[str, str]]] = as_chat,
) -> dict[str, _Totals]:
    """`turns` has the size of each chat."""
    totals = {name: _Totals() for name in frontends}
    workers = tokend.worker_pids()
    for sizes in turns:
        requests = [http_request(CHAT, messages=shape(*fresh.take(size, 1))) for size in sizes]
        digests = {}
        for name, frontend in frontends.items():
            total = totals[name]
            frontend_cpu, tokend_cpu = cpu_seconds(frontend.pid), cpu_seconds(*workers)
            started = time.perf_counter()
            results = _send(frontend.address, requests, callers)
            total.seconds += time.perf_counter() - started
            total.frontend_cpu += cpu_seconds(frontend.pid) - frontend_cpu
            total.tokend_cpu += cpu_seconds(*workers) - tokend_cpu
            for size, (seconds, _) in zip(sizes, results, strict=True):
                total.latencies[size].append(seconds)
            digests[name] = digest(rendered_ids(reply) for _, reply in results)
        require_same_ids(digests)
    return totals


def _markdown(lab: Lab, frontends: Mapping[str, _Frontend], tokend: Server) -> str:
    fresh, random = Fresh(), Random(0)
    _in_turns(frontends, tokend, fresh, [[_LONG] * 2 + [_SHORT] * 30], 1)
    before = tokend.metric("tokend_requests_total", method="Encode", status="OK")
    long_turns, mixed_turns = [[_LONG] * 4] * lab.size(5, 2), []
    long = _in_turns(frontends, tokend, fresh, long_turns, 1)
    single = _in_turns(
        frontends, tokend, fresh, long_turns[:3], 1, lambda text: [{"role": "user", "content": text}]
    )
    short = _in_turns(frontends, tokend, fresh, [[_SHORT] * 25] * lab.size(40, 2), 1)
    for _ in range(lab.size(4, 1)):
        sizes = ([_LONG] + [_SHORT] * _SHORT_PER_LONG) * lab.size(11, 3)
        mixed_turns.append(random.sample(sizes, len(sizes)))
    mixed = _in_turns(frontends, tokend, fresh, mixed_turns, _CALLERS)
    counts = [len(totals[_STOCK].latencies[_LONG]) for totals in (long, mixed, single)]
    if tokend.metric("tokend_requests_total", method="Encode", status="OK") - before != sum(counts):
        raise SystemExit("the plugin did not send tokend each long chat once; see vLLM's log")

    figures: dict[str, Callable[[str], float]] = {
        "Alone: 128 KB in one message, p50 ms": lambda name: single[name].ms(_LONG, 0.5),
        "Alone: 128 KB, p50 ms": lambda name: long[name].ms(_LONG, 0.5),
        "Alone: 128 KB, frontend CPU ms": lambda name: long[name].per_chat(long[name].frontend_cpu),
        "Alone: 256 B, p50 ms": lambda name: short[name].ms(_SHORT, 0.5),
        "Mixed: 128 KB, p50 ms": lambda name: mixed[name].ms(_LONG, 0.5),
        "Mixed: 128 KB, p99 ms": lambda name: mixed[name].ms(_LONG, 0.99),
        "Mixed: 256 B, p50 ms": lambda name: mixed[name].ms(_SHORT, 0.5),
        "Mixed: 256 B, p99 ms": lambda name: mixed[name].ms(_SHORT, 0.99),
        "Mixed: frontend CPU ms a chat": lambda name: mixed[name].per_chat(mixed[name].frontend_cpu),
    }
    rows = [
        [label, *map(figure, frontends), times(figure(_STOCK), figure(_PLUGIN))]
        for label, figure in figures.items()
    ]
    rates = {name: 1000 / total.per_chat(total.seconds) for name, total in mixed.items()}
    rows.append(["Mixed: chats/s", *rates.values(), times(rates[_PLUGIN], rates[_STOCK])])
    absent = (
        "" if _FAST in frontends else f" {_FAST} did not run: it needs {_FASTOKENS}, which pip did not find."
    )
    tokend_ms = number(long[_PLUGIN].per_chat(long[_PLUGIN].tokend_cpu))
    return f"""## vLLM with the plugin

Time to ids through `vllm launch render`. tokend shares vLLM's core, and took {tokend_ms} ms a long chat.
Long chats have turns of 2 KB. Alone is one caller, with {counts[0]} of them and {counts[2]} single messages.
Mixed is {_CALLERS} callers, and
{_SHORT_PER_LONG} short chats to each of {counts[1]} long ones. Part of the gain is the plugin's cache of
Jinja's sandbox checks.{absent}

{table(["", *frontends, "Plugin's gain"], rows)}
"""


def measure(lab: Lab) -> str:
    with (
        tempfile.TemporaryDirectory() as sockets,
        lab.tokend(f"--listen=unix:{sockets}/grpc.sock") as tokend,
        _frontends(lab, tokend) as frontends,
    ):
        return _markdown(lab, frontends, tokend)
