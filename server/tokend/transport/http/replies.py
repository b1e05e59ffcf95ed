"""Replies as bytes, and errors in vLLM's shape."""

from typing import NamedTuple

import msgspec
import numpy as np
import orjson
from numpy.typing import NDArray

from tokend.errors import InvalidInput, RequestError, UnknownModel

Ids = NDArray[np.uint32]
Header = tuple[bytes, bytes]

JSON = b"application/json"
TEXT = b"text/plain; charset=utf-8"

_ERROR_TYPES = {
    401: "AuthenticationError",
    404: "NotFoundError",
    429: "RateLimitError",
    500: "InternalServerError",
    503: "ServiceUnavailableError",
}
_ERROR_HEADERS = {401: ((b"www-authenticate", b"Bearer"),), 429: ((b"retry-after", b"1"),)}

to_json = msgspec.json.Encoder().encode


class Reply(NamedTuple):
    body: bytes
    status: int = 200
    content_type: bytes = JSON
    headers: tuple[Header, ...] = ()


class BadField(InvalidInput):
    def __init__(self, field: str, fault: str) -> None:
        super().__init__(f"{field} {fault}")
        self.field = field


class BadHttp(InvalidInput):
    """A caller's mistake for which HTTP has a more exact status than 400."""

    def __init__(self, http_status: int, message: str) -> None:
        super().__init__(message)
        self.http_status = http_status


def as_array(packed: bytes) -> Ids:
    return np.frombuffer(packed, np.uint32)


def json_ids(ids: Ids) -> msgspec.Raw:
    """orjson prints straight from the buffer, with no Python ints."""
    return msgspec.Raw(orjson.dumps(ids, option=orjson.OPT_SERIALIZE_NUMPY))


def error_reply(error: RequestError) -> Reply:
    code = error.http_status if isinstance(error, BadHttp) else error.status.http_status
    field = error.field if isinstance(error, BadField) else "model" if type(error) is UnknownModel else None
    kind = _ERROR_TYPES.get(code, "BadRequestError")
    body = to_json({"error": {"message": error.detail, "type": kind, "param": field, "code": code}})
    return Reply(body, code, JSON, _ERROR_HEADERS.get(code, ()))
