"""What each stage made of one request, for the next request of the same conversation.

A stage keeps its inputs beside its outputs, and reuses an output only after comparing the inputs themselves.
So whichever earlier request a memo is given, the result is the same. Only a shared beginning is ever reused,
which is all that an engine's prefix cache reveals.
"""

import marshal
import re
from collections.abc import Callable, Hashable, Sequence
from itertools import compress, count
from operator import is_not, ne
from typing import Any, Protocol, TypeVar

T = TypeVar("T")
# A stage's lists of parsed values, and any other state with its size in bytes.
Stages = dict[Hashable, tuple[Sequence[Sequence[Any]], Any, int]]

_COMMA = re.compile(rb"\s*,\s*")
# Clients that change earlier messages mostly change the last few.
_CHANGED_MESSAGES = 6
# Of a chat that is this long when first seen, only the ids are kept, which costs next to nothing. Keeping all
# would add half to its time, and to that of every request once the cache is too small for the traffic.
_NEWCOMER_BYTES = 96 << 10
_NOTHING: tuple[Sequence[Sequence[Any]], Any, int] = ((), None, 0)


class Finder(Protocol):
    def by_bytes(self, field: bytes) -> list[bytes]:
        """The messages of an earlier request whose list may begin as this JSON does."""

    def by_messages(self, messages: list[bytes]) -> tuple[Stages, bool]:
        """The stages of an earlier request with some of these messages, and whether with more than one."""


class Memo:
    """One thread's at a time. Nothing that it holds may ever be changed."""

    __slots__ = ("_finder", "earlier", "is_on", "messages", "stages", "texts")

    def __init__(self, finder: Finder | None = None) -> None:
        """Without a `finder`, nothing is kept."""
        self._finder, self.is_on = finder, finder is not None
        self.earlier: Stages = {}
        self.stages: Stages = {}
        # As the caller wrote them. With these, the ids are kept even if the memo is not on.
        self.messages: list[bytes] = []
        # The sizes of long texts that stages hold, by their ids, since two may hold the same.
        self.texts: dict[int, int] = {}

    def split(self, field: bytes, split: Callable[[bytes], list[bytes]]) -> list[bytes]:
        """The items of a JSON list. Those of an earlier request are compared, which is far quicker.

        If `split` gives up, and so gives none, then so does this.
        """
        old = self._finder.by_bytes(field) if self._finder else []
        start = field.find(b"{")
        if len(old) > 1 and (comma := _COMMA.match(field, start + len(old[0]), start + len(old[0]) + 64)):
            for known in (old, old[:-_CHANGED_MESSAGES]):
                # Each is an object, so whatever follows one is outside it.
                if known and field.startswith(prefix := comma[0].join(known), start):
                    rest = split(b"[0" + field[start + len(prefix) :])
                    return rest and known + rest[1:]
        return split(field)

    def parse(self, name: Hashable, messages: list[bytes], parse: Callable[[int], list[T]]) -> list[T]:
        """The first stage, which finds the earlier request. `parse` is told the first message to parse."""
        if self._finder is None or len(messages) < 2:  # A lone message is no conversation yet.
            self.forget()
            return parse(0)
        self.messages, (self.earlier, is_known) = messages, self._finder.by_messages(messages)
        if not is_known and sum(map(len, messages)) > _NEWCOMER_BYTES:
            self.keep(name, messages, [])
            self.is_on = False
            return parse(0)
        old, parsed = self.lists(name) or ([], [])
        start = min(equal_length(old, messages), len(parsed))
        messages[:start] = old[:start]
        self.keep(name, messages, result := [*parsed[:start], *parse(start)])
        return result

    def extend(self, name: Hashable, inputs: list[Any], compute: Callable[[int], list[T]]) -> list[T]:
        """An output for each input. `compute` gives those from an index on."""
        if not self.is_on:
            return compute(0)
        old, outputs = self.lists(name) or ([], [])
        start = same_length(old, inputs)
        self.keep(name, inputs, result := [*outputs[:start], *compute(start)])
        return result

    def once(self, name: Hashable, inputs: list[Any], compute: Callable[[], T]) -> T:
        """One output of all the inputs."""
        if not self.is_on:
            return compute()
        old, outputs = self.lists(name) or ([], [])
        is_known = outputs and len(old) == len(inputs) == same_length(old, inputs)
        self.keep(name, inputs, result := outputs if is_known else [compute()])
        return result[0]

    def lists(self, name: Hashable) -> Sequence[Sequence[Any]]:
        return self.earlier.get(name, _NOTHING)[0]

    def state(self, name: Hashable) -> Any:
        return self.earlier.get(name, _NOTHING)[1]

    def keep(
        self, name: Hashable, *lists: Sequence[Any], state: Any = None, size: int = 0, text: bytes = b""
    ) -> None:
        """The cache measures `lists`. It takes `state` to hold `text`, and `size` bytes more."""
        if self.is_on or (self.messages and not lists):
            self.stages[name] = lists, state, size
            self.texts[id(text)] = len(text)

    def forget(self) -> None:
        """For a result that depends on more than the request."""
        if self.is_on:
            self.is_on, self.stages, self.messages = False, {}, []


NO_MEMO = Memo()


def equal_length(old: Sequence[Any], new: Sequence[Any]) -> int:
    """Of the shared beginning, for items such as bytes, where `==` tells all."""
    return next(compress(count(), map(ne, old, new)), min(len(old), len(new)))


def same_length(old: Sequence[Any], new: Sequence[Any]) -> int:
    """The same for any values. To `==`, 1 is 1.0 and True, and the order of keys is nothing."""
    for index in compress(count(), map(is_not, old, new)):
        if (frozen := freeze(old[index])) is None or frozen != freeze(new[index]):
            return index
    return min(len(old), len(new))


def freeze(value: Any) -> bytes | None:
    """Bytes that tell plain data from all other, or None if it is not plain data."""
    try:
        # Later versions also write which parts are one object.
        return marshal.dumps(value, 2)
    except ValueError:
        return None
