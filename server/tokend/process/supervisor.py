"""Forks the workers, replaces those that die, freeze or outgrow their memory, and drains them on SIGTERM.

It never starts gRPC, so it can fork at any time, and a new worker shares the loaded models instead of
loading them again. A live worker is replaced with no gap: its successor starts beside it, and only
when that one is warm does it drain. A reload replaces every worker in that way, and keeps the old plan
until the last has started, so that it can go back.
"""

import logging
import os
import select
import signal
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import count

from tokend.errors import StartupError
from tokend.process import host, logs
from tokend.process.child import SUPERVISOR_SIGNALS, Child, fork_worker
from tokend.process.reload import Loader, Reloader
from tokend.process.worker import RETIRE, WorkerPlan

logger = logging.getLogger(__name__)

_TICK_SECONDS = 0.25
_STARTING_TICK_SECONDS = 0.005
_FIRST_RESTART_DELAY = 0.05
# A worker that lived this long was not in a crash loop, so the back-off starts again.
_STABLE_SECONDS = 5.0
# After the drain timeout, before SIGKILL.
_EXIT_SECONDS = 2.0
_STARTS_TO_FAIL_RELOAD = 3


@dataclass
class _Slot:
    worker: int
    current: Child | None = None
    # Serves until `current` is warm, and then drains.
    previous: Child | None = None
    previous_sockets: list[int] = field(default_factory=list)
    next_start: float = 0.0
    restart_delay: float = 0.0
    # In a row, and of the present generation.
    failed_starts: int = 0


