"""The files of one unix socket address: PATH, PATH.lock, and for gRPC a PATH.n for each worker.

Whoever holds the lock on PATH.lock owns the rest. Any of them can be deleted under a running server.
"""

import contextlib
import errno
import fcntl
import os
import socket
from pathlib import Path
from typing import IO

from tokend.errors import StartupError


class SocketFiles:
    def __init__(self, path: Path, workers: int = 0) -> None:
        """Claims the path, or raises."""
        self.path = path
        self._lock_path = Path(f"{path}.lock")
        self._sockets = [path, *map(self.of_worker, range(workers))]
        self._lock = self._take_lock()
        self._was_lost = False
        try:
            for each in self._sockets:
                if each.exists() and not each.is_socket():
                    raise StartupError(
                        f"{each} exists and is not a socket; remove it, or choose another path"
                    )
                if not _remove_if_stale(each):
                    raise OSError(errno.EADDRINUSE, "listening")
        except BaseException:
            self._sockets = []
            self.close()
            raise

    def of_worker(self, worker: int) -> Path:
        return Path(f"{self.path}.{worker}")

    def is_ours(self) -> bool:
        try:
            return os.path.samestat(os.fstat(self._lock.fileno()), self._lock_path.stat())
        except OSError:
            return False

    def keep_claim(self) -> None:
        """Raises while the folder is missing, or another server has taken the path."""
        if not self.is_ours():
            self._was_lost = True
            previous, self._lock = self._lock, self._take_lock()
            previous.close()
        if self._was_lost:
            self._was_lost = False
            for each in self._sockets:
                _remove_if_stale(each)

    def point_at(self, worker: int) -> None:
        target, staging = self.of_worker(worker), Path(f"{self.path}.new")
        if not (self.path.exists() and self.path.samefile(target)):
            staging.unlink(missing_ok=True)
            try:
                staging.hardlink_to(target)
            except OSError:  # Some file systems have no hard links.
                target.stat()
                staging.symlink_to(target.name)
            staging.replace(self.path)

    def close(self) -> None:
        if self.is_ours():
            for each in (*self._sockets, self._lock_path):
                each.unlink(missing_ok=True)
        self._lock.close()

    def _take_lock(self) -> IO[str]:
        with contextlib.ExitStack() as on_failure:
            lock = on_failure.enter_context(self._lock_path.open("a"))
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise OSError(errno.EADDRINUSE, "another server has taken the path") from None
            on_failure.pop_all()
        return lock


def _remove_if_stale(path: Path) -> bool:
    """Whether the path is now free."""
    if path.is_socket():
        with socket.socket(socket.AF_UNIX) as probe:
            probe.settimeout(1)
            if probe.connect_ex(str(path)) == errno.ECONNREFUSED:
                path.unlink()
    return not path.exists()
