"""What both kinds of stream share."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator

import grpc

from tokend.errors import Draining
from tokend.scheduling.calls import Call
from tokend.scheduling.service import Service

Context = grpc.aio.ServicerContext[bytes, bytes]


class Stream(ABC):
    def __init__(self, service: Service, opening: Call, context: Context) -> None:
        self._service, self._opening, self._context = service, opening, context
        self._reader = asyncio.create_task(self._read())

    async def serve(self) -> None:
        """Returns once the caller has closed its side and has every answer."""
        try:
            await self._write()
            await asyncio.wait([self._reader])
            if self._reader.cancelled():
                raise Draining(
                    "the worker is shutting down; open a new stream, and resend what is unanswered"
                )
            self._reader.result()
        finally:
            self._reader.cancel()
            self._close()

    def drain(self) -> None:
        self._reader.cancel()

    @abstractmethod
    async def _read(self) -> None: ...

    @abstractmethod
    async def _write(self) -> None:
        """Sends what the reader leaves for later, until the reader has ended and nothing is left."""

    @abstractmethod
    def _close(self) -> None:
        """Frees all that the stream holds."""

    async def _incoming(self) -> AsyncIterator[bytes]:
        while isinstance(data := await self._context.read(), bytes):
            yield data

    def _new_call(self, size: int) -> Call:
        call = Call(self._opening.method, size)
        call.request_id, call.traceparent = self._opening.request_id, self._opening.traceparent
        return call
