"""One request, from its headers to its outcome.

A transport makes a `Caller` for each connection, and opens a `Call` for each request.
A call ends exactly once: its handler returns or raises, its deadline passes, or its caller leaves. Ending
frees its memory and its place in a queue, counts it, logs it, and hands the outcome to the transport.
"""

import logging
import math
from collections.abc import Callable, Coroutine, Hashable, Mapping
from itertools import islice
from time import monotonic
from typing import Any, Self

from tokend.errors import Cancelled, Expired, RequestError, Status
from tokend.scheduling.admission import ENDS_PER_TURN, Admission
from tokend.scheduling.bound import GiveWay, Holding
from tokend.scheduling.limits import KIB
from tokend.telemetry.metrics import NO_MODEL

logger = logging.getLogger(__name__)

Headers = Mapping[bytes, bytes]
# Gets the handler's result, or a RequestError.
Respond = Callable[[Any], object]

# A request up to this size that arrives whole is charged only if it has to wait in a long queue.
SMALL_BYTES = 64 * KIB
# A caller cancels when its own deadline passes. Ours is later by its rounding, and by the network's jitter.
_DEADLINE_SLACK_SECONDS, _DEADLINE_SLACK_SHARE = 0.005, 0.02


class Call:
    """A transport gives it a handler to `run`, or uses it as a context manager."""

    __slots__ = (
        "_admission", "_awaited", "_handler", "_holdings", "_request", "_respond", "caller", "deadline",
        "ended", "headers", "is_counted", "method", "model", "size", "started",
    )  # fmt: skip

    def __init__(
        self, caller: "Caller", method: str, headers: Headers, respond: Respond | None = None
    ) -> None:
        """With no `method`, as for health, it is not counted."""
        self._admission = caller.admission
        self._respond = respond
        self._handler: Coroutine[Any, None, object] | None = None
        self._awaited: Any = None
        self._holdings: tuple[Holding, ...] = ()
        self._request: Holding | None = None
        self.size = 0
        self.caller = caller
        self.method = method
        self.headers = headers
        self.model = NO_MODEL
        self.started = monotonic()
        self.deadline = math.inf
        self.ended = False
        self.is_counted = method != ""
        caller.calls[self] = None

    @property
    def request_id(self) -> str:
        return self.header(b"x-request-id") if b"x-request-id" in self.headers else ""

    @property
    def credential(self) -> Hashable:
        """All that the caller offered to say who it is, whether or not the server checks it."""
        return self.headers.get(b"authorization"), self.headers.get(b"x-api-key"), self.caller.certificate

    def header(self, name: bytes) -> str:
        return self.headers.get(name, b"").decode(errors="replace")

    def expire_after(self, seconds: float) -> None:
        self.deadline = deadline = self.started + seconds
        self._admission.expiring[self] = None
        if deadline < self._admission.next_deadline:
            self._admission.wake_at(deadline)

    def check_size(self, size: int) -> None:
        self.size = size
        self._admission.limits.check("max_request_bytes", size, "a request of {} bytes")

    def expect(self, size: int) -> None:
        """Raises if a request that declares this size is sure to be refused. It reserves nothing."""
        self.size = size
        if size > self._admission.limits.max_request_bytes:
            self.check_size(size)
        if size > SMALL_BYTES:  # Reading it only to refuse it would slow the accepted ones.
            self._admission.check_queue(self.caller.key, size)

    def receive(self, size: int, is_whole: bool = False) -> None:
        """Admits the `size` bytes of the request that have arrived so far, or raises."""
        if size > self._admission.limits.max_request_bytes:
            self.check_size(size)
        self.size = size
        if is_whole and size <= SMALL_BYTES and self._request is None and not self.caller.unread:
            return  # It goes straight to a queue, which bounds it.
        request = self._request or self.hold(0)
        request.reserve(more := size - request.size)
        if is_whole:
            request.end_transfer()
        else:
            request.transfer(more)

    def hold(self, more: int) -> Holding:
        """Charges for more of the request, such as its parsed copy, or raises."""
        if self._request is None:
            self._request = self.allocate(is_message=True)
        if more:
            self._request.reserve(more)
        return self._request

    def allocate(self, is_message: bool = False) -> Holding:
        """Bytes in flight that last as long as the call, which fails if they have to give way."""
        holding = Holding(self._admission.budget, self.caller.key, self.fail, is_message)
        self._holdings += (holding,)
        if self.ended:
            holding.free()
        return holding

    def child(self, respond: Respond | None = None) -> "Call":
        """One request of a stream."""
        return Call(self.caller, self.method, self.headers, respond)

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
            if not self.ended:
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
        if self.deadline < math.inf:
            del self._admission.expiring[self]
        for holding in self._holdings:
            holding.free()
        if self.is_counted:
            self._admission.log.record(self, status)
        if respond is not None:
            respond(outcome)


class Caller:
    """The unit of the fair share. Closing it cancels its calls and frees all that it holds."""

    __slots__ = ("admission", "calls", "certificate", "key", "unread")

    def __init__(self, admission: Admission, key: Hashable = None) -> None:
        """Callers with the same `key` have one share between them."""
        self.admission = admission
        self.key: Hashable = id(self) if key is None else key
        # The TLS client certificate, if there is one.
        self.certificate: bytes | None = None
        self.calls: dict[Call, None] = {}
        self.unread: set[Holding] = set()

    def hold_reply(self, size: int, give_way: GiveWay) -> Holding:
        """Charges for a reply that has to wait for the caller to read, until `release_reply`."""
        self.unread.add(reply := Holding(self.admission.budget, self.key, give_way, is_message=True))
        self.admission.unread_replies += 1
        reply.resize(size)
        return reply

    def release_reply(self, reply: Holding) -> None:
        if reply in self.unread:
            self.unread.remove(reply)
            self.admission.unread_replies -= 1
            reply.free()

    def close(self) -> None:
        for call in list(islice(self.calls, ENDS_PER_TURN)):
            call.cancel()
        if self.calls:
            self.admission.loop.call_soon(self.close)
        for reply in list(self.unread):
            self.release_reply(reply)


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
