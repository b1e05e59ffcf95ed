"""Lengths, padding and tensors, by the rules of `transformers`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib import import_module
from typing import Any, TypeVar

from tokend_client.hf.base import unsupported

T = TypeVar("T")
Columns = dict[str, list[Any]]

# The `model_max_length` of a model that states none.
NO_LIMIT = int(1e30)

_PADDINGS = {False: None, "do_not_pad": None, True: "longest", "longest": "longest", "max_length": "fixed"}
_TRUNCATIONS = {None: False, False: False, "do_not_truncate": False}
_TRUNCATIONS |= {True: True, "longest_first": True, "only_first": True}
_FILLERS = {"token_type_ids": 0, "attention_mask": 0, "special_tokens_mask": 1, "offset_mapping": (0, 0)}


@dataclass(frozen=True)
class Lengths:
    truncate_to: int | None
    pads: bool
    # None means the longest row.
    pad_to: int | None
    multiple: int | None

    @classmethod
    def read(
        cls, padding: Any, truncation: Any, max_length: int | None, multiple: int | None, model_limit: int
    ) -> "Lengths":
        padding, truncation = (getattr(each, "value", each) for each in (padding, truncation))
        if padding not in _PADDINGS:
            raise ValueError(f"padding cannot be {padding!r}; choose from {list(_PADDINGS)}")
        if truncation not in _TRUNCATIONS:
            raise unsupported(f"truncation={truncation!r}", f"choose from {list(_TRUNCATIONS)}")
        is_implied = max_length is not None and padding is False and truncation is None
        if max_length is None and model_limit <= 1e20:
            max_length = model_limit
        truncate_to = max_length if is_implied or _TRUNCATIONS[truncation] else None
        pad_to = max_length if _PADDINGS[padding] == "fixed" else None
        pads = _PADDINGS[padding] == "longest" or pad_to is not None
        if pads and multiple and truncate_to and truncate_to % multiple:
            raise ValueError(
                f"max_length, {truncate_to}, must be a multiple of pad_to_multiple_of, {multiple}"
            )
        return cls(truncate_to, pads, pad_to, multiple)

    def pad(self, columns: Columns, pad_id: int, side: str) -> None:
        if side not in ("left", "right"):
            raise ValueError(f"padding_side cannot be {side!r}; choose 'left' or 'right'")
        width = max(map(len, columns["input_ids"]), default=0) if self.pad_to is None else self.pad_to
        width += -width % (self.multiple or 1)
        for name, rows in columns.items():
            for row in rows:
                at = 0 if side == "left" else len(row)
                row[at:at] = [_FILLERS.get(name, pad_id)] * (width - len(row))


def to_tensor(rows: list[Any], kind: Any) -> Any:
    kind = getattr(kind, "value", kind)
    if kind not in ("np", "pt"):
        raise unsupported(f"return_tensors={kind!r}", "choose 'pt' or 'np'")
    is_ragged = len({len(row) for row in rows if isinstance(row, list)}) > 1
    if kind == "np":
        numpy = import_module("numpy")
        if is_ragged:
            return numpy.asarray([numpy.asarray(row) for row in rows], dtype=object)
        return numpy.asarray(rows, dtype=numpy.int64)
    if is_ragged:
        raise ValueError("rows of different lengths make no tensor; pass padding=True")
    torch = import_module("torch")
    return torch.tensor(rows, dtype=torch.int64)


def to_lists(ids: Any) -> Any:
    """Of a tensor, an array, or a list of either."""
    if hasattr(ids, "tolist"):
        return ids.tolist()
    if isinstance(ids, list | tuple):
        return [each if type(each) is int else to_lists(each) for each in ids]
    return ids


def within_limits(
    items: Sequence[T], sizes: Sequence[int], max_items: int, max_size: int
) -> Iterator[list[T]]:
    """Runs that each fit in one request, unless a single item does not."""
    run: list[T] = []
    total = 0
    for item, size in zip(items, sizes, strict=True):
        if run and (len(run) == max_items or total + size > max_size):
            yield run
            run, total = [], 0
        run.append(item)
        total += size
    if run:
        yield run
