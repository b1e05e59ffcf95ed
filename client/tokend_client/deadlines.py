"""The deadlines of many futures on one timer. A timer each would cost as much as a shared call does."""

import asyncio
import math
from time import monotonic

_RESOLUTION = 0.001


class Deadlines:
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._waiting: dict[asyncio.Future[None], float] = {}
        self.forget = self._waiting.pop
        self._timer: asyncio.TimerHandle | None = None
        self._due = math.inf

    def watch(self, deadline: float) -> asyncio.Future[None]:
        """A future that is done by the deadline. The caller must `forget` it in the end, whatever happens."""
        future = self._loop.create_future()
        self._waiting[future] = deadline
        if deadline < self._due:
            self._wake_at(deadline)
        return future

    def _wake_at(self, due: float) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._due = due
        if due != math.inf:
            self._timer = self._loop.call_later(max(due - monotonic(), _RESOLUTION), self._expire)

    def _expire(self) -> None:
        now = monotonic()
        for future, deadline in self._waiting.items():
            if deadline <= now and not future.done():
                future.set_result(None)
        self._wake_at(
            min((deadline for deadline in self._waiting.values() if deadline > now), default=math.inf)
        )
