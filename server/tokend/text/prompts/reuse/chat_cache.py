"""A worker's memos of recent conversations, apart for each credential and `cache_salt`.

When it is full, room is made by the first of these that there is: a conversation that has long been idle;
one that was never continued, while those take over a quarter; any other. Of the last two kinds, the oldest
goes, of the salt that holds most, of the credential that holds most. So a flood soon displaces itself.
"""

import hashlib
import threading
from collections.abc import Hashable, Iterator, Sequence
from itertools import chain, compress
from operator import attrgetter, is_not
from time import monotonic
from typing import Any

from tokend.text.prompts.reuse.footprint import footprint
from tokend.text.prompts.reuse.memo import Memo, Stages

IDLE_SECONDS = 600
# No step on a request of this size holds the GIL for long.
_LARGEST_REQUEST = 8 << 20
# A conversation is known by its last few messages, since a client may have changed the very last.
_LAST_MESSAGES = 6
# How many messages it may have gained since this worker last saw it.
_GAINED_MESSAGES = 64
_SAMPLE_BYTES = 1024
# An entry, with its hints, its groups and a stage's own objects. And a list's slot, with its spare room.
_ENTRY_BYTES, _STAGE_BYTES, _SLOT_BYTES = 6 << 10, 1 << 10, 10


class _Group:
    """A node of the tree of kinds, credentials, salts and entries. Its members are in order of age."""

    __slots__ = ("members", "size")

    def __init__(self) -> None:
        self.members: dict[Hashable, Any] = {}
        self.size = 0


class _Entry:
    __slots__ = ("added", "hints", "measured", "messages", "path", "size", "stages", "used_at")

    def __init__(self, memo: Memo, path: tuple[bool, bytes, bytes], hints: list[int]) -> None:
        self.stages, self.messages = memo.stages, memo.messages
        self.path, self.hints, self.used_at = path, hints, monotonic()
        # The values' bytes when they were last measured whole, and the bytes of those that are new since.
        self.size = self.measured = self.added = 0


