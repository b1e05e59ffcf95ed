"""The one rule for all that a worker's callers share: bytes in flight, open calls and streams.

A caller is charged for what has arrived, never for what it declares. When a bound is full, an upload or a
reply that has stalled gives way first. After that the caller that holds most does, which may be the one
that asks.
"""

import asyncio
import heapq
import math
from collections import OrderedDict
from collections.abc import Callable, Hashable
from operator import attrgetter
from time import monotonic

from tokend.errors import Overloaded
from tokend.telemetry.series import Series

# A transfer has stalled unless it moves this share of its size in this time.
STALL_SECONDS, _PROGRESS_SHARE = 2.0, 1 / 8
# Ending a smaller one would free less than it costs.
_LEAST_STALLED_BYTES = 4096
# One message may be larger than the bound. It counts for this share at most, and leaves others the rest.
_MESSAGE_SHARE = 3 / 4
# What is there already, and so cannot be refused, may fill this much before anything gives way to it.
_OVERDRAFT = 5 / 4
# A caller with thousands of holdings loses one in this many at a time, so that it is searched less often.
_SEARCH_EVERY = 256

GiveWay = Callable[[Overloaded], object]
_size = attrgetter("size")


class _Account:
    __slots__ = ("holdings", "size")

    def __init__(self) -> None:
        self.holdings: dict[Holding, None] = {}
        self.size = 0


class Bound:
    def __init__(
        self, limit: int, refusal: str, gauge: Series | None = None, most_each: float = math.inf
    ) -> None:
        """`refusal` is the message for whoever gives way. No caller may ask for more than `most_each`."""
        self.limit, self._most_each = limit, most_each
        self.held = self._counted = 0
        self._refusal, self._gauge = refusal, gauge
        self._accounts: dict[Hashable, _Account] = {}
        # When each transfer last made progress, the earliest first.
        self._transfers: OrderedDict[Holding, float] = OrderedDict()
        self._will_settle = False

    def held_by(self, caller: Hashable) -> int:
        return account.size if (account := self._accounts.get(caller)) else 0

    def drop_stalled(self) -> None:
        """For work that waits until `held` is within the limit."""
        while self.held > self.limit and (stalled := self._stalled()):
            self._evict(stalled)

    def _make_room(self, size: int, caller: Hashable, asker: "Holding | None", limit: float) -> bool:
        """False if it is `caller` that has to give way."""
        while self._counted + size > limit:
            if (stalled := self._stalled()) and stalled is not asker:
                self._evict(stalled)
                continue
            largest = max(self._accounts.values(), key=_size, default=None)
            if largest is None or largest.size <= self.held_by(caller) + size:
                return False
            # Of equals, the newest, which has had the least work.
            count = 1 + len(largest.holdings) // _SEARCH_EVERY
            for holding in heapq.nlargest(count, reversed(largest.holdings), key=_size):
                self._evict(holding)
        return True

    def _stalled(self) -> "Holding | None":
        holding, since = next(iter(self._transfers.items()), (None, math.inf))
        return holding if since < monotonic() - STALL_SECONDS else None

    def _evict(self, holding: "Holding") -> None:
        if size := holding.size:
            holding.give_way(Overloaded(self._refusal))
            if holding.size >= size:  # Its owner lets go only on a later turn of the loop.
                holding.free()

    def _settle(self) -> None:
        self._will_settle = False
        self._make_room(0, None, None, self.limit * _OVERDRAFT)


class Holding:
    """A part of a bound that grows and shrinks. `give_way` ends whatever it is held for."""

    __slots__ = ("_bound", "_caller", "_is_freed", "_most_counted", "_moved", "give_way", "size")

    def __init__(self, bound: Bound, caller: Hashable, give_way: GiveWay, is_message: bool = False) -> None:
        self._bound, self._caller, self.give_way = bound, caller, give_way
        self._most_counted = int(bound.limit * _MESSAGE_SHARE) if is_message else 1 << 62
        self._is_freed = False
        self.size = self._moved = 0

    def reserve(self, more: int) -> None:
        """Grows at the cost of larger holders, or raises."""
        bound = self._bound
        is_allowed = not self._is_freed and bound.held_by(self._caller) + more <= bound._most_each
        if not (is_allowed and bound._make_room(self._growth(more), self._caller, self, bound.limit)):
            raise Overloaded(bound._refusal)
        self.resize(self.size + more)

    def could_grow(self, more: int) -> bool:
        """Whether a `resize` would leave it standing. Nothing is reserved."""
        bound, growth = self._bound, self._growth(more)
        return (
            bound._counted + growth <= bound.limit * _OVERDRAFT
            or bound._stalled() is not None
            or max(map(_size, bound._accounts.values())) > bound.held_by(self._caller) + growth
        )

    def resize(self, size: int) -> None:
        """For what cannot be refused, such as a reply. Nothing gives way before the loop's next turn."""
        if self._is_freed or not (change := size - self.size):
            return
        bound = self._bound
        if (account := bound._accounts.get(self._caller)) is None:
            account = bound._accounts[self._caller] = _Account()
        bound._counted += self._growth(change)
        bound.held += change
        account.size += change
        self.size = size
        if size:
            account.holdings[self] = None
        else:
            del account.holdings[self]
            self.end_transfer()
            if not account.size:
                del bound._accounts[self._caller]
        if bound._gauge is not None:
            bound._gauge.set(bound.held)
        if bound._counted > bound.limit * _OVERDRAFT and not bound._will_settle:
            bound._will_settle = True
            asyncio.get_running_loop().call_soon(bound._settle)

    def transfer(self, moved: int) -> None:
        """Says that the next move is the caller's, which has just sent or read `moved` bytes."""
        transfers = self._bound._transfers
        self._moved += moved
        if self.size >= _LEAST_STALLED_BYTES and (
            self not in transfers or self._moved >= self.size * _PROGRESS_SHARE
        ):
            self._moved, transfers[self] = 0, monotonic()
            transfers.move_to_end(self)

    def end_transfer(self) -> None:
        self._bound._transfers.pop(self, None)

    def free(self) -> None:
        """For good, since a stream's task can run on for a moment after its call has ended."""
        self.resize(0)
        self._is_freed, self.give_way = True, id  # The callback would tie its owner into a cycle.

    def _growth(self, more: int) -> int:
        return min(self.size + more, self._most_counted) - min(self.size, self._most_counted)
