"""Bounds on one render. A template is the operator's, but the values that drive it are the caller's."""

import io
import time
from collections.abc import Iterable

from tokend.errors import InvalidInput, OverLimit, TooSlow

MAX_CPU_SECONDS = 5.0
# Text that passes through nested macros is counted at each level.
_MAX_BUFFERED_PER_OUTPUT = 8


class Budget:
    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._buffer_room = max_bytes * _MAX_BUFFERED_PER_OUTPUT
        self._cpu_deadline = time.thread_time() + MAX_CPU_SECONDS
        # Loops watch the wall clock, which is far cheaper to read, and call `check_time` once it passes.
        self.deadline = time.monotonic() + MAX_CPU_SECONDS

    def check_time(self) -> None:
        left = self._cpu_deadline - time.thread_time()
        if left <= 0:
            raise InvalidInput(
                f"the chat template ran for over {MAX_CPU_SECONDS:g} s; "
                "send fewer messages or smaller template arguments"
            )
        self.deadline = time.monotonic() + left

    def check_size(self, size: int) -> None:
        if size > self._max_bytes:
            raise self._over_limit()

    def buffered(self, text: str) -> str:
        """Counts text that a macro or a block holds back from the output."""
        self._buffer_room -= len(text)
        if self._buffer_room < 0:
            raise self._over_limit()
        return text

    def collect(self, chunks: Iterable[str]) -> bytes:
        """Encodes chunk by chunk: joined first, one emoji would make all the text four bytes a character."""
        output, room = io.BytesIO(), self._max_bytes
        for part in map(str.encode, chunks):
            room -= len(part)
            if room < 0:
                raise self._over_limit()
            output.write(part)
        return output.getvalue()

    def join(self, chunks: Iterable[str]) -> str:
        parts, size = [], 0
        for chunk in chunks:
            self.check_size(size := size + len(chunk))
            parts.append(chunk)
        return "".join(parts)

    def _over_limit(self) -> BaseException:
        return OverLimit("the size of the rendered chat", self._max_bytes, "--max-render-bytes")


class LoopBudget(Budget):
    """On the event loop, where going over only means that the work starts again on a thread."""

    def __init__(self, max_bytes: int, deadline: float) -> None:
        self._max_bytes, self.deadline = max_bytes, deadline
        self._buffer_room = max_bytes * _MAX_BUFFERED_PER_OUTPUT

    def check_time(self) -> None:
        raise TooSlow

    def _over_limit(self) -> BaseException:
        return TooSlow()
