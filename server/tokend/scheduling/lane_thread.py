"""A lane's thread. An executor would do, at several times the cost of each hand-off."""

import asyncio
import contextlib
import os
import threading
import time
from collections.abc import Callable, Sequence
from queue import SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")

# The CPU time that work may take, in all and for each byte: many times what the slowest backend needs.
_BASE_SECONDS, _SECONDS_PER_BYTE = 10.0, 1e-5
# Less CPU time than this between two looks is the noise of idle threads.
_NOISE_SECONDS = 0.005


class LaneThread:
    def __init__(self, name: str, niceness: int) -> None:
        self._loop = asyncio.get_running_loop()
        # It holds one batch, and the large replies of batches that have ended.
        self._inbox: SimpleQueue[tuple[Callable[[], Any], Callable[[Any], object], float]] = SimpleQueue()
        # The CPU seconds that the work in hand may take; 0 while there is none.
        self.allowance = 0.0
        self.turns = 0
        thread = threading.Thread(target=self._serve, args=[niceness], name=f"{name}-lane", daemon=True)
        thread.start()
        self.clock = time.pthread_getcpuclockid(thread.ident or 0)

    def run(self, work: Callable[[], T], then: Callable[[T], object], size: int, seconds: float = 0) -> None:
        """`work` must not raise. `then` gets its result, on the event loop.

        `seconds` is what the work may take beyond what its `size` in bytes explains.
        """
        self._inbox.put((work, then, _BASE_SECONDS + size * _SECONDS_PER_BYTE + seconds))

    def _serve(self, niceness: int) -> None:
        with contextlib.suppress(OSError):  # A sandbox may forbid it.
            os.nice(niceness)  # On Linux, for this thread alone.
        while not self._loop.is_closed():
            self._take_turn(*self._inbox.get())

    def _take_turn(self, work: Callable[[], T], then: Callable[[T], object], allowance: float) -> None:
        """A call of its own, so that an idle thread keeps no batch alive."""
        self.turns += 1
        self.allowance = allowance
        result = work()
        self.allowance = 0.0
        self._loop.call_soon_threadsafe(then, result)


class Watchdog:
    """Tells a thread that hangs from one with long work, by CPU time, which load does not inflate."""

    def __init__(self, threads: Sequence[LaneThread]) -> None:
        self._threads = threads
        # For each thread at the last look: its turn, its CPU time, and what that turn had taken.
        self._seen = [(0, 0.0, 0.0)] * len(threads)
        self._pools = 0.0

    def is_any_busy(self) -> bool:
        return any(thread.allowance for thread in self._threads)

    def is_any_stuck(self) -> bool:
        """Whether work in hand has not run since the last look, or has run for too long. For the loop."""
        clocks = [time.clock_gettime(thread.clock) for thread in self._threads]
        # A backend may work on a pool of threads, while the lane's own sleeps.
        pools = time.process_time() - time.thread_time() - sum(clocks)
        in_pools = pools - self._pools if pools - self._pools > _NOISE_SECONDS else 0.0
        self._pools, is_stuck = pools, False
        for index, (thread, clock) in enumerate(zip(self._threads, clocks, strict=True)):
            turn, last_clock, spent = self._seen[index]
            if (allowance := thread.allowance) and thread.turns == turn:
                ran = clock - last_clock + in_pools
                spent += ran
                is_stuck |= not ran or spent > allowance
            else:
                spent = 0.0
            self._seen[index] = thread.turns, clock, spent
        return is_stuck
