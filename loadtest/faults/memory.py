"""Legal requests that take far more memory than their size, under a container's limit."""

import base64
import contextlib
import random
import re
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from harness.server import TOKEND, Server
from loadtest.faults import probes
from loadtest.faults.bystander import Bystander, plainly
from loadtest.faults.cgroup import memory_cgroup
from loadtest.faults.trial import MIB, Trial
from tokend_client import Client, InvalidArgument, Overloaded, TokendError

_LARGEST = 31_000_000
_NEEDS = re.compile(r"can take (\d+) bytes of working memory is over the limit of (\d+)")


def memory_limit(trial: Trial) -> None:
    """Two workers in a 2 GiB cgroup get base64 prompts of 31 MB, and then the largest that they admit."""
    limit, size = (2048 * MIB, _LARGEST) if trial.long else (512 * MIB, 8 * MIB)
    text = base64.b64encode(random.Random(0).randbytes(size * 3 // 4)).decode()
    loads: list[tuple[str, str, int, dict[str, Any]]] = [("Offsets", trial.source, 2, {"offsets": "chars"})]
    if trial.long:
        loads += [("Unigram", trial.unigram_source, 1, {}), ("Byte-level", trial.byte_level_source, 60, {})]
    for name, source, callers, options in loads:
        with contextlib.ExitStack() as stack:
            try:
                cgroup = stack.enter_context(memory_cgroup(limit))
            except OSError:
                if trial.long:
                    raise
                cgroup = None  # The flag then stands in for the limit, and nothing could be killed.
            command = [*cgroup.launcher, *TOKEND] if cgroup else TOKEND
            flags = [] if cgroup else ["--max-working-bytes", limit // 4]
            server = stack.enter_context(Server(source, *flags, workers=2, command=command))
            with Bystander(plainly(server), trial.cases(source).texts_of_size(8, 40)) as bystander:
                outcomes = _send_at_once(server, text, callers, options)
                admitted = text[: int(_share_admitted(server, text, options) * len(text))]
                largest = _send_at_once(server, admitted, max(callers, 4), options)
            trial.note(f"{name}: served, of {callers} at once", outcomes["served"])
            trial.note(f"{name}: the largest prompt admitted", len(admitted) / 1e6, "MB")
            trial.count(f"{name}: served, of {largest.total()} such at once", largest["served"], least=1)
            others = {kind for kind in outcomes + largest if kind not in ("served", "refused")}
            trial.require(f"{name}: the rest are refused by name", not others, str(others))
            bystander.report(trial, f"{name}: a 40-byte caller", 0.99, None)
            if cgroup:
                trial.count(f"{name}: peak memory", cgroup.peak() / MIB, "MiB", most=limit / MIB - 1)
                trial.count(f"{name}: processes killed", cgroup.kills(), most=0)
            probes.require_nothing_held(trial, server, f"{name}: nothing is held afterwards")
            trial.count(f"{name}: workers lost", server.metric("tokend_worker_restarts_total"), most=0)


def _send_at_once(server: Server, text: str, callers: int, options: dict[str, Any]) -> Counter[str]:
    def send(_: int) -> str:
        with Client(server.address, retries=0, timeout=300) as client:
            try:
                client.encode(text, **options)
            except (InvalidArgument, Overloaded) as error:
                return "refused" if "--max-" in str(error) else str(error)
            except TokendError as error:
                return type(error).__name__
        return "served"

    with ThreadPoolExecutor(callers) as threads:
        return Counter(threads.map(send, range(callers)))


def _share_admitted(server: Server, text: str, options: dict[str, Any]) -> float:
    """From the figures in a refusal."""
    with Client(server.address, retries=0, timeout=300) as client:
        try:
            client.encode(text, **options)
        except InvalidArgument as error:
            if figures := _NEEDS.search(str(error)):
                return 0.95 * int(figures[2]) / int(figures[1])
            raise
    return 1.0
