"""Start-up time and memory."""

import time

import psutil

from loadtest.bench.lab import ALL_CORES, SERVER_CORE, Lab
from loadtest.bench.report import Section, Target, table
from loadtest.bench.texts import KB, Fresh

_MB = 1_000_000


def measure(lab: Lab) -> Section:
    kernel, library = _run(lab, "kernel", SERVER_CORE), _run(lab, "library", SERVER_CORE)
    pair, library_pair = _run(lab, "kernel", ALL_CORES[:2]), _run(lab, "library", ALL_CORES[:2])
    rows = [
        ["Kernel, one worker on one core", *kernel],
        ["Kernel, two workers on two cores", *pair],
        ["Library, one worker on one core", *library],
        ["Library, two workers on two cores", *library_pair],
    ]
    markdown = f"""
## Start-up and memory

Memory is read after the whole prose corpus has been encoded and decoded. The total counts each shared page
once (PSS). Chats add up to `--chat-cache-bytes` to each worker.

{table(["", "Seconds to ready", "Total MB", "Private MB of a worker"], rows)}
"""
    targets = [
        Target("Start to ready", kernel[0], 5, " s", at_most=True),
        Target("Memory with one worker", kernel[1], 400, " MB", at_most=True),
        Target("Private memory of each further worker", pair[2], 80, " MB", at_most=True),
    ]
    return Section(markdown, targets)


def _run(lab: Lab, engine: str, cores: list[int]) -> tuple[float, float, float]:
    started = time.perf_counter()
    with lab.tokend("--engine", engine, cores=cores) as server, server.client() as client:
        ready, fresh = time.perf_counter() - started, Fresh()
        for text in fresh.take(4 * KB, 500) + fresh.take(128 * KB, fresh.left(128 * KB)):
            client.decode(client.encode(text))
            client.count("")  # Or the turns would give one worker every encode.
        private = max(psutil.Process(pid).memory_full_info().uss for pid in server.worker_pids())
        return ready, server.memory() / _MB, private / _MB
