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

ID_BYTES = 4
# So much of a prompt's end is nearly always context enough, and opening costs the same for any prompt.
_TAIL_IDS = 64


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


def pack_run(ids: Any) -> tuple[bytes, bytes]:
    """One stream's id, or list of ids, as `pack_step` gives it."""
    if type(ids) is int and 0 <= ids < 1 << 32:
        return ids.to_bytes(ID_BYTES, "little"), b""
    return pack_step([ids], 1)


def pack_step(ids: Any, streams: int) -> tuple[bytes, bytes]:
    """The ids end to end, and how many each stream takes. No counts means one each."""
    each = ids.buffer if isinstance(ids, Encoding) else ids
    if streams != len(each):
        raise InvalidArgument(f"there are {streams} streams but ids for {len(each)}; give each its ids")
    try:
        return pack_ids(each), b""
    except InvalidArgument:
        runs = [
            pack_ids(run if isinstance(run, Encoding) or hasattr(run, "__iter__") else [run]) for run in each
        ]
        return b"".join(runs), pack_ids([len(run) // ID_BYTES for run in runs])


def prompt_attempts(prompt_ids: Ids, echo: bool) -> list[Any]:
    """What to open with: the prompt's tail, and then the whole if the tail gave no context."""
    prompt: Any = prompt_ids.buffer if isinstance(prompt_ids, Encoding) else prompt_ids
    is_long = hasattr(prompt, "__len__") and len(prompt) > _TAIL_IDS
    return [prompt[-_TAIL_IDS:], prompt] if is_long and not echo else [prompt]


def _is_id(value: Any) -> bool:
    try:
        return 0 <= operator.index(value) < 1 << 32
    except TypeError:
        return False
