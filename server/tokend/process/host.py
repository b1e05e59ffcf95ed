"""What the operating system grants a process, and the few things asked of it directly."""

import contextlib
import ctypes
import gc
import os
import resource
import signal
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

_PR_SET_PDEATHSIG = 1
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
# In memory.stat, of cgroup versions 2 and 1.
_UNRECLAIMABLE = {"anon", "shmem", "total_rss", "total_shmem"}
_CGROUPS, _MEMBERSHIP, _MEMINFO = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup"), Path("/proc/meminfo")
# Of the machine's memory, where no cgroup sets a limit. The rest is for others, such as the engine.
_MACHINE_SHARE = 0.5


def available_cpus(cgroups: Path = _CGROUPS, membership: Path = _MEMBERSHIP) -> float:
    """The CPUs that this process may run on, or its cgroup's quota if that is less."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min([cores, *_quotas(cgroups, membership)])


def memory_limit(
    cgroups: Path = _CGROUPS, membership: Path = _MEMBERSHIP, meminfo: Path = _MEMINFO
) -> int | None:
    """The cgroup's limit, or else a share of the machine's memory. None where the system does not say."""
    if (machine := _size(meminfo, "MemTotal")) is None:
        return None
    folders = _cgroup_folders("memory", cgroups, membership)
    limits = (limit for folder in folders for limit in _memory_limits(folder) if limit < machine)
    return min(limits, default=int(machine * _MACHINE_SHARE))


def free_memory(
    cgroups: Path = _CGROUPS, membership: Path = _MEMBERSHIP, meminfo: Path = _MEMINFO
) -> int | None:
    """What the machine and the cgroup's limit leave. Cached files count as free."""
    available = _size(meminfo, "MemAvailable")
    free = [] if available is None else [available]
    for folder in _cgroup_folders("memory", cgroups, membership):
        words = _words(folder / "memory.stat")
        used = sum(int(size) for name, size in pairwise(words) if name in _UNRECLAIMABLE)
        free += [limit - used for limit in _memory_limits(folder)]
    return min(free, default=None)


def _memory_limits(folder: Path) -> list[int]:
    words = _words(folder / "memory.max") + _words(folder / "memory.limit_in_bytes")
    return [int(word) for word in words if word.isdigit()]


def _quotas(cgroups: Path, membership: Path) -> Iterator[float]:
    for folder in _cgroup_folders("cpu", cgroups, membership):
        version_1 = _words(folder / "cpu.cfs_quota_us") + _words(folder / "cpu.cfs_period_us")
        words = _words(folder / "cpu.max") or version_1
        if len(words) == 2 and words[0].isdigit():
            yield int(words[0]) / int(words[1])


def _cgroup_folders(controller: str, cgroups: Path, membership: Path) -> Iterator[Path]:
    for line in filter(None, _read(membership).split("\n")):
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            # Any ancestor can set a limit. In a container, the mount itself is the container's group.
            for level in (Path(group), *Path(group).parents):
                yield cgroups / (controller if controllers else "") / level.relative_to("/")


def _read(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""


def _words(path: Path) -> list[str]:
    return _read(path).split()


def _size(path: Path, name: str) -> int | None:
    """From a file of lines such as `MemTotal: 1024 kB`."""
    kilobytes = dict(pairwise(_words(path))).get(f"{name}:")
    return None if kilobytes is None else int(kilobytes) << 10


def anonymous_bytes(pid: int) -> int:
    """A process's resident memory that no file backs, or 0 where the system does not say."""
    pages = [int(word) for word in _words(Path(f"/proc/{pid}/statm"))]
    return (pages[1] - pages[2]) * resource.getpagesize() if pages else 0


def resident_bytes(*, peak: bool = False) -> int:
    """Of this process, or 0 where the system does not say."""
    return _size(Path("/proc/self/status"), "VmHWM" if peak else "VmRSS") or 0


def allow_many_connections() -> None:
    """The usual soft limit of 1,024 open files is there for programs that use select()."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def prepare_to_fork() -> None:
    """Gives back what loading left behind, and keeps the collector from copying shared pages."""
    gc.unfreeze()  # Or the models that a reload replaced would never be collected.
    gc.collect()
    gc.freeze()
    _libc("malloc_trim", 0)


def return_freed_memory() -> None:
    """After one large buffer, glibc would keep up to 64 MB at the top of the reloading thread's heap."""
    _libc("mallopt", _M_MMAP_THRESHOLD, 128 << 10)
    _libc("mallopt", _M_TRIM_THRESHOLD, 128 << 10)


def keep_freed_memory() -> None:
    """By default each buffer over 128 KB is mapped afresh, and a long prompt pays a page fault per 4 KB."""
    _libc("mallopt", _M_MMAP_THRESHOLD, 4 << 20)
    _libc("mallopt", _M_TRIM_THRESHOLD, 16 << 20)


def die_with_parent() -> None:
    """Works even on a frozen process, which could not notice for itself."""
    _libc("prctl", _PR_SET_PDEATHSIG, int(signal.SIGKILL), 0, 0, 0)


def _libc(function: str, *arguments: int) -> None:
    with contextlib.suppress(AttributeError):  # Not every C library has it.
        getattr(ctypes.CDLL(None), function)(*arguments)
