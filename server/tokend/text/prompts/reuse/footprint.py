"""The memory that parsed values take."""

import gc
from collections.abc import Collection
from sys import getsizeof
from typing import Any

# Freeing more objects than this at once would hold the GIL for long.
_MOST_OBJECTS = 200_000
# A dict of up to five keys takes 192 bytes. This is more, which also bounds the collector's pauses.
_CONTAINER_BYTES = 256
_MEMBER_BYTES, _TEXT_BYTES, _SHORT_TEXT = 48, 96, 32
# What the allocator rounds up, and keeps beside a large block.
_SLACK_BYTES = 16


def footprint(roots: Collection[Any]) -> int | None:
    """At least that of all that `roots` lead to, or None if there is too much. It cannot see into `gc=False`.

    Below the roots, only long strings are told apart. Doing that for all would take longer than parsing them.
    """
    values = list(dict(zip(map(id, roots), roots, strict=True)).values())
    texts: dict[int, str] = {}
    keys: set[str] = set()
    size = members = 0
    for value in values:  # It grows meanwhile.
        if (kind := type(value)) is str:
            if len(value) > _SHORT_TEXT:
                texts[id(value)] = value
            else:
                size += _TEXT_BYTES + 4 * len(value)
        elif value is None:
            pass
        elif kind is dict or kind is list:
            if len(values) + len(value) > _MOST_OBJECTS:
                return None
            if kind is dict:
                keys.update(value)
                members += len(value)
                value = value.values()
            size += _CONTAINER_BYTES + 16 * len(value)
            values += value
        elif not callable(value):  # An instance leads to its class, and that to the whole program.
            size += getsizeof(value) + _SLACK_BYTES
            values += gc.get_referents(value)
            if isinstance(value, dict):
                values += value
    # Each key is taken to be the longest, and an object of its own.
    size += members * (_MEMBER_BYTES + max(map(str.__sizeof__, keys), default=0))
    return size + sum(map(str.__sizeof__, texts.values())) + _SLACK_BYTES * len(texts)
