"""Start-up time and memory."""

import time

import psutil

from loadtest.bench import callers
from loadtest.bench.lab import ALL_CORES, SERVER_CORE, Lab
from loadtest.bench.models import TITLES
from loadtest.bench.report import table
from loadtest.bench.texts import KB, Fresh

_MB = 1_000_000


def measure(lab: Lab) -> str:
    fresh = Fresh()
    texts = fresh.take(4 * KB, lab.size(500, 5))
    texts += fresh.take(128 * KB, lab.size(fresh.left(128 * KB), 2))
    rows = []
    for model, title in TITLES.items():
        ready, total, _ = _tokend(lab, model, SERVER_CORE, texts)
        _, _, private = _tokend(lab, model, ALL_CORES[:2], texts)
        rows.append([title, ready, total, private, *_vllm_rs(lab, model, texts)])
    header = ["", "Ready, s", "One worker, MB", "Each further, MB", "vllm-rs, s", "vllm-rs, MB"]
    return f"""
## Start-up and memory

After 11 MB of prose. Shared pages count once (PSS); a further worker costs its private pages, and chats add
up to `--chat-cache-bytes` to each.

{table(header, rows)}
"""


def _tokend(lab: Lab, model: str, cores: list[int], texts: list[str]) -> tuple[float, float, float]:
    lab.model(model)  # Copied outside the timing.
    started = time.perf_counter()
    with lab.tokend(model=model, cores=cores) as server, server.client() as client:
        ready = time.perf_counter() - started
        # Workers take turns, so each of them gets every text.
        for text in texts:
            for encoding in [client.encode(text) for _ in cores]:
                client.decode(encoding)
        private = max(psutil.Process(pid).memory_full_info().uss for pid in server.worker_pids())
        return ready, server.memory() / _MB, private / _MB


def _vllm_rs(lab: Lab, model: str, texts: list[str]) -> tuple[float, float]:
    starting = lab.vllm_rs(model=model)
    started = time.perf_counter()
    with starting as peer, callers.http_caller(peer.address) as exchange:
        ready = time.perf_counter() - started
        callers.time_each(callers.rendering(exchange, model, "prompt"), texts)
        return ready, psutil.Process(peer.pid).memory_full_info().pss / _MB
