"""The reasons to forward all of a model's bodies that arise while it is served, shared by every process."""

import mmap

import msgspec
from msgspec import Struct

from tokend.telemetry.shared_table import shared_rows

# A request and its reply are checked only if they fit, together, in one process's slot.
MOST_CHECKED_BYTES = 4 << 20
_SLOT_BYTES = MOST_CHECKED_BYTES + 4096
_SIZE_BYTES = 4


class Sample(Struct, array_like=True):
    """A request for the engine, and what tokend answered."""

    path: str
    request: bytes
    reply: bytes
    # Otherwise `reply` has only ids or counts.
    is_whole: bool


class Distrust:
    """Created before the fork. It needs no lock: a worker only sets its own mark, and the watcher clears it.

    A mismatch is kept, so that it can be tried again after the worker that found it has gone.
    """

    def __init__(self, rows: int) -> None:
        self._rows = rows
        # One for each process that has found a mismatch, and a last one for settings that have changed.
        self._marks = mmap.mmap(-1, rows + 1)
        # Pages that are never written take no memory.
        self._slots = [mmap.mmap(-1, _SLOT_BYTES) for _ in range(rows)]
        [self._changes] = shared_rows(1, 1)

    def __bool__(self) -> bool:
        return self._marks.find(b"\1", 0) >= 0

    def add_mismatch(self, row: int, sample: Sample) -> None:
        if not self._marks[row]:
            data = msgspec.msgpack.encode(sample)
            self._slots[row][: _SIZE_BYTES + len(data)] = len(data).to_bytes(_SIZE_BYTES) + data
            self._marks[row] = 1

    def mismatches(self) -> dict[int, Sample]:
        marked = {row: slot for row, slot in enumerate(self._slots) if self._marks[row]}
        return {
            row: msgspec.msgpack.decode(
                slot[_SIZE_BYTES : _SIZE_BYTES + int.from_bytes(slot[:_SIZE_BYTES])], type=Sample
            )
            for row, slot in marked.items()
        }

    def clear_mismatch(self, row: int) -> None:
        self._marks[row] = 0

    def note_settings(self, are_other: bool) -> None:
        """Each time that the engine's settings change: whether they are now other than the loaded ones."""
        self._marks[self._rows] = are_other
        self._changes[0] += 1

    @property
    def settings_version(self) -> int:
        """0 while the loaded settings are the engine's. Otherwise it grows with each change."""
        return int(self._changes[0]) if self._marks[self._rows] else 0
