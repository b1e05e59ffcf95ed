"""One request, from its headers to its outcome.

A call ends exactly once: its handler returns or raises, its deadline passes, or its caller leaves. Ending
frees its memory and its place in a queue, counts it, logs it, and hands the outcome to the transport.
"""

import logging
import math
from collections.abc import Callable, Coroutine, Mapping
from time import monotonic
from typing import TYPE_CHECKING, Any, Self

from tokend.errors import Cancelled, Expired, RequestError, Status
from tokend.scheduling.budget import Allocation
from tokend.scheduling.limits import KIB, MIB
from tokend.telemetry.metrics import NO_MODEL

if TYPE_CHECKING:
    from tokend.scheduling.admission import Admission, Caller

logger = logging.getLogger(__name__)

Headers = Mapping[bytes, bytes]
# Gets the handler's result, or a RequestError.
Respond = Callable[[Any], object]

# Large requests cannot shut out those up to this size.
SMALL_BYTES = 64 * KIB
# A caller with more than this unread is not keeping up, and gets no such favour.
_UNREAD_BYTES = MIB
# A caller cancels when its own deadline passes. Ours is later by its rounding, and by the network's jitter.
_DEADLINE_SLACK_SECONDS, _DEADLINE_SLACK_SHARE = 0.005, 0.02


class Call:
    """Made by `Caller.open`. A transport gives it a handler to `run`, or uses it as a context manager."""

    __slots__ = (
        "_admission", "_allocations", "_awaited", "_handler", "_held", "_respond", "caller", "deadline",
        "ended", "headers", "is_counted", "method", "model", "size", "started",
    )  # fmt: skip

    def __init__(
        self, admission: "Admission", caller: "Caller", method: str, headers: Headers, respond: Respond | None
    ) -> None:
        self._admission = admission
        self._respond = respond
        self._handler: Coroutine[Any, None, object] | None = None
        self._awaited: Any = None
        self._allocations: tuple[Allocation, ...] = ()
        self._held = self.size = 0
        self.caller = caller
        self.method = method
        self.headers = headers
        self.model = NO_MODEL
        self.started = monotonic()
        self.deadline = math.inf
        self.ended = False
        self.is_counted = bool(method)
        caller.calls[self] = None

    @property
    def request_id(self) -> str:
        return self.header(b"x-request-id")

    def header(self, name: bytes) -> str:
        return self.headers.get(name, b"").decode(errors="replace")

    def expire_after(self, seconds: float) -> None:
        self.deadline = deadline = self.started + seconds
        if deadline < self._admission.next_deadline:
            self._admission.wake_at(deadline)

    def check_size(self, size: int) -> None:
        self.size = size
        if size > self._admission.limits.max_request_bytes:
            self._admission.limits.check("max_request_bytes", size, "a request of {} bytes")

    def receive(self, size: int, is_whole: bool = False) -> None:
        """Admits a request of `size` bytes in all, or raises. `is_whole` if they have already arrived."""
        if size > self._admission.limits.max_request_bytes:
            self.check_size(size)
        self.size = size
        if is_whole and size <= SMALL_BYTES and self.caller.unsent < _UNREAD_BYTES:
            return  # It goes straight to a queue, which bounds it.
        if size > SMALL_BYTES and not is_whole:  # Reading it only to refuse it would slow the accepted ones.
            self._admission.check_queue(self.caller.key, size)
        budget = self._admission.budget
        self.make_room(size - self._held, budget.limit // 4 if size <= SMALL_BYTES else 0)
        budget.add(size - self._held)
        self._held = size

    def make_room(self, size: int, headroom: int = 0) -> None:
        """What the call already holds does not count against it, so a request that is alone always fits."""
        self._admission.budget.make_room(size, self.caller.key, headroom + self._held)

    def allocate(self) -> Allocation:
        allocation = Allocation(self._admission.budget, self.caller.key)
        self._allocations += (allocation,)
        return allocation

    def child(self, respond: Respond | None = None) -> "Call":
        """One request of a stream."""
        return Call(self._admission, self.caller, self.method, self.headers, respond)

    def run(self, handler: Coroutine[Any, None, object]) -> None:
        """The handler starts at once. It may await a job, a future or `asyncio.sleep(0)`.

        This does what a task would, without the turns of the loop that would double a short call's cost.
        """
        self._handler = handler
        self._resume(None)

    def _resume(self, _: object) -> None:
        if (handler := self._handler) is None:
            return
        self._awaited = None
        try:
            self._awaited = awaited = handler.send(None)
        except StopIteration as returned:
            self._end(Status.OK, returned.value)
        except Exception as error:
            self.fail(error)
        else:
            if awaited is None:
                self._admission.loop.call_soon(self._resume, None)
            else:
                awaited.add_done_callback(self._resume)

    def fail(self, error: BaseException) -> None:
        """Ends the call, unless it has ended already."""
        if not self.ended:
            outcome = as_request_error(error)
            self._end(outcome.status, outcome)

    def cancel(self) -> None:
        slack = _DEADLINE_SLACK_SECONDS + _DEADLINE_SLACK_SHARE * (self.deadline - self.started)
        if self.deadline < math.inf and monotonic() > self.deadline - slack:
            self.expire()
        else:
            self.fail(Cancelled("the caller cancelled the request"))

    def expire(self) -> None:
        self.fail(Expired("the deadline passed before the reply was ready; allow more time"))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        if error is not None:
            self.fail(error)
        elif not self.ended:
            self._end(Status.OK, None)

    def _end(self, status: Status, outcome: object) -> None:
        self.ended = True
        del self.caller.calls[self]
        handler, respond = self._handler, self._respond
        self._handler = self._respond = None
        if self._awaited is not None and handler is not None:
            self._awaited.cancel()
            self._awaited = None
            handler.close()
        if self._held:
            self._admission.budget.add(-self._held)
        for allocation in self._allocations:
            allocation.free()
        if self.is_counted:
            self._admission.log.record(self, status)
        if respond is not None:
            respond(outcome)


def as_request_error(error: BaseException) -> RequestError:
    """What the caller is told. A fault of tokend's own is logged here, and not described."""
    if isinstance(error, RequestError):
        # A handler's frame may hold the error, and that cycle would keep the request in memory.
        error.__traceback__ = error.__context__ = None
        return error
    if not isinstance(error, Exception):
        return Cancelled("the request was cancelled")
    logger.error("a request failed", exc_info=error)
    return RequestError("tokend failed; see the server's log")
