"""Ways to look at a running server, and to limit its memory and CPU."""

import contextlib
import os
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import psutil

from harness.server import Server, wait_until
from loadtest.faults.trial import Trial

_HELD_GAUGES = (
    "tokend_inflight_bytes",
    "tokend_queued_bytes",
    "tokend_open_streams",
    "tokend_open_sequences",
)
# A pause pays for the CPU time used since the last, so the share holds however late either is scheduled.
# It ends, with its target running, when its input closes.
_THROTTLE = """
import ctypes, os, select, signal, sys, time
pid, share, period = int(sys.argv[1]), float(sys.argv[2]), 0.05
ctypes.CDLL(None).clock_getcpuclockid(pid, ctypes.byref(clock := ctypes.c_int()))
paid = time.clock_gettime(clock.value)
while not select.select([0], [], [], period * share)[0]:
    os.kill(pid, signal.SIGSTOP)
    used = time.clock_gettime(clock.value) - paid
    paid += used
    time.sleep(used * (1 - share) / share)
    os.kill(pid, signal.SIGCONT)
"""


def is_on_grpcio() -> bool:
    return os.getenv("TOKEND_GRPC_SERVER") == "grpcio"


def lost_by_a_drain() -> list[str]:
    """The fallback's documented limit: as it stops, it drops calls and connections still on their way."""
    return ["gRPC CANCELLED", "gRPC UNAVAILABLE"] * is_on_grpcio()


def still_held(server: Server) -> dict[str, float]:
    """The gauges of what is held for callers, where they are not zero."""
    return {s.name: s.value for s in server.samples(*_HELD_GAUGES) if s.value}


def require_nothing_held(
    trial: Trial, server: Server, name: str = "Nothing is held afterwards", seconds: float = 20
) -> None:
    with contextlib.suppress(TimeoutError):
        wait_until(lambda: not still_held(server), seconds)
    held = still_held(server)
    trial.require(name, not held, str(held))


def require_unharmed(trial: Trial, server: Server) -> None:
    trial.count("Workers lost", server.metric("tokend_worker_restarts_total"), most=0)
    errors = [line for line in server.logs if line["level"] == "error"]
    trial.require("No error is logged", not errors, f"({len(errors)}, such as {errors[:1]})")


def read_counters(server: Server) -> dict[str, float]:
    rising = ("_total", "_count", "_sum", "_bucket")
    return {f"{s.name}{s.labels}": s.value for s in server.samples() if s.name.endswith(rising)}


def wait_for_replacement(server: Server, dead: list[int], workers: int) -> None:
    def replaced() -> bool:
        pids = server.worker_pids()
        return len(pids) == workers and not set(dead) & set(pids) and server.get("/readyz")[0] == 200

    wait_until(replaced, 60)


def heap(server: Server) -> int:
    """Anonymous memory alone: a process's share of mapped files changes with what else runs."""
    pids = [server.process.pid, *server.worker_pids()]
    return sum(_status(pid, "Pss_Anon", "smaps_rollup") for pid in pids)


def anonymous_memory(pid: int) -> int:
    return _status(pid, "RssAnon")


class PeakMemory:
    """How far a process's resident memory has risen above what it is now, by the kernel's own record."""

    def __init__(self, pid: int) -> None:
        self._pid = pid
        Path(f"/proc/{pid}/clear_refs").write_text("5")
        self._start = _status(pid, "VmRSS")

    def rise(self) -> int:
        return max(0, _status(self._pid, "VmHWM") - self._start)


def cap_memory(pid: int, headroom: int) -> None:
    """Allocations fail once the process has this much more than it has now."""
    cap = _status(pid, "VmData") + headroom
    psutil.Process(pid).rlimit(psutil.RLIMIT_DATA, (cap, cap))


def server_on_one_core(*arguments: object) -> Server:
    """So that its capacity does not depend on what the load generator leaves over."""
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [max(cores)])
    try:
        return Server(*arguments)
    finally:
        os.sched_setaffinity(0, cores)


@contextlib.contextmanager
def throttled(pid: int, share: float) -> Iterator[None]:
    """Lets a process run for only a share of the time, as a container's CPU limit does."""
    if share == 1:
        yield
        return
    # A process, since a thread would wait for a busy generator's GIL, and the share would drift.
    command = [sys.executable, "-c", _THROTTLE, str(pid), str(share)]
    with subprocess.Popen(command, stdin=subprocess.PIPE):
        yield


def _status(pid: int, field: str, file: str = "status") -> int:
    [kibibytes] = re.findall(rf"{field}:\s+(\d+)", Path(f"/proc/{pid}/{file}").read_text())
    return int(kibibytes) << 10
