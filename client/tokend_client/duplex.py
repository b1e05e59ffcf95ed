"""Runs a bidirectional stream, on threads or on an event loop.

The stream pulls: it asks for a message only when it can send one. So all the calls made meanwhile
share that message, and a lone call waits for nothing.
"""

import asyncio
import contextlib
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator
from queue import SimpleQueue
from typing import Any, Protocol

import grpc

from tokend_client import errors
from tokend_client.errors import TokendError, Unavailable

Headers = tuple[tuple[str, str], ...]


class Waiter(Protocol):
    """A future of either kind."""

    def done(self) -> bool: ...
    def set_result(self, result: Any, /) -> None: ...
    def set_exception(self, error: BaseException, /) -> None: ...


class Conversation(ABC):
    """What is said on a stream, apart from how it is carried."""

    duplex: "Duplex"
    # Once true, the stream's sending side closes as soon as there is nothing left to send.
    ending = False

    @abstractmethod
    def next_message(self) -> bytes | None: ...

    @abstractmethod
    def on_message(self, data: bytes) -> None: ...

    @abstractmethod
    def on_close(self, error: TokendError) -> None: ...


class Duplex(ABC):
    def __init__(self, conversation: Conversation, address: str) -> None:
        self._conversation, self._address = conversation, address
        self._call: Any = None

    @abstractmethod
    def wake(self) -> None:
        """There is something to send."""

    def cancel(self) -> None:
        self._call.cancel()

    @contextlib.contextmanager
    def _until_closed(self) -> Iterator[None]:
        reason: TokendError = Unavailable(
            f"the stream to {self._address} ended; check that tokend runs there"
        )
        try:
            yield
        except grpc.RpcError as error:
            reason = errors.from_rpc(error, self._address)
        finally:
            self._conversation.ending = True
            self._conversation.on_close(reason)
            self.cancel()
            self.wake()


class ThreadDuplex(Duplex):
    def __init__(self, conversation: Conversation, method: Any, headers: Headers, address: str) -> None:
        super().__init__(conversation, address)
        self._wakeups: SimpleQueue[None] = SimpleQueue()
        self._call = method(self._outgoing(), metadata=headers)
        threading.Thread(target=self._receive, name="tokend-stream", daemon=True).start()

    def wake(self) -> None:
        if self._wakeups.empty():
            self._wakeups.put(None)

    def _outgoing(self) -> Iterator[bytes]:
        ending = False
        while not ending:
            self._wakeups.get()
            ending = self._conversation.ending
            yield from iter(self._conversation.next_message, None)

    def _receive(self) -> None:
        with self._until_closed():
            for data in self._call:
                self._conversation.on_message(data)


class AsyncDuplex(Duplex):
    def __init__(self, conversation: Conversation, method: Any, headers: Headers, address: str) -> None:
        super().__init__(conversation, address)
        self._wakeup = asyncio.Event()
        self._call = method(metadata=headers)
        self._tasks = [asyncio.create_task(self._send()), asyncio.create_task(self._receive())]

    def wake(self) -> None:
        self._wakeup.set()

    async def _send(self) -> None:
        # Why a write failed is for the receiving side to learn.
        with contextlib.suppress(grpc.RpcError, grpc.aio.BaseError, asyncio.InvalidStateError):
            ending = False
            while not ending:
                await self._wakeup.wait()
                self._wakeup.clear()
                ending = self._conversation.ending
                for data in iter(self._conversation.next_message, None):
                    await self._call.write(data)
            await self._call.done_writing()

    async def _receive(self) -> None:
        with self._until_closed():
            while isinstance(data := await self._call.read(), bytes):
                self._conversation.on_message(data)
