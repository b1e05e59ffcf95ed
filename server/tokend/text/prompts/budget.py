"""Bounds on one render. A template is the operator's, but the values that drive it are the caller's."""

import io
import time
from collections.abc import Iterable

from tokend.errors import InvalidInput, OverLimit, TooSlow

MAX_CPU_SECONDS = 5.0
# Text that passes through nested macros is counted at each level.
_MAX_BUFFERED_PER_OUTPUT = 8
_CHARS_AT_ONCE = 1 << 20


class Budget:
    def __init__(self, max_bytes: int, seconds: float | None = None) -> None:
        """`seconds` is what earlier renders of the same request have left."""
        self._max_bytes, seconds = max_bytes, MAX_CPU_SECONDS if seconds is None else seconds
        # The characters that a template may still write: to the output, and to macros and blocks.
        self.room, self.buffer_room = max_bytes, max_bytes * _MAX_BUFFERED_PER_OUTPUT
        self._cpu_deadline = time.thread_time() + seconds
        # Loops watch the wall clock, which is far cheaper to read, and call `check_time` once it passes.
        self.deadline = time.monotonic() + seconds

    def seconds_left(self) -> float:
        return self._cpu_deadline - time.thread_time()

    def check_time(self) -> None:
        left = self.seconds_left()
        if left <= 0:
            raise InvalidInput(
                f"the chat template ran for over {MAX_CPU_SECONDS:g} s; "
                "send fewer messages or smaller template arguments"
            )
        self.deadline = time.monotonic() + left

    def check_size(self, size: int) -> None:
        if size > self._max_bytes:
            raise self.over_limit()

    def encode(self, chunks: list[str], written: int) -> bytes:
        """Empties `chunks`. Joined before encoding, one emoji would make all four bytes a character."""
        if self._max_bytes - self.room < _CHARS_AT_ONCE:
            self.check_size(written + len(text := b"".join(map(str.encode, chunks))))
            chunks.clear()
            return text
        output = io.BytesIO()
        chunks.reverse()
        while chunks:
            self.check_size(written + output.tell() + len(part := chunks.pop().encode()))
            output.write(part)
        return output.getvalue()

    def join(self, chunks: Iterable[str]) -> str:
        parts, size = [], 0
        for chunk in chunks:
            self.check_size(size := size + len(chunk))
            parts.append(chunk)
        return "".join(parts)

    def over_limit(self) -> BaseException:
        return OverLimit("the size of the rendered chat", self._max_bytes, "--max-render-bytes")


class LoopBudget(Budget):
    """On the event loop, where going over only means that the work starts again on a thread."""

    def __init__(self, max_bytes: int, deadline: float) -> None:
        self._max_bytes, self.deadline = max_bytes, deadline
        self.room, self.buffer_room = max_bytes, max_bytes * _MAX_BUFFERED_PER_OUTPUT

    def check_time(self) -> None:
        raise TooSlow

    def over_limit(self) -> BaseException:
        return TooSlow()
