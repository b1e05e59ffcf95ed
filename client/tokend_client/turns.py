"""Lets calls go one at a time, in the same words for the asyncio client and the blocking one."""

import asyncio
import threading
from collections.abc import Awaitable
from typing import Annotated, TypeAlias

from tokend_client.protocol import R

# What a backend's I/O gives.
AsyncioResult: TypeAlias = Awaitable[R]
ThreadResult: TypeAlias = Annotated[R, "at once"]


class AsyncioTurns:
    def __init__(self) -> None:
        self._lock = asyncio.Lock()
        self.give_back = self._lock.release

    async def take(self, seconds: float) -> bool:
        """Not with `wait_for`, which before Python 3.12 can swallow a cancellation."""
        taking = asyncio.create_task(self._lock.acquire())
        try:
            await asyncio.wait([taking], timeout=seconds)
        except asyncio.CancelledError:
            if not taking.cancel() and not taking.cancelled():
                self.give_back()
            raise
        return not taking.cancel()


class ThreadTurns:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self.give_back = self._lock.release

    def take(self, seconds: float) -> bool:
        return self._lock.acquire(timeout=min(max(seconds, 0), threading.TIMEOUT_MAX))
