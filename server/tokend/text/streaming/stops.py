"""Finds stop strings in text that arrives in pieces, with an Aho-Corasick automaton.

A node stands for the longest end of the text that is the start of a stop string, which is exactly the text
to hold back. So a sequence needs only a node's number, and a character costs amortised constant time.
"""

import re
from collections import deque

ROOT = 0


class StopStrings:
    def __init__(self, stops: tuple[str, ...]) -> None:
        self.strings = stops
        self._children: list[dict[str, int]] = [{}]
        # Each node's text, as a stop string and how much of it.
        self._prefixes = [("", 0)]
        # The longest stop string that each node's text ends with.
        self._matches: list[str | None] = [None]
        for stop in stops:
            self._insert(stop)
        self._fallbacks = [ROOT] * len(self)
        self._link()
        # Text in which this finds nothing leads from the root to the root, and need not be scanned.
        self.may_start = re.compile("|".join(map(_opening, stops)) or "(?!)").search

    def __len__(self) -> int:
        return len(self._children)

    def held(self, node: int) -> str:
        stop, length = self._prefixes[node]
        return stop[:length]

    def scan(self, node: int, text: str) -> tuple[int, str, str | None]:
        """The next node, the text that is now safe to send, and the first stop string to be completed."""
        if node == ROOT and not self.may_start(text):
            return ROOT, text, None
        held = self.held(node)
        unsent = held + text
        for end, character in enumerate(text, len(held) + 1):
            node = self._follow(node, character)
            if stop := self._matches[node]:
                return ROOT, unsent[: end - len(stop)], stop
        return node, unsent[: len(unsent) - self._prefixes[node][1]], None

    def _follow(self, node: int, character: str) -> int:
        while node != ROOT and character not in self._children[node]:
            node = self._fallbacks[node]
        return self._children[node].get(character, ROOT)

    def _insert(self, stop: str) -> None:
        node = ROOT
        for length, character in enumerate(stop, 1):
            node = self._children[node].setdefault(character, len(self))
            if node == len(self):
                self._children.append({})
                self._prefixes.append((stop, length))
                self._matches.append(None)
        self._matches[node] = stop

    def _link(self) -> None:
        waiting = deque(self._children[ROOT].values())
        while waiting:
            parent = waiting.popleft()
            for character, node in self._children[parent].items():
                fallback = self._fallbacks[node] = self._follow(self._fallbacks[parent], character)
                self._matches[node] = self._matches[node] or self._matches[fallback]
                waiting.append(node)


def _opening(stop: str) -> str:
    """Two characters, because the first alone is often a space and would match most tokens."""
    return re.escape(stop[0]) + (rf"(?:{re.escape(stop[1])}|\Z)" if len(stop) > 1 else "")
