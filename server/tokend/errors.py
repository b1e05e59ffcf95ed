"""Every way in which start-up or a request can fail.

A message names the cause and the fix. It may quote the caller's input, so a request's message goes
to that caller alone, never to a log or a metric.
"""

from enum import Enum
from typing import TypeVar

T = TypeVar("T")


class StartupError(Exception):
    """The operator has to change something. The message is one line."""


class Status(Enum):
    """How a request ended, as (gRPC code, HTTP status). The name is the metric's label."""

    OK = (0, 200)
    CANCELLED = (1, 499)
    INVALID_ARGUMENT = (3, 400)
    DEADLINE_EXCEEDED = (4, 504)
    NOT_FOUND = (5, 404)
    RESOURCE_EXHAUSTED = (8, 429)
    FAILED_PRECONDITION = (9, 412)
    UNIMPLEMENTED = (12, 501)
    INTERNAL = (13, 500)
    UNAVAILABLE = (14, 503)
    UNAUTHENTICATED = (16, 401)

    def __init__(self, grpc_code: int, http_status: int) -> None:
        self.grpc_code = grpc_code
        self.http_status = http_status


class RequestError(Exception):
    """One request failed, and no other is affected. Raised bare, it is tokend's own fault."""

    status = Status.INTERNAL

    @property
    def detail(self) -> str:
        """The message as valid UTF-8, short enough for a header: a template can raise with any text."""
        return str(self).encode(errors="replace")[:2048].decode(errors="ignore")


class InvalidInput(RequestError):
    """The request is wrong, and sending it again will not help."""

    status = Status.INVALID_ARGUMENT


class BadField(InvalidInput):
    """`field` is at the top level of a body. `where` may be a longer path, such as `input[2].role`."""

    def __init__(self, field: str, fault: str, where: str = "") -> None:
        super().__init__(f"{where or field} {fault}")
        self.field = field


class OverLimit(InvalidInput):
    """The request is larger than a flag allows."""

    def __init__(self, what: str, limit: int, flag: str) -> None:
        super().__init__(f"{what} is over the limit of {limit}; send less, or raise the server's {flag}")


class UnknownModel(RequestError):
    status = Status.NOT_FOUND


class OtherFingerprint(RequestError):
    """The caller pinned tokenizer files that this server does not have."""

    status = Status.FAILED_PRECONDITION


class Overloaded(RequestError):
    """The request is fine, but there is no room for it now."""

    status = Status.RESOURCE_EXHAUSTED


class Unimplemented(RequestError):
    """The engine may have an answer that tokend cannot give exactly. With --upstream, it is asked."""

    status = Status.UNIMPLEMENTED


class Cancelled(RequestError):
    status = Status.CANCELLED


class Expired(RequestError):
    status = Status.DEADLINE_EXCEEDED


class Draining(RequestError):
    status = Status.UNAVAILABLE


class EngineUnavailable(RequestError):
    """The message never quotes a request, so it may be logged."""

    status = Status.UNAVAILABLE


class Unauthenticated(RequestError):
    status = Status.UNAUTHENTICATED


class TooSlow(BaseException):
    """Work that was tried on the event loop has to go to a thread. No `except Exception` may stop it."""


def checked(result: T | RequestError) -> T:
    """One item's result from a batch, or its error raised."""
    if isinstance(result, RequestError):
        raise result
    return result
