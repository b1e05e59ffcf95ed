"""Parses the large fields of a request within the limits, and never holds the GIL for long."""

from collections.abc import Iterator
from itertools import accumulate
from typing import Any

import msgspec
import numpy as np
from msgspec import Raw

from tokend.errors import BadField
from tokend.text.prompts.json_input import count_values, parse_json
from tokend.text.prompts.request_limits import RequestLimits
from tokend.text.spec import Json

ABSENT = Raw()
_NULL = Raw(b"null")
# Work on this much JSON takes under a millisecond.
_SLICE_BYTES = 128 << 10
_HIGHEST_ID = 0xFFFFFFFF


def is_set(field: Raw) -> bool:
    return bool(field) and field != _NULL


def parse_field(field: Raw, name: str, kind: Any, limits: RequestLimits) -> Any:
    """The value as `kind`, a type that msgspec knows. An absent field counts as null."""
    if len(field) > limits.max_json_values and memoryview(field)[0] != ord('"'):
        for values in accumulate(count_values(memoryview(field))):
            limits.check("max_json_values", values, f"{name}, with {{}} JSON values or more,")
    return convert(parse_json(field, name, limits.max_json_depth) if field else None, name, kind)


def read_object(field: Raw, name: str, limits: RequestLimits) -> Json:
    return (parse_field(field, name, Json | None, limits) or {}) if field else {}


def convert(value: Any, where: str, kind: Any) -> Any:
    """`where` is the value's path in the request, such as `input[2]`."""
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        fault, _, path = str(error).partition(" - at `$")
        raise bad_value(where + path.removesuffix("`"), f"is missing or wrong ({fault[:200]})") from None


def bad_value(where: str, fault: str) -> BadField:
    field = where.partition("[")[0].partition(".")[0]
    return BadField(field, fault, where)


def check_length(messages: list[Any], name: str, limits: RequestLimits) -> None:
    if not messages:
        raise BadField(name, "must have at least one message")
    limits.check("max_chat_messages", len(messages), "a chat of {} messages")


def packed_ids(field: Raw, name: str, limits: RequestLimits) -> Iterator[bytes]:
    """A JSON list of ids, a slice at a time. They never become Python ints."""
    data, start, count = bytes(field), 1, 0
    if not data.startswith(b"["):
        raise _not_ids(name)
    while start < len(data):
        end = data.find(b",", start + _SLICE_BYTES)
        text = data[start:end]
        # The field is valid JSON, so with nothing else in it, it is whole numbers between commas.
        if text.translate(None, b"0123456789, \t\r\n"):
            raise _not_ids(name)
        if text.strip():
            ids = np.fromstring(text, np.uint64, sep=",")
            if ids.max() > _HIGHEST_ID:
                raise _not_ids(name)
            limits.check("max_decode_ids", count := count + len(ids), "a request of {} ids or more")
            yield ids.astype("<u4").tobytes()
        start += len(text) + 1


def _not_ids(name: str) -> BadField:
    return BadField(name, f"must be a list of ids, each a whole number from 0 to {_HIGHEST_ID}")
