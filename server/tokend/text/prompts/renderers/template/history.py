"""The history cache: the ids of the segments, usually turns, that recent prompts were made of.

A segment is found by its whole text, never by a hash alone, so a hit is always exact. Segments are
not linked to their successors: that would skip some hashing, but would let one caller's timing show
what followed a turn in another's chat.
"""

import threading
from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass
from itertools import repeat

# What Python spends on a segment besides its text and ids: its objects and its slot in the LRU.
_OVERHEAD_BYTES = 512
# Past this many, the rest of a prompt is one segment: text made of nothing but boundaries stays cheap.
MAX_SEGMENTS = 20_000

# The tokenizer that the ids belong to, the boundary token (none, at a prompt's start), and the text after it.
Key = tuple[Hashable, bytes, bytes]


@dataclass(slots=True)
class Segment:
    key: Key
    ids: bytes = b""

    @property
    def text(self) -> bytes:
        return self.key[1] + self.key[2]

    @property
    def text_bytes(self) -> int:
        return len(self.key[1]) + len(self.key[2])

    @property
    def size_bytes(self) -> int:
        return self.text_bytes + len(self.ids) + _OVERHEAD_BYTES


@dataclass(slots=True)
class Lookup:
    """A prompt as segments, and those of them whose ids the caller must fill in."""

    segments: list[Segment]
    missing: list[Segment]

    @classmethod
    def uncached(cls, prompt: bytes) -> "Lookup":
        whole = [Segment((None, b"", prompt))]
        return cls(whole, whole)


class HistoryCache:
    """A thread-safe LRU. Holds at most `max_bytes` for all models together."""

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self._size = 0
        self._segments: OrderedDict[Key, Segment] = OrderedDict()
        self._lock = threading.Lock()

    @property
    def size_bytes(self) -> int:
        return self._size

    def look_up(self, tokenizer: Hashable, prompt: bytes, boundary: bytes) -> Lookup:
        """Cuts `prompt` before occurrences of `boundary`, and finds the segments that are known."""
        first, *rest = prompt.split(boundary, MAX_SEGMENTS)
        keys: list[Key] = [(tokenizer, b"", first)] if first else []
        keys += zip(repeat(tokenizer), repeat(boundary), rest)
        # Hashing and comparing need no lock: `get` is atomic, and a stored segment never changes.
        found = list(map(self._segments.get, keys))
        with self._lock:
            for segment in filter(None, found):
                try:  # noqa: SIM105 (`suppress` would double the time under the lock)
                    self._segments.move_to_end(segment.key)
                except KeyError:
                    pass
        # A segment that the prompt repeats is encoded once.
        missing = {key: Segment(key) for key, hit in zip(keys, found, strict=True) if hit is None}
        return Lookup(
            [hit or missing[key] for key, hit in zip(keys, found, strict=True)], [*missing.values()]
        )

    def store(self, lookup: Lookup) -> None:
        """Keeps the missing segments of `lookup`, once the caller has filled in their ids."""
        for segment in lookup.missing:
            size = segment.size_bytes
            with self._lock:
                if size > self.max_bytes or segment.key in self._segments:
                    continue
                while self._size + size > self.max_bytes:
                    self._size -= self._segments.popitem(last=False)[1].size_bytes
                self._segments[segment.key] = segment
                self._size += size
