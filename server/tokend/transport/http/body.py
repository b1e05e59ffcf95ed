"""Reads a request's body, within the size limit and the worker's budget."""

import asyncio
import zlib
from collections.abc import Awaitable, Callable
from typing import Any

from tokend.errors import Cancelled, InvalidInput, OverLimit
from tokend.scheduling.limits import KIB
from tokend.scheduling.service import Service
from tokend.transport.http.replies import BadHttp

Receive = Callable[[], Awaitable[dict[str, Any]]]

# Bodies up to this size are bounded by the number of connections, so large ones cannot shut them out.
_SMALL_BYTES = 64 * KIB
_INFLATE_BYTES = 256 * KIB
_GZIP_OR_ZLIB = zlib.MAX_WBITS | 32


class Body:
    def __init__(self, service: Service, headers: dict[bytes, bytes], receive: Receive) -> None:
        self._service, self._headers, self._receive = service, headers, receive
        self._parts: list[bytes] = []
        self._held = 0
        self._length = int(headers.get(b"content-length", b"").lstrip(b"0").strip() or 0)
        self.unread = self._length > 0 or b"transfer-encoding" in headers

    async def read(self) -> bytes:
        """The budget is charged as bytes arrive: a Content-Length alone must not tie it up."""
        self._check_size(self._length)
        inflater, received = self._inflater(), 0
        try:
            while self.unread:
                data = await self._next()
                received += len(data)
                self._check_size(received)
                if inflater is None:
                    self._keep(data)
                else:
                    await self._inflate(inflater, data)
            if inflater is not None and not inflater.eof:
                raise _badly_compressed("it ends early")
            return b"".join(self._parts)
        finally:
            self._parts.clear()
            self._service.budget.release(self._held)

    async def discard(self) -> None:
        while self.unread:
            self.unread = (await self._receive()).get("more_body", False)

    async def _next(self) -> bytes:
        message = await self._receive()
        self.unread = message.get("more_body", False)
        if message["type"] == "http.disconnect":
            raise Cancelled("the caller left")
        data: bytes = message["body"]
        return data

    def _inflater(self) -> "zlib._Decompress | None":
        coding = self._headers.get(b"content-encoding", b"").lower()
        if coding in (b"", b"identity"):
            return None
        if coding not in (b"gzip", b"x-gzip", b"deflate"):
            raise BadHttp(415, "the Content-Encoding is not supported; use gzip, deflate or none")
        return zlib.decompressobj(_GZIP_OR_ZLIB)

    async def _inflate(self, inflater: "zlib._Decompress", data: bytes) -> None:
        while True:
            try:
                part = inflater.decompress(data, _INFLATE_BYTES)
            except zlib.error as error:
                raise _badly_compressed(str(error)) from None
            if inflater.unused_data:
                raise _badly_compressed("more data follows its end")
            self._keep(part)
            if len(part) < _INFLATE_BYTES:
                return
            data = inflater.unconsumed_tail
            await asyncio.sleep(0)

    def _keep(self, part: bytes) -> None:
        size, budget = self._held + len(part), self._service.budget
        self._check_size(size)
        (budget.hold if size <= _SMALL_BYTES else budget.reserve)(len(part))
        self._held = size
        self._parts.append(part)

    def _check_size(self, size: int) -> None:
        try:
            self._service.check_size(size)
        except OverLimit as error:
            raise BadHttp(413, str(error)) from None


def _badly_compressed(fault: str) -> InvalidInput:
    return InvalidInput(f"the body is not one gzip or zlib stream ({fault}); check its Content-Encoding")
