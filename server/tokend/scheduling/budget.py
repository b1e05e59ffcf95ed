"""The memory that a worker holds for its callers, outside the engine."""

from collections.abc import Callable, Hashable

from tokend.errors import Overloaded
from tokend.telemetry.series import Series


class MemoryBudget:
    def __init__(self, limit: int, gauge: Series) -> None:
        self.limit = limit
        self.held = 0
        # Frees memory at the cost of a caller that has more queued than this one. False if none has.
        self.shed: Callable[[Hashable, int], bool] = lambda caller, size: False
        self._gauge = gauge

    def add(self, size: int) -> None:
        """For what cannot be refused, such as a reply. A negative size gives memory back."""
        self.held += size
        self._gauge.set(self.held)

    def make_room(self, size: int, caller: Hashable, headroom: int = 0) -> None:
        """Raises unless `size` more bytes fit, within `headroom` beyond the limit."""
        while self.held + size > self.limit + headroom:
            if not self.shed(caller, size):
                raise Overloaded(
                    f"the worker would hold more than {self.limit} bytes for its callers; "
                    "retry later, add capacity, or raise the server's --max-inflight-bytes"
                )


class Allocation:
    """A part of the budget that grows and shrinks. The call that made it frees it."""

    __slots__ = ("_budget", "_caller", "_is_freed", "size")

    def __init__(self, budget: MemoryBudget, caller: Hashable) -> None:
        self._budget, self._caller = budget, caller
        self._is_freed = False
        self.size = 0

    def reserve(self, more: int) -> None:
        self._budget.make_room(more, self._caller)
        self.resize(self.size + more)

    def resize(self, size: int) -> None:
        if not self._is_freed:
            self._budget.add(size - self.size)
            self.size = size

    def free(self) -> None:
        """For good, since a stream's task can run on for a moment after its call has ended."""
        self.resize(0)
        self._is_freed = True
