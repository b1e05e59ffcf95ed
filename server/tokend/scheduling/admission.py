"""The one way in. A transport makes a `Caller` for each connection, and opens a `Call` for each request."""

import asyncio
import math
from collections.abc import Callable, Hashable
from time import monotonic
from typing import Protocol

from tokend.errors import Unauthenticated
from tokend.scheduling.budget import MemoryBudget
from tokend.scheduling.call import Call, Headers, Respond
from tokend.scheduling.limits import Limits
from tokend.telemetry.call_log import CallLog

# Each look for expired calls visits every call, so looks are at least this far apart.
_DEADLINE_RESOLUTION = 0.005


class TokenCheck(Protocol):
    def matches(self, authorization: bytes) -> bool: ...


class Admission:
    def __init__(self, limits: Limits, budget: MemoryBudget, log: CallLog, token: TokenCheck | None) -> None:
        self.limits, self.budget, self.log, self.token = limits, budget, log, token
        self.loop = asyncio.get_running_loop()
        self.callers: set[Caller] = set()
        # Replies that their callers have yet to read.
        self.unsent = 0
        # Raises if a caller's request of this size would find its queue full.
        self.check_queue: Callable[[Hashable, int], None] = lambda caller, size: None
        self.next_deadline = math.inf
        self._timer: asyncio.TimerHandle | None = None

    def wake_at(self, deadline: float) -> None:
        """One timer serves every call, since a timer for each would cost more than a short encode."""
        if self._timer is not None:
            self._timer.cancel()
        self.next_deadline = deadline
        self._timer = self.loop.call_later(max(deadline - monotonic(), _DEADLINE_RESOLUTION), self._expire)

    def _expire(self) -> None:
        now, self.next_deadline = monotonic(), math.inf
        for call in [call for caller in self.callers for call in caller.calls]:
            if call.deadline <= now:
                call.expire()
            elif call.deadline < self.next_deadline:
                self.wake_at(call.deadline)


class Caller:
    """The unit of the fair share. Closing it cancels its calls and frees all that it holds."""

    __slots__ = ("_admission", "calls", "key", "unsent")

    def __init__(self, admission: Admission, key: Hashable = None) -> None:
        """Callers with the same `key` have one share between them."""
        self._admission = admission
        self.key: Hashable = id(self) if key is None else key
        self.calls: dict[Call, None] = {}
        self.unsent = 0
        admission.callers.add(self)

    def open(self, method: str, headers: Headers, respond: Respond | None = None) -> Call:
        """Raises if the token is wrong. With no `method`, as for health, it needs none and is not counted."""
        admission = self._admission
        if (
            admission.token is not None
            and method
            and not admission.token.matches(headers.get(b"authorization", b""))
        ):
            with Call(admission, self, method, headers, None):
                raise Unauthenticated(
                    "the token is missing or wrong; send the header 'authorization: Bearer TOKEN'"
                )
        return Call(admission, self, method, headers, respond)

    def set_unsent(self, size: int) -> None:
        """How many bytes of replies the transport keeps, because the caller has not read them."""
        if change := size - self.unsent:
            self.unsent = size
            self._admission.unsent += change
            self._admission.budget.add(change)

    def close(self) -> None:
        for call in list(self.calls):
            call.cancel()
        self.set_unsent(0)
        self._admission.callers.discard(self)
