"""Turns JSON into requests, ids and values, without holding the event loop for long.

Parsing cannot move to a thread, since it holds the GIL. Instead a request is first read for its
known fields alone, and the large ones stay `Raw` until their size has been checked.
"""

import asyncio
import codecs
import re
from array import array
from typing import Any, TypeVar

import msgspec

from tokend.errors import InvalidInput, OverLimit
from tokend.scheduling.limits import KIB, Limits
from tokend.text.json_input import parse_json
from tokend.transport.http.replies import BadField

T = TypeVar("T")

# Work on this much JSON takes a millisecond or two. Other requests get a turn between slices.
_SLICE_BYTES = 128 * KIB
# `[],` is three bytes of JSON and twenty times that in memory, so values have a bound of their own.
_BYTES_PER_VALUE = 32
_MIN_VALUES = 1 << 20
_FIELD_IN_ERROR = re.compile(r"(?:at `\$\.|required field `)(\w+)")
_decode_ints = msgspec.json.Decoder(list[int]).decode


def parse_request(decoder: msgspec.json.Decoder[T], data: bytes, limits: Limits) -> T:
    try:
        return decoder.decode(data.removeprefix(codecs.BOM_UTF8))
    except msgspec.ValidationError as error:
        if field := _FIELD_IN_ERROR.search(str(error)):
            raise BadField(field[1], f"is missing or wrong ({error})") from None
        raise InvalidInput(f"the request must be a JSON object ({error})") from None
    except RecursionError:
        raise OverLimit("the nesting of the request", limits.max_json_depth, "--max-json-depth") from None
    except ValueError as error:
        if len(data) <= _MIN_VALUES:  # It names the fault better, but builds every value before it.
            parse_json(data, "the request", limits.max_json_depth)
        raise InvalidInput(f"the request is not valid JSON in UTF-8 ({error})") from None


async def parse_field(raw: msgspec.Raw, name: str, kind: type[T], limits: Limits) -> T | None:
    """None stands for an absent field too."""
    if not raw:
        return None
    data = bytes(raw)
    limit = max(_MIN_VALUES, limits.max_request_bytes // _BYTES_PER_VALUE)
    if len(data) > limit and kind is not str and await _count_values(data) > limit:
        raise OverLimit(f"the number of JSON values in {name}", limit, "--max-request-bytes")
    value: Any = parse_json(data, name, limits.max_json_depth)
    if value is None or isinstance(value, kind):
        return value
    raise BadField(
        name, f"must be {'a string' if kind is str else 'a list' if kind is list else 'an object'}"
    )


async def parse_ids(data: bytes, name: str, limits: Limits) -> bytes:
    """From one JSON value. Only a slice of the ids are Python ints at any time."""
    ids, start, last = array("I"), 1, len(data) - 1
    try:
        if not data.startswith(b"["):
            raise ValueError
        while start < last:
            end = data.find(b",", start + _SLICE_BYTES)
            end = last if end < 0 else end
            ids.fromlist(_decode_ints(b"[%b]" % data[start:end]))
            limits.check("max_decode_ids", len(ids), "a request of {} ids or more")
            if (start := end + 1) < last:
                await asyncio.sleep(0)
    except (ValueError, OverflowError):
        raise BadField(name, "must be a list of ids, each a whole number from 0 to 4294967295") from None
    return ids.tobytes()


async def _count_values(data: bytes) -> int:
    """Counts the commas and opening brackets that are outside strings."""
    count, in_string, pending = 0, 0, b""
    for start in range(0, len(data), _SLICE_BYTES):
        text = (pending + data[start : start + _SLICE_BYTES]).replace(b"\\\\", b"")
        pending = b"\\" if text.endswith(b"\\") else b""
        parts = text.replace(b'\\"', b"").split(b'"')
        count += sum(map(b"".join(parts[in_string::2]).count, b",[{"))
        in_string = (in_string + len(parts) - 1) % 2
        await asyncio.sleep(0)
    return count
