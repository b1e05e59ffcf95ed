"""The memory that backends take while they run, which can be a hundred times the size of their input.

Each worker has a part of --max-working-bytes to itself. Half is kept in common, for one large request at a
time in the whole server, so that the largest request does not shrink with every further worker.
"""

import contextlib
import ctypes
import fcntl
import math
from time import monotonic

from tokend.errors import OverLimit

# How often a job that waits for memory looks again.
POLL_SECONDS = 0.005


class WorkingMemory:
    """Created before the first fork."""

    def __init__(self, limit: int, workers: int) -> None:
        """A limit of 0 is none."""
        self.own = limit // 2 // workers if limit else math.inf
        self._largest = self.own + limit // 2
        self._next_turn = 0.0
        # A record lock belongs to its process, so a worker that dies lets go.
        # Through libc, since Pythons that are built for old systems, such as conda's, lack os.memfd_create.
        self._lock: int = ctypes.CDLL(None).memfd_create(b"tokend", 0) if limit else -1

    def check(self, memory: int) -> None:
        if memory > self._largest:
            raise OverLimit(
                f"a request that can take {memory} bytes of working memory",
                int(self._largest),
                "memory limit or --max-working-bytes",
            )

    def take_common(self) -> bool:
        if monotonic() < self._next_turn:
            return False
        try:
            fcntl.lockf(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            return False
        self._next_turn = math.inf
        return True

    def release_common(self) -> None:
        with contextlib.suppress(AttributeError):  # Only glibc has it, or needs it.
            ctypes.CDLL(None).malloc_trim(0)
        fcntl.lockf(self._lock, fcntl.LOCK_UN)
        # Late enough that any other worker that is waiting gets its turn first.
        self._next_turn = monotonic() + 3 * POLL_SECONDS
