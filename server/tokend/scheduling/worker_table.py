"""What the workers and the supervisor know about each other: who is warm, alive and busy."""

import secrets
import time

from tokend.scheduling.shared_table import shared_rows

_WARM, _BEATS, _CORES, _ACTIVE_AT = range(4)
# A worker that ran a batch this recently is taken to be using its core.
_ACTIVE_SECONDS = 0.005


class WorkerTable:
    """Created before the first fork. A worker writes only its own row."""

    def __init__(self, workers: int, cpus: float) -> None:
        self.workers = workers
        self.cpus = cpus
        self.server_id = secrets.token_hex(8)
        self._rows = shared_rows(workers, 4)
        [self._ready] = shared_rows(1, 1)

    def mark_ready(self) -> None:
        """For the supervisor, when every worker is warm for the first time."""
        self._ready[0] = 1.0

    def has_been_ready(self) -> bool:
        return bool(self._ready[0])

    def set_warm(self, worker: int, warm: bool) -> None:
        self._rows[worker][_WARM] = warm

    def warm_workers(self) -> list[int]:
        return [worker for worker, row in enumerate(self._rows) if row[_WARM]]

    def all_warm(self) -> bool:
        return all(row[_WARM] for row in self._rows)

    def beat(self, worker: int) -> None:
        self._rows[worker][_BEATS] += 1

    def beats(self, worker: int) -> float:
        return self._rows[worker][_BEATS]

    def mark_active(self, worker: int, now: float) -> None:
        self._rows[worker][_ACTIVE_AT] = now

    def claim_cores(self, worker: int, wanted: int) -> int:
        """Takes the worker's own core and as many idle ones as it wants, until `release_cores`.

        Two workers that claim in the same instant may count the same core, for one batch.
        """
        recently = time.monotonic() - _ACTIVE_SECONDS
        in_use = sum(
            max(row[_CORES], row[_ACTIVE_AT] > recently)
            for other, row in enumerate(self._rows)
            if other != worker
        )
        cores = max(1, min(wanted, int(self.cpus - in_use)))
        self._rows[worker][_CORES] = cores
        return cores

    def release_cores(self, worker: int) -> None:
        self._rows[worker][_CORES] = 0

    def mark_dead(self, worker: int) -> None:
        self.set_warm(worker, False)
        self.release_cores(worker)
