"""Replies as bytes, and errors in vLLM's shape."""

from typing import Any, NamedTuple

import msgspec
import numpy as np
import orjson

from tokend.errors import BadField, InvalidInput, RequestError, UnknownModel
from tokend.text.tasks import ImageSpan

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
# The one route whose errors have Anthropic's shape.
COUNT_TOKENS = "/v1/messages/count_tokens"
_ANTHROPIC_ERROR_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}
_ERROR_HEADERS = {401: ((b"www-authenticate", b"Bearer"),), 429: ((b"retry-after", b"1"),)}
_ID = np.dtype(np.uint32)

to_json = msgspec.json.Encoder().encode


class Reply(NamedTuple):
    body: bytes
    status: int = 200
    content_type: bytes = JSON
    headers: tuple[Header, ...] = ()


class BadHttp(InvalidInput):
    """A caller's mistake for which HTTP has a more exact status than 400."""

    def __init__(self, http_status: int, message: str) -> None:
        super().__init__(message)
        self.http_status = http_status


def json_ids(packed: bytes) -> msgspec.Raw:
    """orjson prints straight from the buffer, with no Python ints."""
    return msgspec.Raw(orjson.dumps(np.frombuffer(packed, _ID), option=orjson.OPT_SERIALIZE_NUMPY))


def json_spans(packed: bytes) -> list[msgspec.Raw]:
    """Each item is a run of pairs: orjson takes 100 bytes for each row that it is given at once."""
    spans = np.frombuffer(packed, _ID).reshape(-1, 2)
    runs = (spans[start : start + 8192] for start in range(0, len(spans), 8192))
    return [msgspec.Raw(orjson.dumps(run, option=orjson.OPT_SERIALIZE_NUMPY)[1:-1]) for run in runs]


def json_features(images: list[ImageSpan]) -> dict[str, Any]:
    spans = [
        {"offset": image.offset, "length": image.length, "is_embed": _json_bools(image.is_embed)}
        for image in images
    ]
    return {"mm_hashes": {"image": [image.hash for image in images]}, "mm_placeholders": {"image": spans}}


def _json_bools(packed: bytes | None) -> msgspec.Raw | None:
    if packed is None:
        return None
    return msgspec.Raw(orjson.dumps(np.frombuffer(packed, np.bool_), option=orjson.OPT_SERIALIZE_NUMPY))


def error_reply(error: RequestError, path: str = "") -> Reply:
    code = error.http_status if isinstance(error, BadHttp) else error.status.http_status
    if path == COUNT_TOKENS:
        kind = _ANTHROPIC_ERROR_TYPES.get(code, "invalid_request_error")
        body = to_json({"type": "error", "error": {"type": kind, "message": error.detail}})
    else:
        field = (
            error.field if isinstance(error, BadField) else "model" if type(error) is UnknownModel else None
        )
        kind = _ERROR_TYPES.get(code, "BadRequestError")
        body = to_json({"error": {"message": error.detail, "type": kind, "param": field, "code": code}})
    return Reply(body, code, JSON, _ERROR_HEADERS.get(code, ()))
