"""Chats over HTTP, beside vLLM's Python render server."""

import contextlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle
from statistics import median
from typing import Any

from harness.server import TOKEND, Server
from loadtest.bench.callers import CHAT, http_caller, http_request, rendered_ids
from loadtest.bench.lab import SERVER_CORE, Lab, cpu_seconds, pinned
from loadtest.bench.models import HEADLINE
from loadtest.bench.report import number, require_same_ids, table, times
from loadtest.bench.texts import KB, Fresh, as_chat, digest
from loadtest.bench.turns import in_turns, timed

_CONNECTIONS = 8
_Exchange = Callable[[bytes], bytes]


def measure(lab: Lab) -> str:
    warm, long_count, rounds, per_round = lab.size((3, 20, 4, 240), (1, 2, 1, 48))
    fresh = Fresh()
    long = [http_request(CHAT, messages=as_chat(text)) for text in fresh.take(128 * KB, warm + long_count)]
    short = [[_with_tools(fresh) for _ in range(per_round)] for _ in range(1 + rounds)]
    with lab.tokend() as ours, lab.vllm_python() as theirs, contextlib.ExitStack() as stack:
        servers = {"tokend": (ours.http, ours.worker_pids()), "vllm": (theirs.address, [theirs.pid])}
        pools = {
            name: [stack.enter_context(http_caller(address)) for _ in range(_CONNECTIONS)]
            for name, (address, _) in servers.items()
        }
        cpu: dict[str, list[float]] = {name: [] for name in servers}
        for requests in short:
            digests = {}
            for name, (_, pids) in servers.items():
                before = cpu_seconds(*pids)
                replies = _send_all(pools[name], requests)
                cpu[name].append(cpu_seconds(*pids) - before)
                digests[name] = digest(map(rendered_ids, replies))
            require_same_ids(digests)
        contenders = {name: timed(pool[0], rendered_ids) for name, pool in pools.items()}
        seconds = in_turns(contenders, long[:warm], long[warm:], 2)
        added = _forwarding_ms(lab, theirs.address, fresh)
    ms = [1000 * median(each) for each in seconds.values()]
    # The first round warms up.
    rates = [rounds * per_round / sum(each[1:]) for each in cpu.values()]
    rows = [
        ["128 KB chat, ms", *ms, times(ms[1], ms[0])],
        ["2 KB chat with ten tools, requests a CPU-second", *rates, times(*rates)],
    ]
    return f"""
## Chats beside vLLM's Python server

Both serve `{CHAT}`. The rate is with {_CONNECTIONS} requests in flight. Each has new tools, so
no cache hits.

{table(["", "tokend", "`vllm launch render`", "Gain"], rows)}

With `--upstream`, forwarding a 4 KB chat to that server adds {number(added)} ms.
"""


def _forwarding_ms(lab: Lab, engine: str, fresh: Fresh) -> float:
    """The dearer case: tokend has rendered the chat before it finds that only the engine can answer."""
    transfer: dict[str, Any] = {"kv_transfer_params": {"a": 1}, "vllm_xargs": {"kv_transfer_params": 1}}
    texts = fresh.take(4 * KB, lab.size(330, 40))
    requests = [http_request(CHAT, messages=as_chat(text), **transfer) for text in texts]
    command = [*pinned(SERVER_CORE), *TOKEND]
    with Server(f"{HEADLINE}={lab.model()}", f"--upstream=http://{engine}", command=command) as server:
        with http_caller(server.http) as through, http_caller(engine) as direct:
            seconds: dict[_Exchange, list[float]] = {through: [], direct: []}
            # Each gets texts of its own, or the second would find them in vLLM's caches.
            for request, exchange in zip(requests, cycle(seconds)):
                seconds[exchange] += timed(exchange, rendered_ids)([request])[0]
        if server.metric("tokend_upstream_requests_total", outcome="forwarded") != len(seconds[through]):
            raise SystemExit("tokend did not forward every request")
    return 1000 * (median(seconds[through][10:]) - median(seconds[direct][10:]))


def _with_tools(fresh: Fresh) -> bytes:
    system, user = fresh.take(KB, 2)
    messages = [{"role": "system", "content": system}, {"role": "user", "content": user}]
    return http_request(CHAT, messages=messages, tools=[_tool(number, fresh) for number in range(10)])


def _tool(number: int, fresh: Fresh) -> dict[str, Any]:
    query, limit, order = fresh.take(40, 3)
    properties = {
        "query": {"type": "string", "description": query},
        "limit": {"type": "integer", "description": limit},
        "order": {"type": "string", "description": order, "enum": ["newest", "oldest"]},
    }
    parameters = {"type": "object", "properties": properties, "required": ["query"]}
    function = {"name": f"search_{number}", "description": fresh.take(100, 1)[0], "parameters": parameters}
    return {"type": "function", "function": function}


def _send_all(pool: Sequence[_Exchange], requests: Sequence[bytes]) -> list[bytes]:
    def send_share(index: int) -> list[bytes]:
        return list(map(pool[index], requests[index :: len(pool)]))

    with ThreadPoolExecutor(len(pool)) as threads:
        return [reply for share in threads.map(send_share, range(len(pool))) for reply in share]
