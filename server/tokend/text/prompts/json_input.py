"""Parses JSON that a caller sent, keeping key order and integers of any size."""

import codecs
import gc
import json
import re
import time
from collections.abc import Iterator
from itertools import count
from typing import Any, TypeVar

import msgspec

from tokend.errors import InvalidInput, OverLimit
from tokend.text.prompts.request_limits import RequestLimits

T = TypeVar("T")

_ANY = msgspec.json.Decoder()
_ARRAY = msgspec.json.Decoder(list[msgspec.Raw])
_ARGUMENTS = json.JSONDecoder()
# Long integers are slow to read, and a call back into Python lets other threads run between them.
_LONG_ARGUMENTS = json.JSONDecoder(parse_int=lambda digits: int(digits))
_OPENING = re.compile(rb"[^]\[{}\"]*+([\[{])")
# Parsing this much, or copying an object with this many keys, takes some tens of milliseconds at worst.
_BYTES_AT_ONCE = 1 << 20
_MOST_MEMBERS = 1 << 17
_SLOW_BYTES, _PAUSE_SECONDS = 4 << 20, 0.005
# Consumes every other escape too, so that the "u" after an escaped backslash starts nothing.
_ESCAPE = re.compile(rb"\\ud[89ab]..\\ud[c-f]..|(?P<lone>\\ud[89a-f][0-9a-f]{2})|\\.", re.IGNORECASE)
# For a better message than msgspec's. It may run on the event loop.
_BYTES_INSPECTED = 128 << 10
_SLICE_BYTES = 16 << 10


def parse_json(data: bytes | msgspec.Raw, what: str, max_depth: int) -> Any:
    """`what` names the input in errors. A scalar has depth 0, and `[[]]` has depth 2."""
    try:
        value = _parse_in_pieces(data, what, max_depth, max_depth)
    except msgspec.ValidationError as error:
        raise InvalidInput(f"{what} is not valid JSON ({error})") from None
    # Each level takes two bytes.
    if len(data) > 2 * max_depth:
        _count_within(value, what, max_depth)
    return value


def split_list(data: bytes | msgspec.Raw, what: str, max_depth: int) -> list[msgspec.Raw]:
    return decode_json(_ARRAY, data, what, max_depth)


class _Key(str):
    """msgspec calls back for a type that it does not know, which lets keys be counted as they are read."""

    __slots__ = ()


def _parse_in_pieces(data: bytes | msgspec.Raw, what: str, max_depth: int, depth_left: int) -> Any:
    """msgspec holds the GIL throughout a call, so a long array or object is parsed a member at a time."""
    if len(data) > _SLOW_BYTES:  # Each level reads all of it again, and a call needs the GIL several times.
        time.sleep(_PAUSE_SECONDS)
    opening = _OPENING.match(data) if len(data) > _BYTES_AT_ONCE else None
    if not opening:
        return decode_json(_ANY, data, what, max_depth)
    if not depth_left:
        raise _too_deep(what, max_depth)
    if opening[1] == b"[":
        items = split_list(data, what, max_depth)
        return [_parse_in_pieces(item, what, max_depth, depth_left - 1) for item in items]
    counter = count(1)

    def read_key(kind: type, key: str) -> _Key:
        if next(counter) > _MOST_MEMBERS:
            raise InvalidInput(f"{what} has an object with over {_MOST_MEMBERS} keys; split it up")
        return _Key(key)

    decoder = msgspec.json.Decoder(dict[_Key, msgspec.Raw], dec_hook=read_key)
    members = decode_json(decoder, data, what, max_depth)
    return {
        str(key): _parse_in_pieces(item, what, max_depth, depth_left - 1) for key, item in members.items()
    }


def decode_json(decoder: msgspec.json.Decoder[T], data: bytes | msgspec.Raw, what: str, max_depth: int) -> T:
    """Raises InvalidInput if it is not JSON, and ValidationError if it is not of the decoder's type."""
    data = data.removeprefix(codecs.BOM_UTF8) if isinstance(data, bytes) else data
    try:
        return decoder.decode(data)
    except msgspec.ValidationError:
        raise
    except RecursionError:
        raise _too_deep(what, max_depth) from None
    except ValueError as error:
        raise InvalidInput(f"{what} {_fault(bytes(memoryview(data)[:_BYTES_INSPECTED]), error)}") from None


class ArgumentsParser:
    """For the JSON inside one chat's tool calls, which the request's own parser saw only as strings."""

    def __init__(self, limits: RequestLimits, values: int = 0) -> None:
        self._limits, self.values = limits, values

    def parse(self, text: str) -> Any:
        """None if it is not JSON. It takes what Python's parser takes, NaN included, since vLLM does."""
        what, depth = "the arguments of the tool calls", self._limits.max_json_depth
        # A short text is counted once it is parsed, which is quicker.
        if is_long := len(text) > _SLICE_BYTES:
            self._add(values := sum(count_values(text.encode(errors="replace"))), what)
            if values > _MOST_MEMBERS:
                raise InvalidInput(
                    f"one tool call's arguments have over {_MOST_MEMBERS} JSON values; send fewer"
                )
        try:
            value = (_LONG_ARGUMENTS if is_long else _ARGUMENTS).decode(text)
        except ValueError:
            return None
        except RecursionError:
            raise _too_deep(what, depth) from None
        values = _count_within(value, what, depth)
        if not is_long:
            self._add(values, what)
        return value

    def _add(self, values: int, what: str) -> None:
        self.values += values
        if self.values > (most := self._limits.max_json_values):
            raise OverLimit(f"the number of JSON values in {what}", most, "--max-json-values")


def count_values(data: bytes | memoryview) -> Iterator[int]:
    """About how many values each slice of `data` has: its commas and opening brackets outside strings."""
    in_string, pending = 0, b""
    for start in range(0, len(data), _SLICE_BYTES):
        text = pending + data[start : start + _SLICE_BYTES]
        if in_string and b'"' not in text and b"\\" not in text:  # Such as base64, which memchr skips.
            continue
        text = text.replace(b"\\\\", b"")
        pending = b"\\" if text.endswith(b"\\") else b""
        parts = text.replace(b'\\"', b"").split(b'"')
        yield sum(map(b"".join(parts[in_string::2]).count, b",[{"))
        in_string = (in_string + len(parts) - 1) % 2


def _count_within(value: Any, what: str, max_depth: int) -> int:
    """The values inside `value`. Raises if it is too deep."""
    level, values = [value], 0
    for _ in range(max_depth):
        # The members of every list and dict of one level, with no Python step for each.
        if not (level := gc.get_referents(*level)):
            return values
        values += len(level)
    if {list, dict}.isdisjoint(map(type, level)):
        return values
    raise _too_deep(what, max_depth)


def _too_deep(what: str, max_depth: int) -> OverLimit:
    return OverLimit(f"the nesting of {what}", max_depth, "--max-json-depth")


def _fault(data: bytes, error: ValueError) -> str:
    try:
        codecs.getincrementaldecoder("utf-8")().decode(data)
    except UnicodeDecodeError as invalid:
        return f"is not valid UTF-8 at byte {invalid.start}; send it encoded as UTF-8"
    for escape in _ESCAPE.finditer(data):
        # The last one may have lost its other half to the cut.
        if escape["lone"] and escape.end() < _BYTES_INSPECTED - len(escape["lone"]):
            return (
                f"has the lone surrogate {escape['lone'].decode()} at byte {escape.start()}; "
                "send whole characters"
            )
    return f"is not valid JSON ({error})"
