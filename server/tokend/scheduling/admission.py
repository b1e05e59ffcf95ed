"""What a worker's calls have in common: the limits, the bytes in flight, the log and the deadline timer."""

import asyncio
import math
from collections.abc import Callable, Hashable
from time import monotonic
from typing import Protocol

from tokend.scheduling.bound import Bound
from tokend.scheduling.limits import Limits
from tokend.telemetry.call_log import CallLog
from tokend.telemetry.series import Series

# Each look for expired calls visits every call that has a deadline, so looks are at least this far apart.
_DEADLINE_RESOLUTION = 0.005
# Thousands of calls may be due to end at once, and ending each takes as long as a short encode.
ENDS_PER_TURN = 512


class Expiring(Protocol):
    deadline: float

    def expire(self) -> None: ...


class Admission:
    def __init__(self, limits: Limits, inflight_bytes: Series, log: CallLog) -> None:
        self.limits, self.log = limits, log
        self.budget = Bound(
            limits.max_inflight_bytes,
            f"the worker would hold more than {limits.max_inflight_bytes} bytes, and this caller has the "
            "most or has stalled; retry later, add capacity, or raise the server's --max-inflight-bytes",
            inflight_bytes,
        )
        self.loop = asyncio.get_running_loop()
        # How many replies their callers have yet to read.
        self.unread_replies = 0
        # Raises if a caller's request of this size would find its queue full.
        self.check_queue: Callable[[Hashable, int], None] = lambda caller, size: None
        self.expiring: dict[Expiring, None] = {}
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
        for call in [call for call in self.expiring if call.deadline <= now][:ENDS_PER_TURN]:
            call.expire()
        if self.expiring:
            self.wake_at(min([call.deadline for call in self.expiring]))
