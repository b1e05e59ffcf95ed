"""What every streaming method shares."""

import asyncio
from abc import ABC, abstractmethod
from typing import Protocol

from tokend.errors import Draining, RequestError
from tokend.scheduling.call import Call
from tokend.scheduling.service import Service


class Channel(Protocol):
    """A call's messages, as a server's adapter moves them. It accounts for those in transit."""

    async def read(self) -> bytes | None:
        """None once the caller has closed its side."""

    async def write(self, data: bytes) -> None:
        """Waits while the caller is not reading."""


class Stream(ABC):
    def __init__(self, service: Service, opening: Call, channel: Channel) -> None:
        self._service, self._opening, self._channel = service, opening, channel
        self._reader: asyncio.Task[None] | None = None

    async def serve(self) -> None:
        """Returns once the caller has closed its side and has every answer."""
        self._reader = reader = asyncio.create_task(self._read())
        try:
            await self._write(reader)
            await asyncio.wait([reader])
            if reader.cancelled():
                raise Draining(
                    "the worker is shutting down; open a new stream, and resend what is unanswered"
                )
            reader.result()
        finally:
            if not (reader.cancel() or reader.cancelled()):
                reader.exception()  # Or asyncio would log an error that came too late to matter.
            self._close()

    def drain(self) -> None:
        if self._reader is not None:
            self._reader.cancel()

    @abstractmethod
    async def _read(self) -> None: ...

    async def _write(self, reader: asyncio.Task[None]) -> None:  # noqa: B027
        """Sends what the reader leaves for later, until the reader has ended and nothing is left."""

    def _close(self) -> None:  # noqa: B027
        """Frees what the stream holds."""

    async def _next_message(self) -> bytes | None:
        try:
            return await self._channel.read()
        except RequestError as error:
            self._count_refusal(error)
            raise

    def _count_refusal(self, error: RequestError) -> None:
        """A stream's requests are counted, not the stream. A message that cannot be read stands for one."""
        self._opening.child().fail(error)
