"""Reads a call's messages. Flow control is the back-pressure: bytes are acknowledged only once wanted."""

import asyncio
import math
from collections.abc import Callable
from time import monotonic

from tokend.errors import InvalidInput
from tokend.transport.rpc.http2.framing import PREFIX, Chunks


class MessageReader:
    __slots__ = (
        "_acknowledge", "_arrived", "_chunks", "_unacknowledged", "_wanted", "is_ended", "waiting_since",
    )  # fmt: skip

    def __init__(self, acknowledge: Callable[[int], None]) -> None:
        self._acknowledge = acknowledge
        self._chunks = Chunks()
        self.is_ended = False
        self._arrived: asyncio.Future[None] | None = None
        # The size that is being waited for, and what has arrived beyond it.
        self._wanted = self._unacknowledged = 0
        # Since when a message has been part-way in.
        self.waiting_since = math.inf

    @property
    def size(self) -> int:
        """What has arrived, and has not been taken."""
        return self._chunks.size

    def feed(self, data: bytes, is_last: bool) -> None:
        self._chunks.add(data)
        self._unacknowledged += len(data)
        self.is_ended |= is_last
        self._admit()
        if self._arrived and not self._arrived.done() and (is_last or self._chunks.size >= self._wanted):
            self._arrived.set_result(None)

    async def prefix(self) -> tuple[bool, int] | None:
        """Whether the next message is compressed, and its length. None if there is no more."""
        if not await self._wait_for(PREFIX.size) and not self._chunks.size:
            return None
        flag, length = PREFIX.unpack(self._take(PREFIX.size))
        if flag > 1:
            raise InvalidInput("a message does not start with gRPC's prefix; call with a gRPC client")
        return bool(flag), length

    async def body(self, length: int) -> bytes:
        self.waiting_since = monotonic()
        await self._wait_for(length)
        self.waiting_since = math.inf
        return self._take(length)

    def discard(self) -> None:
        """The connection's window must not shrink by what this call never read."""
        self._wanted = self._chunks.size
        self._admit()
        self._chunks, self._wanted, self.waiting_since = Chunks(), 0, math.inf

    async def _wait_for(self, size: int) -> bool:
        self._wanted = size
        self._admit()
        if self._chunks.size < size and not self.is_ended:
            self._arrived = asyncio.get_running_loop().create_future()
            await self._arrived
        return self._chunks.size >= size

    def _admit(self) -> None:
        beyond = max(0, self._chunks.size - self._wanted)
        if self._unacknowledged > beyond:
            admitted, self._unacknowledged = self._unacknowledged - beyond, beyond
            self._acknowledge(admitted)

    def _take(self, size: int) -> bytes:
        if self._chunks.size < size:
            raise InvalidInput("the call ended in the middle of a message; check its length prefix")
        self._wanted = 0
        return self._chunks.take(size)
