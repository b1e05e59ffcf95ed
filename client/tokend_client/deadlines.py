"""The deadlines of many futures on one timer. A timer each would cost as much as a shared call does."""

import asyncio
import math
from time import monotonic
from typing import Any

from tokend_client import errors

_RESOLUTION = 0.001


class Deadlines:
    def __init__(self) -> None:
        self.loop = asyncio.get_running_loop()
        self._waiting: dict[asyncio.Future[Any], float] = {}
        self.forget = self._waiting.pop
        self._timer: asyncio.TimerHandle | None = None
        self._due = math.inf

    def watch(self, future: asyncio.Future[Any], deadline: float) -> None:
        """Fails the future at its deadline. The caller must `forget` it in the end, whatever happens."""
        self._waiting[future] = deadline
        if deadline < self._due:
            self._wake_at(deadline)

    def _wake_at(self, due: float) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._due = due
        if due != math.inf:
            self._timer = self.loop.call_later(max(due - monotonic(), _RESOLUTION), self._expire)

    def _expire(self) -> None:
        now = monotonic()
        for future, deadline in self._waiting.items():
            if deadline <= now and not future.done():
                future.set_exception(errors.timed_out())
        self._wake_at(
            min((deadline for deadline in self._waiting.values() if deadline > now), default=math.inf)
        )
