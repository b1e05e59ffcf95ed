"""What a call can raise. The message names the cause and the fix."""

import re
from typing import Any

import grpc


class TokendError(Exception):
    """The base of every error. Raised bare, it is a fault in the server, or a client that cannot be used."""

    code = grpc.StatusCode.INTERNAL
    # When an item of a batch failed: the result or the error of every item.
    results: list[Any] | None = None


class InvalidArgument(TokendError, ValueError):
    """The request is wrong or over a limit. Sending it again will not help."""

    code = grpc.StatusCode.INVALID_ARGUMENT


class ModelNotFound(TokendError):
    code = grpc.StatusCode.NOT_FOUND


class FingerprintMismatch(TokendError):
    """No server that was tried has the pinned tokenizer files."""

    code = grpc.StatusCode.FAILED_PRECONDITION


class Overloaded(TokendError):
    """The server has no room now. It is not retried, since that would add to the load."""

    code = grpc.StatusCode.RESOURCE_EXHAUSTED


class Unimplemented(TokendError):
    """tokend cannot give the engine's ids for this request. Send it to the engine."""

    code = grpc.StatusCode.UNIMPLEMENTED


class Unauthenticated(TokendError):
    code = grpc.StatusCode.UNAUTHENTICATED


class DeadlineExceeded(TokendError, TimeoutError):
    code = grpc.StatusCode.DEADLINE_EXCEEDED


class Unavailable(TokendError, ConnectionError):
    """No server answered, retries included."""

    code = grpc.StatusCode.UNAVAILABLE


class ConnectionLost(Unavailable):
    """The server may have had the call when its connection broke, so the call may be the cause."""


# What no call with these settings gets past.
WRONG_SETTINGS = (ModelNotFound, FingerprintMismatch, Unauthenticated)
_BY_NUMBER = {kind.code.value[0]: kind for kind in TokendError.__subclasses__()}
# What a call gets when a server, or a proxy's back end, goes away under it.
_CUT_OFF = ("RST_STREAM", "Stream removed", "Internal error from Core")
# How gRPC says that a connection broke with no goodbye, and that a call never left or was turned away.
_LOST = re.compile(
    r"socket closed|connection reset|broken pipe|end of tcp stream|stream removed|rst_stream|"
    r"ping timeout|connection timed out",
    re.IGNORECASE,
)
_NEVER_TAKEN = re.compile(r"failed to connect|backends failing|goaway|error code 7\b", re.IGNORECASE)
# A server's gRPC cancels, with no reason given, a call that has waited whole seconds to be picked up.
_SHED_SECONDS = 1.0


def from_status(number: int, message: str) -> TokendError:
    return _BY_NUMBER.get(number, TokendError)(message)


def from_rpc(error: grpc.RpcError, address: str, waited: float = 0) -> TokendError:
    return from_code(error.code(), error.details() or "", address, waited)


def from_code(code: grpc.StatusCode, detail: str, address: str, waited: float) -> TokendError:
    if code == grpc.StatusCode.CANCELLED and detail == "CANCELLED" and waited >= _SHED_SECONDS:
        return Overloaded(
            f"{address} had no time to start the call; "
            "retry later, add capacity, or raise the server's --max-queue-ms"
        )
    if code in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED) or (
        code in (grpc.StatusCode.INTERNAL, grpc.StatusCode.UNKNOWN)
        and any(sign in detail for sign in _CUT_OFF)
    ):
        error = cut_off(address, detail)
        return (
            ConnectionLost(str(error)) if _LOST.search(detail) and not _NEVER_TAKEN.search(detail) else error
        )
    if code == grpc.StatusCode.DEADLINE_EXCEEDED:
        return timed_out()
    if code == grpc.StatusCode.RESOURCE_EXHAUSTED and "larger than max" in detail:
        return InvalidArgument(
            f"the request is too large; send less, or raise the server's --max-request-bytes ({detail})"
        )
    return from_status(code.value[0], detail)


def timed_out() -> DeadlineExceeded:
    return DeadlineExceeded("no answer before the deadline; raise the timeout, or check the server's load")


def cut_off(address: str, detail: object) -> Unavailable:
    return Unavailable(
        f"no answer from {address}; check that tokend runs there, and the TLS settings ({detail})"
    )
