"""Bounds on one render. The template is the operator's, but the values that drive it are the caller's."""

import io
import time
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from typing import Any

from tokend.errors import InvalidInput, OverLimit

MAX_CPU_SECONDS = 5.0
# Text that passes through nested macros is counted at each level.
_MAX_BUFFERED_PER_OUTPUT = 8
_MAX_INTEGER_BITS = 1 << 16
_POINTER_BYTES = 8


class RenderLimits:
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

    def _over_limit(self) -> OverLimit:
        return OverLimit("the size of the rendered chat", self._max_bytes, "--max-render-bytes")


current_limits: ContextVar[RenderLimits] = ContextVar("current_limits")


def check_size(size: int) -> None:
    current_limits.get().check_size(size)


def multiply(left: Any, right: Any) -> Any:
    for items, times in ((left, right), (right, left)):
        if isinstance(times, int) and isinstance(items, str | list | tuple):
            check_size(len(items) * times * (1 if isinstance(items, str) else _POINTER_BYTES))
    if isinstance(left, int) and isinstance(right, int):
        _check_bits(left.bit_length() + right.bit_length())
    return left * right


def power(base: Any, exponent: Any) -> Any:
    if isinstance(base, int) and isinstance(exponent, int):
        _check_bits((base.bit_length() - 1) * exponent)
    return base**exponent


def _check_bits(bits: int) -> None:
    if bits > _MAX_INTEGER_BITS:
        raise OverflowError("the integer is too large")


def width_of(padding: Any) -> int:
    return padding if isinstance(padding, int) else len(padding) if isinstance(padding, str) else 0


def _padded(_text: Any, width: Any = 0, *_: Any, **__: Any) -> int:
    return width_of(width)


def _indented(text: Any, width: Any = 4, *_: Any, **__: Any) -> int:
    return len(str(text).splitlines() or [""]) * width_of(width)


def _batched(_items: Any, linecount: Any, fill_with: Any = None) -> int:
    return 0 if fill_with is None else width_of(linecount) * _POINTER_BYTES


def _sliced(_items: Any, slices: Any, fill_with: Any = None) -> int:
    return width_of(slices) * _POINTER_BYTES


def _untabbed(text: str, tabsize: Any = 8) -> int:
    return text.count("\t") * width_of(tabsize)


def _replaced(text: Any, old: Any, new: Any, count: Any = None) -> int:
    growth = len(str(new)) - len(str(old))
    if growth <= 0:
        return 0
    found = str(text).count(str(old))
    return growth * (min(found, count) if isinstance(count, int) and count >= 0 else found)


# For operations that can make far more than they are given: the least that each makes, from its arguments.
FILTER_GROWTH: dict[str, Callable[..., int]] = {
    "batch": _batched,
    "slice": _sliced,
    "center": _padded,
    "indent": _indented,
    "replace": _replaced,
}
METHOD_GROWTH: dict[str, Callable[..., int]] = {
    **dict.fromkeys(("center", "ljust", "rjust", "zfill"), _padded),
    "expandtabs": _untabbed,
    "replace": _replaced,
}
