"""Writes a caller's values as `json` does, but in steps that hand the GIL over if they are large."""

import json
import marshal
from collections.abc import Iterator
from typing import Any

from tokend.errors import InvalidInput
from tokend.text.prompts.slices import slices

# One call into C takes up to some 30 ms to sort this many keys, or to print this many bytes of numbers.
MAX_SORTED = 1 << 16
_MAX_PRINTED_BYTES = 128 << 10
_DEFAULT = json.JSONEncoder()


def is_large(value: Any) -> bool:
    return _size(value) > _MAX_PRINTED_BYTES


def dumps(value: Any, encoder: json.JSONEncoder = _DEFAULT) -> str:
    return "".join(json_chunks(value, encoder)) if is_large(value) else encoder.encode(value)


def json_chunks(value: Any, encoder: json.JSONEncoder, depth: int = 0) -> Iterator[str]:
    """Like `iterencode`, which would escape a string of any length in one call."""
    if isinstance(value, str):
        yield '"'
        yield from (encoder.encode(piece)[1:-1] for piece in slices(value))
        yield '"'
    elif isinstance(value, dict | list | tuple) and value:
        members: Any = value
        if (is_object := isinstance(value, dict)) and encoder.sort_keys:
            if len(value) > MAX_SORTED:
                raise InvalidInput(f"the chat template sorts an object of over {MAX_SORTED} keys; send fewer")
            members = sorted(value)
        line = _line_start(encoder, depth + 1)
        for index, member in enumerate(members):
            yield (encoder.item_separator if index else "{" if is_object else "[") + line
            if is_object:
                yield from json_chunks(member if isinstance(member, str) else json.dumps(member), encoder)
                yield encoder.key_separator
            yield from json_chunks(value[member] if is_object else member, encoder, depth + 1)
        yield _line_start(encoder, depth) + ("}" if is_object else "]")
    else:
        yield repr(value) if type(value) is int else _DEFAULT.encode(value)


def _line_start(encoder: json.JSONEncoder, depth: int) -> str:
    indent: int | str | None = encoder.indent
    return "" if indent is None else "\n" + (" " * indent if isinstance(indent, int) else indent) * depth


def _size(value: Any) -> int:
    """`marshal` walks a value several times as fast as `json` and `repr`, since it formats nothing."""
    if isinstance(value, str):
        return len(value)
    try:
        return len(marshal.dumps(value, 2))
    except ValueError:  # It holds an object of Jinja's.
        members = value.values() if isinstance(value, dict) else value
        return sum(map(_size, members)) if isinstance(value, dict | list | tuple) else 0
