"""What a stream's state machine offers the backend that drives it.

A protocol does no I/O, takes no lock and reads no clock. Its backend calls one method at a time, and
wakes the callers of the calls that a method gives back.

The backend pulls: it asks for a message only when it can send one. So all the calls made meanwhile
share that message, and a lone call waits for nothing.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Generic, TypeVar

from tokend_client.errors import TokendError, Unavailable

R = TypeVar("R")


class Resend(Unavailable):
    """The stream ended for a reason that is not this call's. It goes again, and uses up no retry."""


class Call(ABC, Generic[R]):
    __slots__ = ("deadline", "error", "waiter")

    deadline: float
    error: TokendError | None
    # The backend's own: whatever the caller is waiting on.
    waiter: Any

    @abstractmethod
    def take(self) -> R:
        """Gives the answer, or raises the error. With neither, the deadline has passed."""


C = TypeVar("C", bound=Call[Any])


class StreamProtocol(ABC, Generic[C]):
    method: str
    # Once true, it takes no more calls, and the sending side closes when there is nothing left to send.
    ending = False

    @abstractmethod
    def submit(self, call: C) -> bool:
        """Whether the sender must be woken. It must also be after every `withdraw`."""

    @abstractmethod
    def withdraw(self, call: C) -> None:
        """The caller leaves without an answer. This is allowed at any stage, even after one has come."""

    @abstractmethod
    def next_message(self, now: float) -> bytes | None: ...

    @abstractmethod
    def on_message(self, data: bytes) -> Sequence[C]: ...

    @abstractmethod
    def has_backlog(self) -> bool:
        """Whether the sender must be woken, after a message has come."""

    @abstractmethod
    def on_close(self, error: TokendError) -> Sequence[C]:
        """Fails every call that is unanswered. After it, nothing is sent and messages are ignored."""
