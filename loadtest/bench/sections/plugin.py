"""vLLM's own frontend, as it ships and with the plugin."""

import contextlib
import os
import subprocess
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from random import Random

from conformance import engine
from harness.server import Server, wait_until
from loadtest.bench.callers import CHAT, http_caller, http_request, rendered_ids
from loadtest.bench.lab import ALL_CORES, SERVER_CORE, WORK, Lab, cpu_seconds
from loadtest.bench.models import HEADLINE, TITLES
from loadtest.bench.report import percentile, require_same_ids, table, times
from loadtest.bench.texts import KB, Fresh, as_chat, digest
from tokend.text.spec import Json
from tokend.text.synth.agents import AgentChat

_STOCK, _FAST, _PLUGIN = "Stock", "`VLLM_USE_FASTOKENS=1`", "Plugin"
# The least that vLLM accepts.
_FASTOKENS = "fastokens>=0.3.6"
_SHORT, _LONG, _AGENT = 256, 128 * KB, 300 * KB
_CALLERS, _SHORT_PER_LONG = 8, 9
_PARSERS = {"qwen3": "hermes", "gemma4": "gemma4"}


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

    def ms(self, size: int, share: float) -> float:
        return 1000 * percentile(self.latencies[size], share)

    def per_chat(self, seconds: float) -> float:
        return 1000 * seconds / sum(map(len, self.latencies.values()))


@contextlib.contextmanager
def _frontends(lab: Lab, model: str, tokend: Server) -> Iterator[dict[str, _Frontend]]:
    """They start at once on every core, and then move to the server's."""
    plugin = engine.plugin_variables(tokend.address)
    setups: dict[str, tuple[list[str], dict[str, str]]] = {
        _STOCK: ([], {}),
        _PLUGIN: (engine.PLUGIN_FLAGS, plugin),
    }
    pip = [f"{engine.environment()}/bin/python", "-m", "pip", "install", "-q", "--no-deps", "--upgrade"]
    if not subprocess.run([*pip, "--target", WORK / "fastokens", _FASTOKENS], capture_output=True).returncode:
        setups[_FAST] = [], {"PYTHONPATH": str(WORK / "fastokens"), "VLLM_USE_FASTOKENS": "1"}
    folder = lab.model(model)

    def start(index: int, name: str) -> _Frontend:
        os.sched_setaffinity(0, ALL_CORES)  # This thread's, for the child to inherit.
        flags, variables = setups[name]
        flags = [*flags, "--tool-call-parser", _PARSERS[model], "--disable-uvicorn-access-log"]
        flags += ["--served-model-name", model]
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


@dataclass(frozen=True)
class _Rig:
    model: str
    tokend: Server
    frontends: Mapping[str, _Frontend]

    def renders(self) -> float:
        return self.tokend.metric("tokend_requests_total", method="Render", status="OK")

    def warm(self, body: Json) -> None:
        """Until the plugin has probed this kind of chat, and one call is all that the chat takes."""

        def takes_one_call() -> bool:
            before = self.renders()
            _send(self.frontends[_PLUGIN].address, [request], 1)
            time.sleep(0.5)
            return self.renders() == before + 1

        request = http_request(CHAT, self.model, **body)
        for frontend in self.frontends.values():
            _send(frontend.address, [request] * 2, 1)
        wait_until(takes_one_call, 120)

    def in_turns(self, turns: Iterable[list[tuple[int, Json]]], callers: int = 1) -> dict[str, _Totals]:
        """A turn has bodies, each after the size that it counts under."""
        totals = {name: _Totals() for name in self.frontends}
        for turn in turns:
            requests = [http_request(CHAT, self.model, **body) for _, body in turn]
            digests, before = {}, self.renders()
            for name, frontend in self.frontends.items():
                total = totals[name]
                frontend_cpu = cpu_seconds(frontend.pid)
                started = time.perf_counter()
                results = _send(frontend.address, requests, callers)
                total.seconds += time.perf_counter() - started
                total.frontend_cpu += cpu_seconds(frontend.pid) - frontend_cpu
                for (size, _), (seconds, _) in zip(turn, results, strict=True):
                    total.latencies[size].append(seconds)
                digests[name] = digest(rendered_ids(reply) for _, reply in results)
            require_same_ids(digests)
            if self.renders() - before != sum(size > _SHORT for size, _ in turn):
                raise SystemExit("the plugin did not send tokend each long chat once; see vLLM's log")
        return totals

    def row(self, label: str, figure: Callable[[str], float]) -> list[object]:
        return [label, *map(figure, self.frontends), times(figure(_STOCK), figure(_PLUGIN))]


