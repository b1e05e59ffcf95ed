"""A chat with four photographs: the server's CPU time, beside vLLM's render server."""

import json
import time
from collections.abc import Sequence
from typing import Any

import numpy as np
import psutil

from harness.photographs import chat_about, photograph
from loadtest.bench.callers import CHAT, http_caller, http_request
from loadtest.bench.lab import Lab
from loadtest.bench.report import table, times

_IMAGES = 4


def measure(lab: Lab) -> str:
    random = np.random.default_rng(0)
    turns, per_turn = lab.size((8, 5), (1, 2))
    seconds, size = [0.0, 0.0], 0
    with lab.tokend() as ours, lab.vllm_python() as theirs:
        servers = [(ours.http, ours.process.pid), (theirs.address, theirs.pid)]
        for turn in range(turns + 1):  # The first warms them.
            requests = [_request(random) for _ in range(per_turn)]
            answers, spent = zip(*(_send(*server, requests) for server in servers), strict=True)
            if answers[0] != answers[1]:
                raise SystemExit(
                    "the servers gave different ids, spans or hashes, so their times mean nothing"
                )
            if turn:
                seconds = [total + more for total, more in zip(seconds, spent, strict=True)]
                size += sum(map(len, requests))
    count = turns * per_turn
    row = [*(1000 * total / count for total in seconds), times(seconds[1], seconds[0])]
    return f"""
## Images

Mean milliseconds of server CPU for a chat with four 1280x720 JPEGs ({size / count / 1e6:.1f} MB of JSON),
with `mm_payload` set to `"none"`. Each image is new: noise that compresses like a photograph. Spans and
hashes must agree too.

{table(["tokend", "`vllm launch render`", "Ratio"], [row])}
"""


def _request(random: np.random.Generator) -> bytes:
    messages = chat_about([photograph(random) for _ in range(_IMAGES)], "Which of these was taken first?")
    return http_request(CHAT, messages=messages, mm_payload="none")


def _send(address: str, pid: int, requests: Sequence[bytes]) -> tuple[list[Any], float]:
    """The answers, and the CPU time that they took."""
    pids = [pid, *(child.pid for child in psutil.Process(pid).children(recursive=True))]
    with http_caller(address) as exchange:
        before = _cpu_seconds(pids)
        replies = [json.loads(exchange(request)) for request in requests]
        spent = _cpu_seconds(pids) - before
    names = ("mm_placeholders", "mm_hashes")
    return [[reply["token_ids"], *(reply["features"][name] for name in names)] for reply in replies], spent


def _cpu_seconds(pids: Sequence[int]) -> float:
    """By Linux's clock for each process (clock_getcpuclockid): /proc's 10 ms ticks are too coarse here."""
    return sum(time.clock_gettime(~pid << 3 | 2) for pid in pids)
