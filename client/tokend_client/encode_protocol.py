"""The client's side of one EncodeStream, whose messages concurrent calls share.

Invariants:

1. A tag is never used twice on a stream, and an answer goes only to the call that waits under its tag.
2. A call is in `_waiting` from `submit` until exactly one of: its answer, `withdraw`, `on_close`. So the
   callers bound the state, and an answer that comes late finds nobody.
3. Withdrawing a call changes nothing for any other.
4. A call stays unsent only while an earlier one is unanswered, whose answer will wake the sender.
"""

import copy
from collections import OrderedDict, deque

from tokend_client import errors
from tokend_client.channels import Headers
from tokend_client.errors import ConnectionLost, TokendError, Unavailable
from tokend_client.proto import wire_pb2 as wire
from tokend_client.protocol import Call, Resend, StreamProtocol

# The methods that a stream can carry, each with its field in TaggedRequest and in TaggedResponse.
TAGGED_FIELDS = {"Encode": "encode", "EncodeChat": "chat", "Render": "render"}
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


class TaggedCall(Call[bytes]):
    __slots__ = ("field", "reply", "request", "request_id", "tag", "trace")

    def __init__(
        self, field: str, request: bytes, deadline: float, request_id: str | None, trace: Headers = ()
    ) -> None:
        self.field = field
        self.request = request
        self.deadline = deadline
        self.request_id = request_id
        self.trace = trace
        self.tag = 0
        self.reply: bytes | None = None
        self.error = None

    def take(self) -> bytes:
        if self.reply is None:
            raise copy.copy(self.error) if self.error else errors.timed_out()
        return self.reply


class EncodeProtocol(StreamProtocol[TaggedCall]):
    method = "EncodeStream"

    def __init__(self, now: float) -> None:
        self._retires_at = now + _LIFETIME
        self._last_tag = 0
        self._waiting: dict[int, TaggedCall] = {}
        self._unsent: OrderedDict[int, TaggedCall] = OrderedDict()
        self._cancelled: list[int] = []
        # The first tag of each message that may be unread. An answer to it, or a later tag, shows otherwise.
        self._ahead: deque[int] = deque(maxlen=_MESSAGES_AHEAD)

    def is_expired(self, now: float) -> bool:
        return self.ending or now >= self._retires_at

    def submit(self, call: TaggedCall) -> bool:
        if self.ending:
            raise Resend("the stream to the server has just ended")
        tag = call.tag = self._last_tag = self._last_tag + 1
        self._waiting[tag] = self._unsent[tag] = call
        return len(self._unsent) in (1, _FEW_REQUESTS)

    def withdraw(self, call: TaggedCall) -> None:
        was_waiting = self._waiting.pop(call.tag, None) is not None
        if self._unsent.pop(call.tag, None) is None and was_waiting:
            self._cancelled.append(call.tag)

    def next_message(self, now: float) -> bytes | None:
        backlog = len(self._unsent)
        has_room = len(self._ahead) < _MESSAGES_AHEAD or backlog >= _FEW_REQUESTS or self.ending
        if not (self._cancelled or (backlog and has_room)):
            return None
        message, self._cancelled = wire.EncodeStreamRequest(cancel=self._cancelled), []
        if backlog:
            self._ahead.append(next(iter(self._unsent)))
        add, pop = message.requests.add, self._unsent.popitem
        for _ in range(min(backlog, max(_FEW_REQUESTS, backlog // 2), _MOST_REQUESTS)):
            tag, call = pop(False)
            tagged = add()
            tagged.tag = tag
            setattr(tagged, call.field, call.request)
            if (left := (call.deadline - now) * 1000) < _MAX_TIMEOUT_MS:
                tagged.timeout_ms = int(left) if left > 1 else 1
            if call.request_id:
                tagged.request_id = call.request_id
            for name, value in call.trace:
                setattr(tagged, name, value)
        return message.SerializeToString()

    def on_message(self, data: bytes) -> list[TaggedCall]:
        latest, answered = 0, []
        for answer in wire.EncodeStreamResponse.FromString(data).responses:
            if (tag := answer.tag) > latest:
                latest = tag
            if (call := self._waiting.pop(tag, None)) is None:
                continue
            if (reply := getattr(answer, call.field)) or answer.HasField(call.field):
                call.reply = reply
            else:
                call.error = errors.from_status(
                    answer.error.code, answer.error.message or "the server's answer is of another kind"
                )
            answered.append(call)
        while self._ahead and self._ahead[0] <= latest:
            self._ahead.popleft()
        return answered

    def has_backlog(self) -> bool:
        return bool(self._unsent)

    def on_close(self, error: TokendError) -> list[TaggedCall]:
        """Whatever ended the stream, each call is retried on its own, and so learns its own fate."""
        failed, unsent = list(self._waiting.values()), self._unsent
        self.ending, self._waiting, self._unsent, self._cancelled = True, {}, OrderedDict(), []
        for call in failed:
            is_lost = isinstance(error, ConnectionLost) and call.tag not in unsent
            call.error = error if is_lost else Unavailable(str(error))
        return failed
