"""Finds stop strings in text that arrives in pieces.

A sequence holds back the longest end of its text that is the start of a stop string. Where that end
begins only ever moves forward, so a character costs, amortised, two binary searches: one for a stop that
ends at it, and one for a stop that starts at it. They compare UTF-8, for which Python uses `memcmp`.
An Aho-Corasick automaton would take hundreds of bytes, and a microsecond to build, for each stop character.
"""

import re
import sys
from bisect import bisect_left, bisect_right, insort
from collections.abc import Callable, Container, Sequence
from functools import partial

# What Python spends on a set of stop strings, and on each one besides its text.
_SET_BYTES = 1536
_STOP_BYTES = 768
# A regex is the quickest filter, but each alternative adds to the time that it takes to compile.
_MAX_REGEX_PREFIXES = 8


class StopStrings:
    def __init__(self, stops: Sequence[str]) -> None:
        self.strings = tuple(stops)
        self._sorted = sorted([stop.encode() for stop in stops])
        # Without those that end with another, so that a text's only candidate is its neighbour in the order.
        self._reversed: list[bytes] = []
        for backwards in sorted([stop[::-1] for stop in self._sorted]):
            if not (self._reversed and backwards.startswith(self._reversed[-1])):
                self._reversed.append(backwards)
        self._first_bytes = bytes([stop[0] for stop in self._sorted])
        self._last_bytes = bytes([stop[0] for stop in self._reversed])
        self._lasts = frozenset([stop[-1] for stop in stops])
        self._by_first: dict[str, list[str]] = {}
        for stop in stops:
            self._by_first.setdefault(stop[0], []).append(stop)
        # Two characters, because the first alone is often a space and would match most tokens.
        self._prefixes = frozenset([stop[:2] for stop in stops])
        # Text in which this finds nothing starts no stop string, and need not be scanned.
        self.may_start: Callable[[str], object] = (
            re.compile("|".join(map(_pattern, sorted(self._prefixes))) or "(?!)").search
            if len(self._prefixes) <= _MAX_REGEX_PREFIXES
            else partial(_has_prefix, self._prefixes, self._by_first)
        )
        self._last_nodes: dict[str, int] = {}

    @staticmethod
    def memory_for(stops: Sequence[str]) -> int:
        """At most what the stop strings take, with the text that a sequence can hold back for them."""
        sizes = [sys.getsizeof(stop) + 2 * len(stop.encode()) for stop in stops]
        return _SET_BYTES + _STOP_BYTES * len(sizes) + sum(sizes) + max(sizes) if sizes else 0

    def scan(self, held: str, text: str) -> tuple[str, str, str | None]:
        """The text to hold back, the text that is now safe to send, and the first stop to be completed."""
        unsent = held + text
        ends_nothing = self._lasts.isdisjoint(text)
        if ends_nothing and unsent in self._by_first:
            return unsent, "", None
        data = unsent.encode()
        if not ends_nothing and (ended := self._through_first_stop(data, len(text.encode()))):
            # Of stops that end together, vLLM takes the first listed.
            stop = next(filter(ended.endswith, self.strings))
            return "", ended.removesuffix(stop), stop
        if not self.may_start(unsent):
            return "", unsent, None
        for start, byte in enumerate(data):
            if byte in self._first_bytes:
                tail = data[start:]
                if self._sorted[bisect_left(self._sorted, tail, 0, len(self._sorted) - 1)].startswith(tail):
                    return (tail.decode(), data[:start].decode(), None) if start else (unsent, "", None)
        return "", unsent, None

    def _through_first_stop(self, data: bytes, new_bytes: int) -> str:
        """The text up to the end of the first stop that ends in the last `new_bytes`, or nothing."""
        backwards = data[::-1]
        for after in reversed(range(new_bytes)):
            if backwards[after] in self._last_bytes:
                head = backwards[after:]
                if head.startswith(self._reversed[bisect_right(self._reversed, head) - 1]):
                    return head[::-1].decode()
        return ""

    # A checkpoint names the held text by its node in a trie of the stop strings, numbered in the order of
    # insertion. Each string adds a run of nodes that ends with its own, so the trie need not be built.

    def node_of(self, held: str) -> int:
        for stop in self._by_first.get(held[:1], ()):
            if stop.startswith(held):
                return (self._last_nodes or self._number_nodes())[stop] - len(stop) + len(held)
        return 0

    def held_at(self, node: int) -> str | None:
        """None if there is no such node."""
        if node == 0:
            return ""
        for stop, last in (self._last_nodes or self._number_nodes()).items():
            if node <= last:
                return stop[: len(stop) - (last - node)]
        return None

    def _number_nodes(self) -> dict[str, int]:
        """The highest node once each string is in."""
        earlier: list[str] = []
        last = 0
        for stop in self.strings:
            index = bisect_left(earlier, stop)
            neighbours = earlier[max(index - 1, 0) : index + 1]
            last += len(stop) - max([_common_prefix(stop, other) for other in neighbours], default=0)
            self._last_nodes.setdefault(stop, last)
            insort(earlier, stop)
        return self._last_nodes


def _pattern(prefix: str) -> str:
    return re.escape(prefix[0]) + (rf"(?:{re.escape(prefix[1])}|\Z)" if prefix[1:] else "")


def _has_prefix(prefixes: Container[str], firsts: Container[str], text: str) -> bool:
    first = ""
    for character in text:
        if first and (first + character in prefixes or first in prefixes):
            return True
        first = character if character in firsts else ""
    return first != ""


def _common_prefix(one: str, other: str) -> int:
    """Its length, by binary search, so that the characters are compared in C."""
    return bisect_right(range(1, len(one) + 1), False, key=lambda end: not other.startswith(one[:end]))


NO_STOP_STRINGS = StopStrings(())
