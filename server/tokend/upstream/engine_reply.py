"""What an engine answers."""

from typing import NamedTuple

import msgspec
from msgspec import Struct

from tokend.errors import RequestError, Status

_STATUSES = {status.http_status: status for status in Status} | {
    **dict.fromkeys((413, 415, 422), Status.INVALID_ARGUMENT),
    502: Status.UNAVAILABLE,
}


class EngineReply(NamedTuple):
    status: int
    content_type: bytes
    body: bytes


class _Message(Struct):
    message: str


class _ErrorBody(Struct):
    error: _Message


class EngineRefusal(RequestError):
    """The engine's own error. HTTP passes `reply` on as it is."""

    def __init__(self, reply: EngineReply) -> None:
        try:
            super().__init__(msgspec.json.decode(reply.body, type=_ErrorBody).error.message)
        except (ValueError, RecursionError):
            super().__init__(f"the engine answered with the status {reply.status}")
        self.reply = reply
        self.status = _STATUSES.get(reply.status, Status.INTERNAL)
