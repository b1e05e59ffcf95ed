"""What the workers and the supervisor know about each other: who is warm, alive and busy."""

import secrets
import time

from tokend.telemetry.shared_table import shared_rows

_WARM, _BEATS, _CORES, _ACTIVE_AT = range(4)
_STARTED, _UNREACHABLE = range(2)
# A worker that ran a batch this recently is taken to be using its core.
_ACTIVE_SECONDS = 0.005


class WorkerTable:
    """Created before the first fork. A process writes only its own row, here and in the metrics.

    Each worker has two rows, so that its process and that one's replacement can run side by side.
    The last row is the supervisor's.
    """

    def __init__(self, workers: int, cpus: float) -> None:
        self.workers = workers
        self.cpus = cpus
        self.server_id = secrets.token_hex(8)
        self.rows = 2 * workers + 1
        self.supervisor_row = self.rows - 1
        self._rows = shared_rows(self.rows, 4)
        [self._server] = shared_rows(1, 2)
        # Not shared: each process sets its own after the fork.
        self._row_offset = 0

    def rows_of(self, worker: int) -> tuple[int, int]:
        return worker, self.workers + worker

    def warm_workers(self) -> list[int]:
        return [worker for worker in range(self.workers) if any(map(self.is_warm, self.rows_of(worker)))]

    def all_warm(self) -> bool:
        return len(self.warm_workers()) == self.workers

    def has_been_ready(self) -> bool:
        return bool(self._server[_STARTED])

    def is_ready(self) -> bool:
        return self.has_been_ready() and self.all_warm() and not self._server[_UNREACHABLE]

    # For the supervisor, which tells processes apart by their rows.

    def mark_ready(self) -> None:
        """When every worker is warm for the first time."""
        self._server[_STARTED] = True

    def set_unreachable(self, unreachable: bool) -> None:
        self._server[_UNREACHABLE] = unreachable

    def is_warm(self, row: int) -> bool:
        return bool(self._rows[row][_WARM])

    def beats(self, row: int) -> float:
        return self._rows[row][_BEATS]

    def mark_dead(self, row: int) -> None:
        self._rows[row][_WARM] = self._rows[row][_CORES] = 0

    # For a worker's process.

    def take_row(self, worker: int, row: int) -> None:
        self._row_offset = row - worker

    def own_row(self, worker: int) -> int:
        return worker + self._row_offset

    def set_warm(self, worker: int, warm: bool) -> None:
        self._rows[self.own_row(worker)][_WARM] = warm

    def beat(self, worker: int) -> None:
        self._rows[self.own_row(worker)][_BEATS] += 1

    def mark_active(self, worker: int, now: float) -> None:
        self._rows[self.own_row(worker)][_ACTIVE_AT] = now

    def claim_cores(self, worker: int, wanted: int) -> int:
        """Takes the worker's own core and as many idle ones as it wants, until `release_cores`.

        Two workers that claim in the same instant may count the same core, for one batch.
        """
        own, recently = self.own_row(worker), time.monotonic() - _ACTIVE_SECONDS
        in_use = sum(
            max(row[_CORES], row[_ACTIVE_AT] > recently)
            for other, row in enumerate(self._rows)
            if other != own
        )
        cores = max(1, min(wanted, int(self.cpus - in_use)))
        self._rows[own][_CORES] = cores
        return cores

    def release_cores(self, worker: int) -> None:
        self._rows[self.own_row(worker)][_CORES] = 0
