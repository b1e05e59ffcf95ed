"""Replies as bytes, and errors in vLLM's shape."""

import io
from collections.abc import Iterator
from typing import Any

import msgspec
import numpy as np
import orjson
from numpy.typing import NDArray

from tokend.errors import BadField, InvalidInput, RequestError, UnknownModel
from tokend.text.backends.ids_json import ids_to_json
from tokend.text.refusals import FieldNeedsEngine
from tokend.text.tasks import Encoded, ImageSpan
from tokend.upstream.engine_reply import EngineRefusal
from tokend.upstream.paths import COUNT_TOKENS

Header = tuple[bytes, bytes]

JSON = b"application/json"
TEXT = b"text/plain; charset=utf-8"

_ERROR_TYPES = {
    401: "AuthenticationError",
    404: "NotFoundError",
    429: "RateLimitError",
    500: "InternalServerError",
    501: "NotImplementedError",
    503: "ServiceUnavailableError",
}
# COUNT_TOKENS is the one route whose errors have Anthropic's shape.
_ANTHROPIC_ERROR_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    501: "api_error",
    503: "overloaded_error",
}
_ERROR_HEADERS = {401: ((b"www-authenticate", b"Bearer"),), 429: ((b"retry-after", b"1"),)}
_ID = np.dtype(np.uint32)
# One call into a library holds the GIL, and orjson takes 100 bytes for each row that it is given at once.
_ITEMS_AT_ONCE, _CHARS_AT_ONCE = 8192, 1 << 19
_IDS_BYTES_AT_ONCE = 1 << 20


class Reply(msgspec.Struct, gc=False):
    body: bytes
    status: int = 200
    content_type: bytes = JSON
    headers: tuple[Header, ...] = ()


class _Ids:
    def __init__(self, packed: bytes) -> None:
        self.packed = packed


class BadHttp(InvalidInput):
    """A caller's mistake for which HTTP has a more exact status than 400."""

    def __init__(self, http_status: int, message: str) -> None:
        super().__init__(message)
        self.http_status = http_status


def json_ids(packed: bytes) -> object:
    """Text for a few ids. Many wait to be written with their reply, which may be off the event loop."""
    return msgspec.Raw(ids_to_json(packed)) if len(packed) <= _IDS_BYTES_AT_ONCE else _Ids(packed)


def json_ids_of(encoded: Encoded) -> object:
    return msgspec.Raw(encoded.ids_json) if encoded.ids_json else json_ids(encoded.ids)


def json_spans(packed: bytes) -> NDArray[np.uint32]:
    return np.frombuffer(packed, _ID).reshape(-1, 2)


def _json_array(array: NDArray[Any] | _Ids) -> msgspec.Raw:
    """Straight from the buffer, with no Python ints."""
    if isinstance(array, _Ids):
        return msgspec.Raw(ids_to_json(array.packed))
    if array.ndim > 1 and len(array) > _ITEMS_AT_ONCE:
        return msgspec.Raw(b"".join(_parts(array)))
    return msgspec.Raw(orjson.dumps(array, option=orjson.OPT_SERIALIZE_NUMPY))


to_json = msgspec.json.Encoder(enc_hook=_json_array).encode


def to_json_in_steps(value: object) -> bytes:
    """For a value so large that one call would hold the GIL for too long."""
    output = io.BytesIO()
    output.writelines(_parts(value))
    return output.getvalue()


def _parts(value: object) -> Iterator[bytes]:
    """What `to_json` gives, a little at a time."""
    if isinstance(value, msgspec.Struct):
        value = {
            name: field for name, field in msgspec.structs.asdict(value).items() if field is not msgspec.UNSET
        }
    if isinstance(value, dict) and value:
        for index, (name, field) in enumerate(value.items()):
            yield (b"," if index else b"{") + to_json(name) + b":"
            yield from _parts(field)
        yield b"}"
    elif isinstance(value, list) and value and isinstance(value[0], msgspec.Struct | dict):
        for index, item in enumerate(value):
            yield b"," if index else b"["
            yield from _parts(item)
        yield b"]"
    elif isinstance(value, list | np.ndarray) and len(value):
        for start in range(0, len(value), _ITEMS_AT_ONCE):
            yield (b"," if start else b"[") + to_json(value[start : start + _ITEMS_AT_ONCE])[1:-1]
        yield b"]"
    elif isinstance(value, _Ids):
        for start in range(0, len(value.packed), _IDS_BYTES_AT_ONCE):
            yield (b"," if start else b"[") + ids_to_json(value.packed[start : start + _IDS_BYTES_AT_ONCE])[
                1:-1
            ]
        yield b"]"
    elif isinstance(value, str):
        yield b'"'
        for start in range(0, len(value), _CHARS_AT_ONCE):
            yield to_json(value[start : start + _CHARS_AT_ONCE])[1:-1]
        yield b'"'
    else:
        yield to_json(value)


def json_features(images: list[ImageSpan]) -> dict[str, Any]:
    spans = [
        {"offset": image.offset, "length": image.length, "is_embed": _json_bools(image.is_embed)}
        for image in images
    ]
    hashes = {"image": [image.hash for image in images]}
    tensors = dict.fromkeys(("kwargs_data", "kwargs_refs", "mm_metadata"))
    return {"mm_hashes": hashes, "mm_placeholders": {"image": spans}, **tensors}


def _json_bools(packed: bytes | None) -> NDArray[np.bool_] | None:
    return None if packed is None else np.frombuffer(packed, np.bool_)


def error_reply(error: RequestError, path: str = "") -> Reply:
    if isinstance(error, EngineRefusal):
        return Reply(error.reply.body, error.reply.status, error.reply.content_type)
    code = error.http_status if isinstance(error, BadHttp) else error.status.http_status
    if path == COUNT_TOKENS:
        kind = _ANTHROPIC_ERROR_TYPES.get(code, "invalid_request_error")
        body = to_json({"type": "error", "error": {"type": kind, "message": error.detail}})
    else:
        field = (
            error.field
            if isinstance(error, BadField | FieldNeedsEngine)
            else "model"
            if type(error) is UnknownModel
            else None
        )
        kind = _ERROR_TYPES.get(code, "BadRequestError")
        body = to_json({"error": {"message": error.detail, "type": kind, "param": field, "code": code}})
    return Reply(body, code, JSON, _ERROR_HEADERS.get(code, ()))