def _agent_rows(lab: Lab, rig: _Rig, fresh: Fresh) -> list[list[object]]:
    chats = [AgentChat(lambda size: fresh.take(size, 1)[0], seed, _AGENT) for seed in range(lab.size(5, 2))]
    warming, *chats = chats
    rig.warm(warming.body(len(warming)))
    # The last steps of each conversation, so each is within a few percent of the full size.
    steps = range(lab.size(6, 3), 0, -1)
    turns = [[(_AGENT, chat.body(len(chat) - left)) for chat in chats] for left in steps]
    first, resent = rig.in_turns(turns[:1]), rig.in_turns(turns[1:])
    title = f"{TITLES[rig.model]}, an agent's 300 KB"
    return [
        rig.row(f"{title} resent (**reuse**), p50 ms", lambda name: resent[name].ms(_AGENT, 0.5)),
        rig.row(f"{title} at first sight, p50 ms", lambda name: first[name].ms(_AGENT, 0.5)),
    ]


def _plain_rows(lab: Lab, rig: _Rig, fresh: Fresh) -> list[list[object]]:
    def turns(sizes: list[int], count: int) -> list[list[tuple[int, Json]]]:
        orders = [random.sample(sizes, len(sizes)) for _ in range(count)]
        return [[(size, {"messages": as_chat(*fresh.take(size, 1))}) for size in order] for order in orders]

    random = Random(0)
    rig.warm({"messages": as_chat(*fresh.take(_LONG, 1))})
    long = rig.in_turns(turns([_LONG] * 4, lab.size(5, 1)))
    short = rig.in_turns(turns([_SHORT] * 25, lab.size(20, 2)))
    mix = ([_LONG] + [_SHORT] * _SHORT_PER_LONG) * lab.size(11, 2)
    mixed = rig.in_turns(turns(mix, lab.size(4, 1)), _CALLERS)
    rates = {name: 1000 / total.per_chat(total.seconds) for name, total in mixed.items()}
    return [
        rig.row("Alone: 128 KB, p50 ms", lambda name: long[name].ms(_LONG, 0.5)),
        rig.row("Alone: 256 B, p50 ms", lambda name: short[name].ms(_SHORT, 0.5)),
        rig.row("Mixed: 128 KB, p50 ms", lambda name: mixed[name].ms(_LONG, 0.5)),
        rig.row("Mixed: 256 B, p99 ms", lambda name: mixed[name].ms(_SHORT, 0.99)),
        rig.row("Mixed: frontend CPU ms a chat", lambda name: mixed[name].per_chat(mixed[name].frontend_cpu)),
        ["Mixed: chats/s", *rates.values(), times(rates[_PLUGIN], rates[_STOCK])],
    ]


def measure(lab: Lab) -> str:
    rows = []
    for model in lab.size(["qwen3", HEADLINE], [HEADLINE]):
        with (
            tempfile.TemporaryDirectory() as sockets,
            lab.tokend(f"--listen=unix:{sockets}/grpc.sock", model=model) as tokend,
            _frontends(lab, model, tokend) as frontends,
        ):
            rig, fresh = _Rig(model, tokend, frontends), Fresh()
            rows += _agent_rows(lab, rig, fresh)
            rows += _plain_rows(lab, rig, fresh) if model == HEADLINE else []
    absent = "" if _FAST in frontends else f" {_FAST} did not run: pip did not find {_FASTOKENS}."
    return f"""## vLLM with the plugin

Time to ids through `vllm launch render`, with tokend on vLLM's core. Chats of 128 KB have turns of 2 KB.
Alone is one caller. Mixed is {_CALLERS} callers, with {_SHORT_PER_LONG} short chats to each long one.{absent}

{table(["", *frontends, "Plugin's gain"], rows)}
"""
