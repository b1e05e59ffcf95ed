"""Checks the operations that can make far more than they are given, before they do."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from tokend.text.prompts.budget import Budget

_MAX_INTEGER_BITS = 1 << 16
_POINTER_BYTES = 8


current_budget: ContextVar[Budget] = ContextVar("current_budget")


def check_size(size: int) -> None:
    current_budget.get().check_size(size)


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
