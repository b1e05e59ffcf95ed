"""A lane's thread. An executor would do, at several times the cost of each hand-off."""

import asyncio
import contextlib
import os
import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")


class LaneThread:
    def __init__(self, name: str, niceness: int) -> None:
        self._loop = asyncio.get_running_loop()
        # A lane has one batch in hand at a time, so this never holds more than one.
        self._inbox: SimpleQueue[tuple[Callable[[], Any], Callable[[Any], object]]] = SimpleQueue()
        threading.Thread(target=self._serve, args=[niceness], name=f"{name}-lane", daemon=True).start()

    def run(self, work: Callable[[], T], then: Callable[[T], object]) -> None:
        """`work` must not raise. `then` gets its result, on the event loop."""
        self._inbox.put((work, then))

    def _serve(self, niceness: int) -> None:
        with contextlib.suppress(OSError):  # A sandbox may forbid it.
            os.nice(niceness)  # On Linux, for this thread alone.
        while not self._loop.is_closed():
            self._take_turn(*self._inbox.get())

    def _take_turn(self, work: Callable[[], T], then: Callable[[T], object]) -> None:
        """A call of its own, so that an idle thread keeps no batch alive."""
        self._loop.call_soon_threadsafe(then, work())
