"""One worker process, as the supervisor sees it."""

import logging
import os
import signal
import time
from dataclasses import dataclass, field
from typing import NoReturn

from tokend.process import host
from tokend.process.worker import WorkerPlan, run_worker

logger = logging.getLogger(__name__)

SUPERVISOR_SIGNALS = {signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGCHLD}


@dataclass
class Child:
    worker: int
    # In the worker table and the metrics.
    row: int
    pid: int
    # Counts up with each round of replacing all the workers.
    generation: int
    started_at: float = field(default_factory=time.monotonic)
    beats: float = 0.0
    silent_seconds: float = 0.0
    seconds_over_memory: float = 0.0
    # To be replaced when its turn comes, whatever its generation.
    is_outdated: bool = False
    # Set once it has been told to drain.
    kill_at: float | None = None

    def send(self, number: int) -> None:
        os.kill(self.pid, number)

    def exit_code(self) -> int | None:
        """Reaps the process if it has ended."""
        pid, status = os.waitpid(self.pid, os.WNOHANG)
        return os.waitstatus_to_exitcode(status) if pid else None


def fork_worker(plan: WorkerPlan, worker: int, row: int, generation: int) -> Child:
    supervisor = os.getpid()
    # Blocked across the fork, or the child could run the supervisor's handlers.
    signal.pthread_sigmask(signal.SIG_BLOCK, SUPERVISOR_SIGNALS)
    try:
        if (pid := os.fork()) == 0:
            _become_worker(plan, worker, row, supervisor)
    finally:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, SUPERVISOR_SIGNALS)
    return Child(worker, row, pid, generation)


def _become_worker(plan: WorkerPlan, worker: int, row: int, supervisor: int) -> NoReturn:
    code = 1
    try:
        host.die_with_parent()
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        # These may reach the whole process group, and it is the supervisor that drains or reloads.
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, SUPERVISOR_SIGNALS)
        if os.getppid() == supervisor:
            plan.catalog.worker_table.take_row(worker, row)
            run_worker(plan, worker)
            code = 0
    except BaseException:
        logger.exception("the worker failed", extra={"worker": worker})
    finally:
        os._exit(code)  # Never unwind into the supervisor's clean-up.
