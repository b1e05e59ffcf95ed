"""Walks the fields of a serialized message without building it.

An empty item takes two bytes on the wire and dozens once parsed, so a large message is counted, or
cut into parts, before protobuf sees it. Whatever is malformed ends the walk, for the parser to refuse.
"""

from collections.abc import Iterator
from itertools import islice

# Below this, even a message of nothing but empty items is cheap to parse.
_SMALL_BYTES = 1 << 20
_FIELDS_PER_PART = 4096
_VARINT, _DELIMITED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}
_GROUP_MARKS = (3, 4)


def has_more_fields_than(limit: int, data: bytes, nested: int | None = None) -> bool:
    """Also counts the fields inside each field numbered `nested`. False for any small message."""
    if len(data) <= _SMALL_BYTES:
        return False

    def every_field() -> Iterator[object]:
        for number, start, end in _fields(data, 0, len(data)):
            yield number
            if number == nested:
                yield from _fields(data, start, end)

    return any(True for _ in islice(every_field(), limit, limit + 1))


def in_parts(data: bytes) -> Iterator[bytes]:
    """Messages that together hold the fields of `data`, in order."""
    start = 0
    if len(data) > _SMALL_BYTES:
        for _, _, end in islice(_fields(data, 0, len(data)), _FIELDS_PER_PART - 1, None, _FIELDS_PER_PART):
            yield data[start:end]
            start = end
    yield data[start:]


def _fields(data: bytes, position: int, end: int) -> Iterator[tuple[int, int, int]]:
    """Each field's number, and where its value starts and ends."""
    while position < end:
        key, start = _varint(data, position, end)
        kind = key & 7
        if kind == _VARINT:
            position = _varint(data, start, end)[1]
        elif kind == _DELIMITED:
            length, start = _varint(data, start, end)
            position = start + length
        elif kind in _FIXED_BYTES or kind in _GROUP_MARKS:
            position = start + _FIXED_BYTES.get(kind, 0)
        else:
            return
        if position <= end:
            yield key >> 3, start, position


def _varint(data: bytes, position: int, end: int) -> tuple[int, int]:
    value = 0
    for index, byte in enumerate(data[position : min(position + 10, end)]):
        value |= (byte & 0x7F) << (7 * index)
        if byte < 0x80:
            return value, position + index + 1
    return 0, end + 1
