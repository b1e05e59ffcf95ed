"""Concurrent encode calls, sharing the messages of one EncodeStream."""

import threading
from collections import OrderedDict
from time import monotonic

from tokend_client import errors
from tokend_client.duplex import Conversation, Waiter
from tokend_client.errors import TokendError, Unavailable
from tokend_client.proto import wire_pb2 as wire

# A longer request gains nothing by sharing, and would hold up the others on its way out.
MAX_REQUEST_BYTES = 16 << 10
# A message takes half of a backlog, so that the server starts on it while the client builds the next.
# A fixed few would fall behind on a busy event loop, which sends only one message a turn.
_FEW_REQUESTS, _MOST_REQUESTS = 64, 1024
# A stream stays with one replica, so in a pool it is replaced often to spread the load.
_LIFETIME = 1.0
_MAX_TIMEOUT_MS = 2**32 - 1


class Pipeline(Conversation):
    """It holds one entry for each waiting caller, so the callers bound it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._retires_at = monotonic() + _LIFETIME
        self._last_tag = 0
        self._waiters: dict[int, Waiter] = {}
        self._unsent: OrderedDict[int, tuple[bool, bytes, float, str | None]] = OrderedDict()
        self._cancelled: list[int] = []

    def submit(
        self,
        is_chat: bool,
        request: bytes,
        now: float,
        deadline: float,
        request_id: str | None,
        waiter: Waiter,
    ) -> int:
        """Gives the request's tag. The waiter gets the reply's bytes."""
        with self._lock:
            if self.ending:
                raise Unavailable("the stream to the server has just ended; check that tokend is running")
            tag = self._last_tag = self._last_tag + 1
            self._waiters[tag] = waiter
            self._unsent[tag] = (is_chat, request, deadline, request_id)
            if now >= self._retires_at:
                self.ending = True
            elif len(self._unsent) > 1:
                return tag
        self.duplex.wake()
        return tag

    def cancel(self, tag: int) -> None:
        with self._lock:
            if self._waiters.pop(tag, None) is not None and self._unsent.pop(tag, None) is None:
                self._cancelled.append(tag)
        self.duplex.wake()

    def next_message(self) -> bytes | None:
        with self._lock:
            if not (self._unsent or self._cancelled):
                return None
            message, self._cancelled = wire.EncodeStreamRequest(cancel=self._cancelled), []
            waiting = len(self._unsent)
            count = min(waiting, max(_FEW_REQUESTS, waiting // 2), _MOST_REQUESTS)
            taken = [self._unsent.popitem(last=False) for _ in range(count)]
        now, add = monotonic(), message.requests.add
        for tag, (is_chat, request, deadline, request_id) in taken:
            left = (deadline - now) * 1000
            timeout_ms = 1 if left < 1 else int(left) if left < _MAX_TIMEOUT_MS else 0
            if is_chat:
                add(tag=tag, chat=request, timeout_ms=timeout_ms, request_id=request_id)
            else:
                add(tag=tag, encode=request, timeout_ms=timeout_ms, request_id=request_id)
        return message.SerializeToString()

    def on_message(self, data: bytes) -> None:
        for answer in wire.EncodeStreamResponse.FromString(data).responses:
            waiter = self._waiters.pop(answer.tag, None)
            if waiter is None or waiter.done():
                continue
            if (reply := answer.encode or answer.chat) or not answer.HasField("error"):
                waiter.set_result(reply)
            else:
                waiter.set_exception(errors.from_status(answer.error.code, answer.error.message))

    def on_close(self, error: TokendError) -> None:
        """Whatever ended the stream, each call is retried on its own, and so learns its own fate."""
        with self._lock:
            waiters, self._waiters = self._waiters, {}
            self._unsent.clear()
        for waiter in waiters.values():
            if not waiter.done():
                waiter.set_exception(Unavailable(str(error)))
