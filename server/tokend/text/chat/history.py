"""The history cache: ids of the stretches that recent prompts were made of.

A stretch is found by its whole text, never by a hash alone, so a hit is always exact. Each remembers
the stretch that last followed it. A resent conversation is therefore walked with one comparison a
turn, and only what is new gets searched for its end and hashed.
"""

import threading
from collections import OrderedDict
from dataclasses import dataclass

# What Python spends on a stretch besides its text and ids: its objects and two table slots.
_OVERHEAD_BYTES = 512
# Past this many, the rest of a prompt is one stretch: text made of nothing but boundaries stays cheap.
_MAX_STRETCHES = 20_000

# One model's stretches, by text. Only a HistoryCache touches what is inside.
Shelf = dict[bytes, "Stretch"]


@dataclass(slots=True, eq=False)
class Stretch:
    text: bytes
    ids: bytes = b""
    # None before it is stored and after it is evicted.
    shelf: Shelf | None = None
    successor: "Stretch | None" = None


@dataclass(slots=True)
class Lookup:
    """A prompt as stretches. `ids` has one item for each, which is empty at the `missing` indices."""

    stretches: list[Stretch]
    ids: list[bytes]
    missing: list[int]


class HistoryCache:
    """Thread-safe. Holds at most `max_bytes` for all models together, dropping the least recently used."""

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self._size = 0
        self._by_age: OrderedDict[Stretch, None] = OrderedDict()
        self._lock = threading.Lock()

    @property
    def size_bytes(self) -> int:
        return self._size

    def look_up(self, shelf: Shelf, prompt: bytes, boundary: bytes) -> Lookup:
        """Cuts `prompt` before occurrences of `boundary`, and finds the stretches that are known."""
        stretches: list[Stretch] = []
        missing = []
        start, length = 0, len(prompt)
        with self._lock:
            while start < length:
                end = prompt.find(boundary, start + 1) if len(stretches) < _MAX_STRETCHES else -1
                text = prompt[start : end if end >= 0 else length]
                start += len(text)
                if (known := shelf.get(text)) is None:
                    missing.append(len(stretches))
                    stretches.append(Stretch(text))
                    continue
                if stretches:
                    _link(stretches[-1], known)
                run, start = _follow(known, prompt, start, boundary)
                stretches += run
                for stretch in run:
                    self._by_age.move_to_end(stretch)
            return Lookup(stretches, [stretch.ids for stretch in stretches], missing)

    def store(self, shelf: Shelf, lookup: Lookup) -> None:
        """Keeps the missing stretches of `lookup`, once the caller has filled in their ids."""
        stretches = lookup.stretches
        with self._lock:
            for index in lookup.missing:
                stretch = stretches[index] = shelf.get(stretches[index].text) or stretches[index]
                if stretch.shelf is None:
                    stretch.ids = lookup.ids[index]
                    self._add(shelf, stretch)
                if index > 0:
                    _link(stretches[index - 1], stretch)
                if index + 1 < len(stretches):
                    _link(stretch, stretches[index + 1])

    def _add(self, shelf: Shelf, stretch: Stretch) -> None:
        size = _size_of(stretch)
        if size > self.max_bytes:
            return
        while self._size + size > self.max_bytes:
            self._evict()
        shelf[stretch.text], stretch.shelf = stretch, shelf
        self._by_age[stretch] = None
        self._size += size

    def _evict(self) -> None:
        stretch, _ = self._by_age.popitem(last=False)
        self._size -= _size_of(stretch)
        if stretch.shelf is not None:
            del stretch.shelf[stretch.text]
        # Its predecessor may still point here, and must not keep anything alive.
        stretch.text = stretch.ids = b""
        stretch.shelf = stretch.successor = None


def _follow(first: Stretch, prompt: bytes, start: int, boundary: bytes) -> tuple[list[Stretch], int]:
    """`first`, which ends at `start`, and its successors for as long as `prompt` has them; and their end."""
    run = [first]
    guess = first.successor
    # Every successor begins with a boundary, so each that matches proves the end of the one before.
    while guess is not None and (text := guess.text) and prompt.startswith(text, start):
        run.append(guess)
        start += len(text)
        guess = guess.successor
    if start < len(prompt) and not prompt.startswith(boundary, start):
        start -= len(run.pop().text)
    return run, start


def _link(stretch: Stretch, successor: Stretch) -> None:
    if stretch.shelf is not None and successor.shelf is not None:
        stretch.successor = successor


def _size_of(stretch: Stretch) -> int:
    return len(stretch.text) + len(stretch.ids) + _OVERHEAD_BYTES
