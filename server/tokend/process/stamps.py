"""Tells whether files have changed, without reading them.

Kubernetes updates a mounted Secret or ConfigMap by pointing a symlink, `..data`, at a new folder. No event
names the file, but `stat` follows the link to another inode. It also works where inotify does not, as on NFS.
"""

import stat
from collections.abc import Iterable, Mapping
from pathlib import Path

Stamp = tuple[object, ...]
# One for each model's files, by its name, and one for the rest.
Stamps = Mapping[str, Stamp]


def stamp(paths: Iterable[Path]) -> Stamp:
    return tuple((path, _identity(path)) for path in paths)


def _identity(path: Path) -> tuple[int, ...]:
    try:
        found = path.stat()
    except OSError:
        return ()
    # A pipe, as from a shell's <(...), changes by being read.
    if not stat.S_ISREG(found.st_mode):
        return ()
    return found.st_dev, found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns
