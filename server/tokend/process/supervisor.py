"""Forks the workers, replaces those that die, freeze or bloat, and drains them on SIGTERM.

It has one thread and never starts gRPC, so it can fork at any time, and a new worker shares the
loaded models instead of loading them again.
"""

import logging
import os
import select
import signal
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import NoReturn

from tokend.errors import StartupError
from tokend.process import host
from tokend.process.worker import WorkerPlan, run_worker

logger = logging.getLogger(__name__)

_SIGNALS = {signal.SIGTERM, signal.SIGINT, signal.SIGCHLD}
_TICK_SECONDS = 0.25
_STARTING_TICK_SECONDS = 0.005
_FIRST_RESTART_DELAY = 0.05
# A worker that lived this long was not in a crash loop, so the back-off starts again.
_STABLE_SECONDS = 5.0


@dataclass
class _Slot:
    index: int
    pid: int | None = None
    # When its process started, or when the next is due.
    starts_at: float = 0.0
    restart_delay: float = 0.0
    beats: float = 0.0
    silent_seconds: float = 0.0
    bloated_seconds: float = 0.0
    is_retiring: bool = False


class Supervisor:
    def __init__(self, plan: WorkerPlan) -> None:
        self._plan, self._worker_table, self._lifecycle = plan, plan.catalog.worker_table, plan.lifecycle
        self._slots = [_Slot(index) for index in range(self._worker_table.workers)]
        self._stop_requests = 0
        self._wakeups, self._wakeup_writer = os.pipe()

    def run(self, on_ready: Callable[[], None]) -> None:
        os.set_blocking(self._wakeup_writer, False)
        signal.set_wakeup_fd(self._wakeup_writer, warn_on_full_buffer=False)
        for number in _SIGNALS:
            signal.signal(number, self._on_signal)
        try:
            self._supervise(on_ready)
            self._drain()
        finally:
            for slot in self._running():
                _kill(slot, signal.SIGKILL)
                os.waitpid(slot.pid or 0, 0)

    def _on_signal(self, number: int, _frame: object) -> None:
        self._stop_requests += number != signal.SIGCHLD

    def _supervise(self, on_ready: Callable[[], None]) -> None:
        while not self._stop_requests:
            for slot in self._slots:
                if slot.pid is None and time.monotonic() >= slot.starts_at:
                    self._start(slot)
            waited = self._wait(_TICK_SECONDS if self._worker_table.all_warm() else _STARTING_TICK_SECONDS)
            for slot, code in self._reap():
                if not self._stop_requests:
                    self._plan_restart(slot, code)
            self._kill_frozen(waited)
            all_warm = self._worker_table.all_warm()
            if all_warm and self._lifecycle.max_overhead_bytes:
                self._retire_bloated(waited)
            self._plan.listeners.rotate(self._worker_table.warm_workers())
            if all_warm and not self._worker_table.has_been_ready():
                self._worker_table.mark_ready()
                on_ready()

    def _drain(self) -> None:
        logger.info("draining")
        # So that each port closes with the workers' copies, and late callers are refused at once.
        for listener in filter(None, (self._plan.http, self._plan.monitor)):
            listener.close()
        for slot in self._running():
            _kill(slot, signal.SIGTERM)
        deadline = time.monotonic() + self._lifecycle.drain_delay + self._lifecycle.drain_timeout + 2
        # A second signal means now.
        while self._running() and self._stop_requests < 2 and time.monotonic() < deadline:
            self._kill_frozen(self._wait(_TICK_SECONDS))
            self._reap()
        logger.info("stopped")

    def _running(self) -> list[_Slot]:
        return [slot for slot in self._slots if slot.pid is not None]

    def _wait(self, seconds: float) -> float:
        """Gives the time that passed, but no more than was asked: a paused host freezes no worker."""
        started = time.monotonic()
        if select.select([self._wakeups], [], [], seconds)[0]:
            os.read(self._wakeups, 4096)
        return min(seconds, time.monotonic() - started)

    def _start(self, slot: _Slot) -> None:
        supervisor = os.getpid()
        # Held back across the fork, or the child could run the supervisor's handlers.
        signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
        try:
            slot.pid = os.fork()
            if slot.pid == 0:
                self._become_worker(slot.index, supervisor)
            slot.starts_at, slot.is_retiring = time.monotonic(), False
            slot.silent_seconds = slot.bloated_seconds = 0.0
        except OSError as error:
            logger.error("cannot start a worker", extra={"worker": slot.index, "reason": error.strerror})
            slot.starts_at = time.monotonic() + 1
        finally:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, _SIGNALS)

    def _become_worker(self, index: int, supervisor: int) -> NoReturn:
        code = 1
        try:
            host.die_with_parent()
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            # Ctrl-C reaches the whole process group, and it is the supervisor that drains.
            signal.signal(signal.SIGINT, signal.SIG_IGN)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, _SIGNALS)
            if os.getppid() == supervisor:
                run_worker(self._plan, index)
                code = 0
        except BaseException:
            logger.exception("the worker failed", extra={"worker": index})
        finally:
            os._exit(code)  # Never unwind into the supervisor's clean-up.

    def _reap(self) -> list[tuple[_Slot, int]]:
        ended = []
        for slot in self._running():
            pid, status = os.waitpid(slot.pid or 0, os.WNOHANG)
            if pid:
                slot.pid = None
                self._worker_table.mark_dead(slot.index)
                ended.append((slot, os.waitstatus_to_exitcode(status)))
        return ended

    def _plan_restart(self, slot: _Slot, code: int) -> None:
        if code > 0 and not self._worker_table.has_been_ready():
            raise StartupError(f"worker {slot.index} could not start; the log above says where it failed")
        now = time.monotonic()
        doubled = 2 * slot.restart_delay if now - slot.starts_at < _STABLE_SECONDS else 0.0
        slot.restart_delay = min(max(doubled, _FIRST_RESTART_DELAY), self._lifecycle.max_restart_delay)
        slot.starts_at = now + slot.restart_delay
        self._plan.catalog.metrics.record_death(slot.index)
        if code or not slot.is_retiring:
            logger.warning(
                "a worker died", extra={"worker": slot.index, "exit": code, "restart_in": slot.restart_delay}
            )

    def _kill_frozen(self, waited: float) -> None:
        for slot in self._running():
            beats = self._worker_table.beats(slot.index)
            slot.silent_seconds = slot.silent_seconds + waited if beats == slot.beats else 0.0
            slot.beats = beats
            if slot.silent_seconds > self._lifecycle.worker_timeout:
                logger.warning("a worker is frozen", extra={"worker": slot.index})
                slot.silent_seconds = 0.0
                _kill(slot, signal.SIGKILL)

    def _retire_bloated(self, waited: float) -> None:
        """Bounds what grpcio leaks on cancelled calls. Workers drain one at a time, so the others serve."""
        catalog, inherited = self._plan.catalog, host.anonymous_bytes(os.getpid())
        bounded = catalog.limits.max_inflight_bytes + catalog.tuning.chat_cache_bytes
        for slot in self._running():
            overhead = host.anonymous_bytes(slot.pid or 0) - inherited - bounded
            is_bloated = overhead > self._lifecycle.max_overhead_bytes
            slot.bloated_seconds = slot.bloated_seconds + waited if is_bloated else 0.0
            if slot.bloated_seconds > self._lifecycle.worker_timeout and not any(
                other.is_retiring for other in self._slots
            ):
                logger.warning(
                    "replacing a worker that stays over --max-overhead-bytes",
                    extra={"worker": slot.index, "overhead_bytes": overhead},
                )
                slot.is_retiring = True
                _kill(slot, signal.SIGTERM)


def _kill(slot: _Slot, number: int) -> None:
    if slot.pid is not None:
        os.kill(slot.pid, number)
