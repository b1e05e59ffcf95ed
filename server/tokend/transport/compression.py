"""Undoes gzip or deflate, within the size limit and the budget, and without holding the loop."""

import asyncio
import zlib
from collections.abc import Callable

from tokend.errors import InvalidInput
from tokend.scheduling.limits import KIB

_SLICE_BYTES = 256 * KIB
_GZIP_OR_ZLIB = zlib.MAX_WBITS | 32


async def inflate(data: bytes, admit: Callable[[int], object]) -> bytes:
    """`admit` is told the size so far, and raises to stop."""
    inflater, parts, size = zlib.decompressobj(_GZIP_OR_ZLIB), [], 0
    # The input is sliced too, because zlib copies whatever it has not yet consumed.
    for start in range(0, len(data), _SLICE_BYTES):
        pending = data[start : start + _SLICE_BYTES]
        while True:
            try:
                parts.append(inflater.decompress(pending, _SLICE_BYTES))
            except zlib.error as error:
                raise _damaged(str(error)) from None
            if inflater.unused_data:
                raise _damaged("more data follows its end")
            admit(size := size + len(parts[-1]))
            if len(parts[-1]) < _SLICE_BYTES:
                break
            pending = inflater.unconsumed_tail
            await asyncio.sleep(0)
    if not inflater.eof:
        raise _damaged("it ends early")
    return b"".join(parts)


def _damaged(fault: str) -> InvalidInput:
    return InvalidInput(f"the request is not one gzip or zlib stream ({fault}); check its encoding header")