class Supervisor:
    def __init__(self, plan: WorkerPlan, loader: Loader) -> None:
        self._plan, self._table, self._lifecycle = plan, plan.catalog.worker_table, plan.lifecycle
        self._slots = [_Slot(worker) for worker in range(self._table.workers)]
        self._lost_log_lines = plan.catalog.metrics.lost_log_lines.series_in_row(self._table.supervisor_row)
        self.reloader = Reloader(loader, plan)
        self._generations = count()
        self._generation = next(self._generations)
        # The plan and the generation to go back to, while a reload tries its own.
        self._fallback: tuple[WorkerPlan, int] | None = None
        self._unreachable: dict[str, str] = {}
        self._stop_requests = 0
        self._wakeups, self._wakeup_writer = os.pipe()

    def run(self, on_ready: Callable[[], None]) -> None:
        host.return_freed_memory()
        os.set_blocking(self._wakeup_writer, False)
        signal.set_wakeup_fd(self._wakeup_writer, warn_on_full_buffer=False)
        for number in SUPERVISOR_SIGNALS:
            signal.signal(number, self._on_signal)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, SUPERVISOR_SIGNALS)
        try:
            self._supervise(on_ready)
            self._drain()
        finally:
            for child in self._children():
                child.send(signal.SIGKILL)
                os.waitpid(child.pid, 0)

    def _on_signal(self, number: int, _frame: object) -> None:
        if number == signal.SIGHUP:
            self.reloader.is_requested = True
        elif number != signal.SIGCHLD:
            self._stop_requests += 1

    def _supervise(self, on_ready: Callable[[], None]) -> None:
        while not self._stop_requests:
            for slot in self._slots:
                if slot.current is None and time.monotonic() >= slot.next_start:
                    self._start(slot)
            waited = self._wait(_TICK_SECONDS if self._is_settled() else _STARTING_TICK_SECONDS)
            self._reap()
            self._kill_stuck(waited)
            all_warm = self._table.all_warm()
            if all_warm and self._lifecycle.max_overhead_bytes:
                self._find_over_memory(waited)
            # Read first: a process that is warm has already put its socket in place.
            warm = [slot.current for slot in self._slots if slot.current and self._is_warm(slot.current)]
            self._check_sockets(warm)
            if self._table.has_been_ready() and not self._stop_requests:
                self._reload()
            self._replace_outdated(warm)
            self._lost_log_lines.add(logs.take_lost_lines())
            if all_warm and not self._table.has_been_ready():
                self._table.mark_ready()
                on_ready()

    def _drain(self) -> None:
        logger.info("draining")
        # So that each port closes with the workers' copies, and late callers are refused at once.
        for listener in self._plan.listeners.http:
            listener.socket.close()
        for child in self._children():
            self._tell_to_drain(child, signal.SIGTERM, self._lifecycle.drain_delay)
        # A second signal means now.
        while self._children() and self._stop_requests < 2:
            self._kill_stuck(self._wait(_TICK_SECONDS))
            self._reap()
        logger.info("stopped")

    def _children(self) -> list[Child]:
        return [child for slot in self._slots for child in (slot.current, slot.previous) if child]

    def _is_warm(self, child: Child | None) -> bool:
        return child is not None and self._table.is_warm(child.row)

    def _is_settled(self) -> bool:
        return all(self._is_warm(slot.current) for slot in self._slots)

    def _wait(self, seconds: float) -> float:
        """Gives the time that passed, but no more than was asked: a paused host freezes no worker."""
        started = time.monotonic()
        if select.select([self._wakeups], [], [], seconds)[0]:
            os.read(self._wakeups, 4096)
        return min(seconds, time.monotonic() - started)

    def _start(self, slot: _Slot) -> None:
        first, second = self._table.rows_of(slot.worker)
        row = second if slot.previous and slot.previous.row == first else first
        try:
            slot.current = fork_worker(self._plan, slot.worker, row, self._generation)
        except OSError as error:
            logger.error("cannot start a worker", extra={"worker": slot.worker, "reason": error.strerror})
            slot.next_start = time.monotonic() + 1

    def _tell_to_drain(self, child: Child, number: int, delay: float = 0.0) -> None:
        if child.kill_at is None:
            child.kill_at = time.monotonic() + delay + self._lifecycle.drain_timeout + _EXIT_SECONDS
            child.send(number)

    def _reap(self) -> None:
        for child in self._children():
            if (code := child.exit_code()) is None:
                continue
            slot, about = self._slots[child.worker], dict[str, float](worker=child.worker, exit=code)
            is_stale = child.generation != self._generation
            self._table.mark_dead(child.row)
            if child is slot.previous:
                slot.previous = None
            else:
                slot.current, about["restart_in"] = None, self._back_off(slot, child)
                slot.failed_starts += not is_stale
            if self._stop_requests:
                continue
            if code > 0 and not self._table.has_been_ready():
                raise StartupError(f"worker {slot.worker} could not start; the log above says where")
            has_died = bool(code) or child.kill_at is None
            is_restart = has_died or (child.is_outdated and not is_stale)
            self._plan.catalog.metrics.record_exit(child.row, is_restart=is_restart)
            if has_died:
                logger.warning("a worker died", extra=about)

    def _back_off(self, slot: _Slot, dead: Child) -> float:
        now = time.monotonic()
        doubled = 2 * slot.restart_delay if now - dead.started_at < _STABLE_SECONDS else 0.0
        slot.restart_delay = min(max(doubled, _FIRST_RESTART_DELAY), self._lifecycle.max_restart_delay)
        slot.next_start = now + slot.restart_delay
        return slot.restart_delay

    def _kill_stuck(self, waited: float) -> None:
        for child in self._children():
            beats = self._table.beats(child.row)
            # A reload must end, even if its workers beat but never get warm.
            is_on_trial = self._fallback and child.generation == self._generation and child.kill_at is None
            is_silent = beats == child.beats or (is_on_trial and not self._is_warm(child))
            child.silent_seconds = child.silent_seconds + waited if is_silent else 0.0
            child.beats = beats
            if child.silent_seconds > self._lifecycle.worker_timeout:
                logger.warning("a worker is frozen", extra={"worker": child.worker})
                child.silent_seconds = 0.0
                child.send(signal.SIGKILL)
            elif child.kill_at is not None and time.monotonic() > child.kill_at:
                child.send(signal.SIGKILL)

    def _find_over_memory(self, waited: float) -> None:
        """Bounds what libraries leak, such as grpcio on cancelled calls."""
        catalog, inherited = self._plan.catalog, host.anonymous_bytes(os.getpid())
        bounded = catalog.limits.max_inflight_bytes + catalog.tuning.chat_cache_bytes
        for child in self._children():
            overhead = host.anonymous_bytes(child.pid) - inherited - bounded
            is_over = overhead > self._lifecycle.max_overhead_bytes
            child.seconds_over_memory = child.seconds_over_memory + waited if is_over else 0.0
            if child.seconds_over_memory > self._lifecycle.worker_timeout and not child.is_outdated:
                logger.warning(
                    "replacing a worker that stays over --max-overhead-bytes",
                    extra={"worker": child.worker, "overhead_bytes": overhead},
                )
                child.is_outdated = True

    def _reload(self) -> None:
        reloader = self.reloader
        if reloader.has_load_ended():
            for child in self._children():
                # One that was forked beside the loading thread keeps its memory, and may have a lock of its.
                child.is_outdated |= child.started_at >= reloader.started_at
            if plan := reloader.take_plan():
                self._fallback, self._plan = (self._plan, self._generation), plan
                self._replace_all(next(self._generations))
            else:
                host.prepare_to_fork()
                reloader.finish()
        elif reloader.is_running and not reloader.is_loading:
            self._advance_reload()
        reloader.start_if_due(self._plan)

    def _advance_reload(self) -> None:
        failing = next((slot for slot in self._slots if slot.failed_starts >= _STARTS_TO_FAIL_RELOAD), None)
        is_replaced = self._is_settled() and all(
            child.generation == self._generation for child in self._children()
        )
        if not (failing or is_replaced):
            return
        if self._fallback is None:
            # Even with a worker that fails, which must not hold up a reload that would mend it.
            self.reloader.finish()
        elif failing:
            self.reloader.failure = (
                f"worker {failing.worker} keeps dying as it starts; the log above says why"
            )
            (self._plan, generation), self._fallback = self._fallback, None
            self._replace_all(generation)
            for slot in self._slots:
                self._keep_previous(slot)
        else:
            has_new_models = list(self._fallback[0].catalog.models) != list(self._plan.catalog.models)
            self._fallback = None
            # These workers were forked with the old models in memory too, and only their end frees those.
            if has_new_models:
                self._replace_all(next(self._generations))

    def _replace_all(self, generation: int) -> None:
        """Each process of another generation is replaced in its turn."""
        self._generation = generation
        for slot in self._slots:
            slot.failed_starts = 0
        host.prepare_to_fork()

    def _keep_previous(self, slot: _Slot) -> None:
        """Calls off a replacement whose successor has died."""
        if slot.previous and slot.previous.kill_at is None and not slot.current:
            slot.current, slot.previous = slot.previous, None
            # A process cannot get a unix socket's name back.
            sockets = self._plan.listeners.socket_inodes(slot.worker)
            slot.current.is_outdated |= sockets != slot.previous_sockets

    def _check_sockets(self, warm: list[Child]) -> None:
        repair = self._plan.listeners.repair([child.worker for child in warm])
        self._plan.listeners.rotate(self._table.warm_workers())
        for worker in repair.workers_to_replace:
            if child := self._slots[worker].current:
                child.is_outdated = True
        # Until every process is warm, some sockets have not been looked at.
        unreachable = repair.unreachable | ({} if len(warm) == len(self._slots) else self._unreachable)
        self._table.set_unreachable(bool(unreachable))
        for address in unreachable.keys() - self._unreachable.keys():
            logger.error(
                "not ready: clients cannot connect until the socket's folder exists and the path is free",
                extra={"address": address, "reason": unreachable[address]},
            )
        for address in self._unreachable.keys() - unreachable.keys():
            logger.info("listening again", extra={"address": address})
        self._unreachable = unreachable

    def _replace_outdated(self, warm: list[Child]) -> None:
        """One successor starts at a time, which bounds the extra memory and CPU."""
        for slot in self._slots:
            if slot.current in warm:
                slot.failed_starts = 0
            if slot.previous and slot.current in warm:
                self._tell_to_drain(slot.previous, RETIRE)
            elif self._is_due(slot.current) and not slot.previous and self._is_settled():
                slot.previous, slot.current, slot.next_start = slot.current, None, 0.0
                slot.previous_sockets = self._plan.listeners.socket_inodes(slot.worker)

    def _is_due(self, child: Child | None) -> bool:
        return child is not None and (child.is_outdated or child.generation != self._generation)
