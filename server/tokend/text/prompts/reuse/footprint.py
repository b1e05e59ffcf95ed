"""The memory that parsed values take."""

import gc
from collections.abc import Collection
from itertools import filterfalse
from sys import getsizeof
from typing import Any

# A step over more objects than this would hold the GIL for long, and so would freeing them.
_MOST_OBJECTS = 200_000
# What the allocator rounds up, and keeps beside a large block.
_SLACK_BYTES = 16


def footprint(roots: Collection[Any]) -> int | None:
    """At least that of all that `roots` lead to, or None if there is too much. It cannot see into `gc=False`.

    Below the roots, only strings are told apart. Doing that for all would take as long as parsing them.
    """
    level = list(dict(zip(map(id, roots), roots, strict=True)).values())
    texts: dict[int, str] = {}
    size = count = 0
    while level:
        if (count := count + len(level)) > _MOST_OBJECTS:
            return None
        found = list(filter(str.__instancecheck__, level))
        texts.update(zip(map(id, found), found, strict=True))
        # An instance leads to its class, and that to the whole program.
        others = list(filterfalse(callable, filterfalse(str.__instancecheck__, level)))
        size += sum(map(getsizeof, others)) + _SLACK_BYTES * len(others)
        level = gc.get_referents(*others)
        # The collector skips keys that are strings. Each is taken to be the longest, and its own object.
        objects = list(filter(dict.__instancecheck__, others))
        if len(level) <= _MOST_OBJECTS and (keys := set().union(*objects)):
            size += (max(map(getsizeof, keys)) + _SLACK_BYTES) * sum(map(len, objects))
    return size + sum(map(str.__sizeof__, texts.values())) + _SLACK_BYTES * len(texts)
