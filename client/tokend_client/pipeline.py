"""Concurrent encode calls, sharing the messages of one EncodeStream."""

import threading
from collections import OrderedDict, deque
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
# A write succeeds long before the server reads it. Unchecked, steady traffic would queue up as thousands
# of tiny messages, each of which costs the server as much as ten requests do.
_MESSAGES_AHEAD = 2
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
        # The first tag of each message that may be unread. An answer to it, or a later tag, shows otherwise.
        self._ahead: deque[int] = deque(maxlen=_MESSAGES_AHEAD)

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
            elif len(self._unsent) not in (1, _FEW_REQUESTS):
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
            waiting = len(self._unsent)
            has_room = len(self._ahead) < _MESSAGES_AHEAD or waiting >= _FEW_REQUESTS or self.ending
            if not (self._cancelled or (waiting and has_room)):
                return None
            message, self._cancelled = wire.EncodeStreamRequest(cancel=self._cancelled), []
            count = min(waiting, max(_FEW_REQUESTS, waiting // 2), _MOST_REQUESTS)
            taken = [self._unsent.popitem(last=False) for _ in range(count)]
            if taken:
                self._ahead.append(taken[0][0])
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
        latest = 0
        for answer in wire.EncodeStreamResponse.FromString(data).responses:
            if (tag := answer.tag) > latest:
                latest = tag
            waiter = self._waiters.pop(tag, None)
            if waiter is None or waiter.done():
                continue
            if (reply := answer.encode or answer.chat) or not answer.HasField("error"):
                waiter.set_result(reply)
            else:
                waiter.set_exception(errors.from_status(answer.error.code, answer.error.message))
        self._note_read(latest)

    def _note_read(self, tag: int) -> None:
        with self._lock:
            while self._ahead and self._ahead[0] <= tag:
                self._ahead.popleft()
            has_more = bool(self._unsent)
        if has_more:
            self.duplex.wake()

    def on_close(self, error: TokendError) -> None:
        """Whatever ended the stream, each call is retried on its own, and so learns its own fate."""
        with self._lock:
            waiters, self._waiters = self._waiters, {}
            self._unsent.clear()
        for waiter in waiters.values():
            if not waiter.done():
                waiter.set_exception(Unavailable(str(error)))
