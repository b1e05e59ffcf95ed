"""Turns JSON into requests, ids and values, without holding the event loop for long.

Parsing cannot move to a thread, since it holds the GIL. Instead a request is first read for its
known fields alone, and the large ones stay `Raw` until their size has been checked.
"""

import asyncio
import codecs
import re
from array import array
from itertools import accumulate
from typing import Any, TypeVar

import msgspec

from tokend.errors import InvalidInput, OverLimit
from tokend.scheduling.limits import KIB, Limits
from tokend.text.json_input import count_values, parse_json
from tokend.transport.http.replies import BadField

T = TypeVar("T")

# Work on this much JSON takes a millisecond or two. Other requests get a turn between slices.
_SLICE_BYTES = 128 * KIB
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
        if (
            len(data) <= limits.max_json_values
        ):  # It names the fault better, but builds every value before it.
            parse_json(data, "the request", limits.max_json_depth)
        raise InvalidInput(f"the request is not valid JSON in UTF-8 ({error})") from None


async def parse_field(raw: msgspec.Raw, name: str, kind: type[T], limits: Limits) -> T | None:
    """None stands for an absent field too."""
    if not raw:
        return None
    data = bytes(raw)
    if len(data) > limits.max_json_values and not data.startswith(b'"'):
        for values in accumulate(count_values(data)):
            limits.check("max_json_values", values, f"{name}, with {{}} JSON values or more,")
            await asyncio.sleep(0)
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
