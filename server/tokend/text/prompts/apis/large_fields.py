"""Parses the large fields of a request within the limits, and never holds the GIL for long."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import accumulate
from typing import Any, TypeVar

import msgspec
import numpy as np
from msgspec import Raw

from tokend.errors import BadField, RequestError
from tokend.text.prompts.json_input import count_values, parse_json, split_list
from tokend.text.prompts.request_limits import RequestLimits
from tokend.text.prompts.reuse.memo import Memo
from tokend.text.spec import Json

T = TypeVar("T")

ABSENT = Raw()
_NULL = Raw(b"null")
# Work on this much JSON takes under a millisecond.
_SLICE_BYTES = 128 << 10
_ITEMS_AT_ONCE = 4096
_LIST_OF_OBJECTS = re.compile(rb"\[\s*+\{")
_HIGHEST_ID = 0xFFFFFFFF


def is_set(field: Raw) -> bool:
    return bool(field) and field != _NULL


def parse_field(field: Raw, name: str, kind: Any, limits: RequestLimits) -> Any:
    """The value as `kind`, a type that msgspec knows. An absent field counts as null."""
    if len(field) > limits.max_json_values:
        _check_values(field, name, limits)
    return convert(parse_json(field, name, limits.max_json_depth) if field else None, name, kind)


def parse_messages(
    field: Raw, name: str, kind: Any, limits: RequestLimits, memo: Memo, read: Callable[[Any, int], list[T]]
) -> list[T]:
    """`read` is given those that the memo lacks, as `kind`, and the index of the first.

    It gives one result for each, which depends on nothing else. So `kind` and `read` name the stage.
    """
    if not memo.is_on or not _LIST_OF_OBJECTS.match(field):
        return read(parse_field(field, name, kind, limits), 0)
    if len(field) > limits.max_json_values:
        _check_values(field, name, limits)

    def split(data: bytes) -> list[bytes]:
        items = split_list(data, name, limits.max_json_depth)
        return list(map(bytes, items)) if len(items) <= limits.max_chat_messages else []

    if not (messages := memo.split(bytes(field), split)):  # Too many: the reader will say so.
        return read(parse_field(field, name, kind, limits), 0)

    def parse(start: int) -> list[T]:
        if start:
            rest = Raw(b"[%b]" % b",".join(messages[start:]))
            # Otherwise the whole is parsed, so that the error has the right place, and shows no reuse.
            with suppress(RequestError):
                return read(parse_field(rest, name, kind, limits), start)
        return read(convert(parse_json(field, name, limits.max_json_depth), name, kind), 0)[start:]

    return memo.parse(read, messages, parse)


def parse_once(
    field: Raw, name: str, kind: Any, limits: RequestLimits, memo: Memo, read: Callable[[Any], T]
) -> T:
    """`read` of the parsed field, or what it gave for the same bytes before."""
    if not (memo.is_on and field):
        return read(parse_field(field, name, kind, limits) if field else None)
    return memo.once(read, [bytes(field)], lambda: read(parse_field(field, name, kind, limits)))


def _check_values(field: Raw, name: str, limits: RequestLimits) -> None:
    if memoryview(field)[0] != ord('"'):
        for values in accumulate(count_values(memoryview(field))):
            limits.check("max_json_values", values, f"{name}, with {{}} JSON values or more,")


def read_object(field: Raw, name: str, limits: RequestLimits) -> Json:
    return (parse_field(field, name, Json | None, limits) or {}) if field else {}


def convert(value: Any, where: str, kind: Any) -> Any:
    """`where` is the value's path in the request, such as `input[2]`."""
    try:
        # One call would hold the GIL throughout. A slice that fails would name the wrong index.
        if type(value) is list and len(value) > _ITEMS_AT_ONCE:
            with suppress(msgspec.ValidationError):
                starts = range(0, len(value), _ITEMS_AT_ONCE)
                return [
                    each for at in starts for each in msgspec.convert(value[at : at + _ITEMS_AT_ONCE], kind)
                ]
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