class ChatCache:
    """Thread-safe."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self.largest_request = min(max_bytes // 8, _LARGEST_REQUEST)
        self._root = _Group()
        self._by_age: dict[_Entry, None] = {}
        self._by_hint: dict[int, _Entry] = {}
        self._lock = threading.Lock()

    @property
    def size(self) -> int:
        return self._root.size

    def visit(self, model: Hashable, credential: Hashable, salt: str | None) -> "Visit":
        # Digests have a known size, and keep no token in memory.
        return Visit(self, (_digest(credential), _digest((model, salt or ""))))

    def find(self, hint: int) -> _Entry | None:
        return self._by_hint.get(hint)

    def store(self, entry: _Entry, replaced: _Entry | None) -> None:
        if entry.size > self._max_bytes // 2:
            return
        with self._lock:
            if replaced in self._by_age:
                self._remove(replaced)
            while self._root.size + entry.size > self._max_bytes:
                self._remove(self._victim())
            group = self._root
            for key in entry.path:
                group.size += entry.size
                group = group.members.get(key) or group.members.setdefault(key, _Group())
            group.size += entry.size
            group.members[entry] = self._by_age[entry] = None
            self._by_hint.update(dict.fromkeys(entry.hints, entry))

    def _victim(self) -> _Entry:
        if (oldest := next(iter(self._by_age))).used_at < monotonic() - IDLE_SECONDS:
            return oldest
        new, continued = self._root.members.get(False), self._root.members.get(True)
        group: Any = new if new and (new.size > self._max_bytes // 4 or not continued) else continued
        for _ in ("credential", "salt"):
            group = max(group.members.values(), key=attrgetter("size"))
        victim: _Entry = next(iter(group.members))
        return victim

    def _remove(self, entry: _Entry) -> None:
        del self._by_age[entry]
        for hint in entry.hints:
            if self._by_hint.get(hint) is entry:
                del self._by_hint[hint]
        group = self._root
        group.size -= entry.size
        for key in entry.path:
            parent, group = group, group.members[key]
            group.size -= entry.size
            if not group.size:
                del parent.members[key]
        del group.members[entry]


class Visit:
    """One request's use of the cache: `memo` finds the earlier request, and `store` keeps this one."""

    def __init__(self, cache: ChatCache, partition: tuple[bytes, bytes]) -> None:
        self._cache, self._partition = cache, partition
        self._found: _Entry | None = None
        self._continues = False
        self._samples: list[int] = []

    def memo(self) -> Memo:
        return Memo(self)

    def store(self, memo: Memo) -> None:
        if not (messages := memo.messages):
            return
        hints = [self._hint(messages, index) for index in _places(len(messages), _LAST_MESSAGES)]
        entry = _Entry(memo, (self._continues, *self._partition), hints + self._samples[:1])
        lists = [each for held, _, _ in memo.stages.values() for each in held]
        earlier = self._found if self._continues else None
        # Measuring takes as long as parsing, so what is gone stays counted until much has been added.
        added = footprint(list(_new_values(memo))) if earlier else None
        if earlier and added is not None and earlier.added + added < earlier.measured // 2:
            entry.measured, entry.added = earlier.measured, earlier.added + added
        elif (measured := footprint(list(chain.from_iterable(lists)))) is not None:
            entry.measured = measured
        else:
            return
        entry.size = _ENTRY_BYTES + entry.measured + entry.added + _SLOT_BYTES * sum(map(len, lists))
        entry.size += sum([_STAGE_BYTES + size for _, _, size in memo.stages.values()]) + sum(
            memo.texts.values()
        )
        self._cache.store(entry, earlier)

    def by_bytes(self, field: bytes) -> list[bytes]:
        # Samples at 2, 3, 4, 6, 8 and so on times some size: a chat that has grown still has the last or so.
        step = 1 << max(len(field).bit_length() - 2, 1)
        ends = [end for end in (3 * step, 2 * step, 3 * step // 2) if end <= len(field)]
        self._samples = [
            hash((self._partition, end, field[max(end - _SAMPLE_BYTES, 0) : end])) for end in ends
        ]
        for entry in filter(None, map(self._cache.find, self._samples)):
            if entry.path[1:] == self._partition:
                return entry.messages
        return []

    def by_messages(self, messages: list[bytes]) -> tuple[Stages, bool]:
        for index in _places(len(messages), _GAINED_MESSAGES):
            entry = self._cache.find(hint := self._hint(messages, index))
            if entry is None or entry.path[1:] != self._partition:
                continue
            # Some clients put a line in the first message that changes each time, and that no prompt has.
            first = int(index >= _LAST_MESSAGES)
            if entry.messages[first:index] == messages[first:index]:
                # Other conversations share a first message, or branch off long before the end.
                self._found, self._continues = entry, index > 0 and hint in entry.hints[:_LAST_MESSAGES]
                return entry.stages, index > 0
        return {}, False

    def _hint(self, messages: list[bytes], index: int) -> int:
        return hash((self._partition, index, messages[index], index and messages[index - 1]))


def _places(length: int, last: int) -> list[int]:
    """The last few indexes of a list and, for a history that was edited, a few earlier ones, descending."""
    start = max(length - last, 0)
    earlier = [(1 << power) - 1 for power in reversed(range(start.bit_length()))]
    return [*reversed(range(start, length)), *earlier]


def _new_values(memo: Memo) -> Iterator[Any]:
    for name, (lists, _, _) in memo.stages.items():
        earlier: Sequence[Sequence[Any]] = memo.lists(name) or [()] * len(lists)
        for new, old in zip(lists, earlier, strict=True):
            yield from compress(new, map(is_not, new, old))
            yield from new[len(old) :]


def _digest(value: Hashable) -> bytes:
    return hashlib.blake2s(repr(value).encode()).digest()
