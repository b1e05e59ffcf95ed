"""Packs ids for the wire, without a Python int for each where they are already in a buffer."""

import operator
from array import array
from collections.abc import Sequence
from typing import Any, Protocol

from tokend_client.errors import InvalidArgument
from tokend_client.results import Encoding


class _Array(Protocol):
    def __array__(self) -> Any: ...


Ids = Sequence[int] | Encoding | _Array


def pack_ids(ids: Any) -> bytes:
    if isinstance(ids, Encoding):
        ids = ids.buffer
    if isinstance(ids, memoryview) and ids.format == "I" and ids.ndim == 1:
        return ids.tobytes()
    if isinstance(ids, str | bytes | bytearray) or not hasattr(ids, "__len__"):
        raise InvalidArgument(f"ids must be a list or an array of integers, not {type(ids).__name__}")
    if hasattr(ids, "__array__"):
        ids = ids.__array__()
        if (
            ids.ndim == 1
            and ids.dtype.kind in "iu"
            and (not len(ids) or (ids.min() >= 0 and ids.max() < 1 << 32))
        ):
            return bytes(ids.astype("<u4", copy=False).tobytes())
        ids = ids.tolist()
    try:
        return array("I", ids).tobytes()
    except (OverflowError, TypeError):
        position, value = next((n, value) for n, value in enumerate(ids) if not _is_id(value))
        raise InvalidArgument(
            f"id {value!r:.40} at position {position} is not in the vocabulary; ids are integers from 0 up"
        ) from None


def _is_id(value: Any) -> bool:
    try:
        return 0 <= operator.index(value) < 1 << 32
    except TypeError:
        return False
