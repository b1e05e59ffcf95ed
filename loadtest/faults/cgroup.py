"""A real memory limit, as a container has: a cgroup of its own, inside the one that this process is in."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

_MOUNT = Path("/sys/fs/cgroup")


@dataclass(frozen=True)
class MemoryCgroup:
    folder: Path
    is_version_1: bool

    @property
    def launcher(self) -> list[str]:
        """Put before a command, it runs it in the cgroup."""
        return ["sh", "-c", 'echo $$ >"$0" && exec "$@"', str(self.folder / "cgroup.procs")]

    def peak(self) -> int:
        return int(self._read("memory.max_usage_in_bytes", "memory.peak"))

    def kills(self) -> int:
        words = self._read("memory.oom_control", "memory.events").split()
        return int(words[words.index("oom_kill") + 1])

    def _read(self, version_1: str, version_2: str) -> str:
        return (self.folder / (version_1 if self.is_version_1 else version_2)).read_text()


@contextlib.contextmanager
def memory_cgroup(limit: int) -> Iterator[MemoryCgroup]:
    """Raises OSError where this process may not make one."""
    groups = dict(line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().split())
    is_version_1 = "memory" in groups
    own = _MOUNT / "memory" / groups["memory"][1:] if is_version_1 else _MOUNT / groups[""][1:]
    (folder := own / f"tokend-{os.getpid()}").mkdir()
    try:
        (folder / ("memory.limit_in_bytes" if is_version_1 else "memory.max")).write_text(str(limit))
        yield MemoryCgroup(folder, is_version_1)
    finally:
        folder.rmdir()
