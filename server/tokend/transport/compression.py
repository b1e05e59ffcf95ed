"""Undoes gzip or deflate, within the size limit and the budget, and without holding the loop."""

import asyncio
import zlib
from collections.abc import Callable

from tokend.errors import InvalidInput
from tokend.scheduling.limits import KIB

# The input is sliced too, because zlib copies whatever it has not consumed, after every member.
_INPUT_BYTES, _OUTPUT_BYTES = 16 * KIB, 256 * KIB
_GZIP_OR_ZLIB = zlib.MAX_WBITS | 32


async def inflate(data: bytes, admit: Callable[[int], object]) -> bytes:
    """`admit` is told the size so far, and raises to stop. A gzip file may have several members."""
    inflater, size = zlib.decompressobj(_GZIP_OR_ZLIB), 0
    parts: list[bytes] = []
    for start in range(0, len(data), _INPUT_BYTES):
        pending, may_have_more, size_at_turn = data[start : start + _INPUT_BYTES], False, size
        if start:
            await asyncio.sleep(0)
        while pending or may_have_more:
            if inflater.eof:
                inflater = zlib.decompressobj(_GZIP_OR_ZLIB)
            try:
                part = inflater.decompress(pending, _OUTPUT_BYTES)
            except zlib.error as error:
                raise _damaged(str(error)) from None
            if part:
                admit(size := size + len(part))
                if parts and len(parts[-1]) + len(part) < KIB:  # Tiny members must not each cost an object.
                    part = parts.pop() + part
                parts.append(part)
            pending = inflater.unused_data if inflater.eof else inflater.unconsumed_tail
            may_have_more = len(part) == _OUTPUT_BYTES and not inflater.eof
            if size - size_at_turn >= _OUTPUT_BYTES:
                size_at_turn = size
                await asyncio.sleep(0)
    if not inflater.eof:
        raise _damaged("it ends early")
    return b"".join(parts)


def _damaged(fault: str) -> InvalidInput:
    return InvalidInput(f"the request is not valid gzip or zlib ({fault}); check its encoding header")
