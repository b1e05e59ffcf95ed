"""What templates do to a caller's values, in steps that hand the GIL over however large a value is.

An operation that real templates apply to whole messages or tools is done in slices. One that they apply
only to short texts is refused on a value that would take it long.
"""

import json
from collections.abc import Callable, Iterable, Sized
from typing import Any

from tokend.errors import InvalidInput
from tokend.text.prompts.json_output import is_large, json_chunks
from tokend.text.prompts.renderers.template.jinja.growth import check_size, current_budget, width_of
from tokend.text.prompts.slices import SLICE_CHARS, slices

# One call into C takes up to some 40 ms on a text of this length.
MAX_CHARS = 1 << 19
# The methods of `str` that only search and copy, and so are quick on any text.
_SEARCHES = {
    *("count", "find", "rfind", "index", "rindex", "startswith", "endswith", "partition", "rpartition"),
    *("strip", "lstrip", "rstrip", "removeprefix", "removesuffix", "join", "isspace", "isascii"),
}
# Values come from JSON or from a template, and neither can make a cycle.
_USUAL_JSON = json.JSONEncoder(ensure_ascii=False, check_circular=False)


def printable(value: Any) -> Any:
    """The value, or its text if `str` would be slow."""
    return _repr(value) if type(value) in (list, dict) and is_large(value) else value


def _repr(value: Any) -> str:
    if type(value) is dict:
        return "{" + ", ".join([f"{_repr(key)}: {_repr(member)}" for key, member in value.items()]) + "}"
    if type(value) is list:
        return "[" + ", ".join([_repr(member) for member in value]) + "]"
    if type(value) is str and len(value) > SLICE_CHARS:
        # A quote of the other kind, added to each slice, makes `repr` choose the same kind for all.
        quote, other = ('"', "'") if "'" in value and '"' not in value else ("'", '"')
        return quote + "".join([repr(piece + other)[1:-2] for piece in slices(value)]) + quote
    return repr(value)


def tojson(
    value: Any,
    ensure_ascii: bool = False,
    indent: Any = None,
    separators: Any = None,
    sort_keys: bool = False,
) -> str:
    """Unlike Jinja's own, it keeps key order and leaves `<` and non-ASCII text alone."""
    if not (ensure_ascii or sort_keys or indent is not None or separators is not None or is_large(value)):
        return _USUAL_JSON.encode(value)
    encoder = json.JSONEncoder(
        ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )
    if is_large(value):
        chunks = json_chunks(value, encoder)
    elif indent is None and len(encoder.item_separator + encoder.key_separator) <= 4:
        return encoder.encode(value)
    else:
        chunks = encoder.iterencode(value)
    check_size(width_of(indent))
    return current_budget.get().join(chunks)


def check_length(value: Any, most: int, operation: str) -> None:
    if isinstance(value, Sized) and len(value) > most:
        raise _too_large(operation, most, "characters" if isinstance(value, str) else "items")


def _too_large(operation: str, most: int, unit: str) -> InvalidInput:
    return InvalidInput(
        f"the chat template applies {operation} to a value of over {most} {unit}; send a smaller one"
    )


def call_method(text: str, name: str, *args: Any, **kwargs: Any) -> Any:
    """A method of `str`, on a text of more than MAX_CHARS."""
    method = getattr(text, name)
    match name, args:
        case "replace", (str(old), str(new)) if old:
            return "".join([piece.replace(old, new) for piece in slices(text, old)])
        case "lower", () if "Σ" not in text:  # No other letter's case depends on its neighbours.
            return "".join([piece.lower() for piece in slices(text)])
        case "upper", ():
            return "".join([piece.upper() for piece in slices(text)])
        case "strip" | "lstrip" | "rstrip", (str(chars),):
            start = 0 if name == "rstrip" else _run(slices(text), lambda piece: piece.lstrip(chars))
            backwards = reversed(list(slices(text)))
            end = 0 if name == "lstrip" else _run(backwards, lambda piece: piece.rstrip(chars))
            return text[start : len(text) - end]
        case "split" | "rsplit" | "splitlines", _:
            # It is making the parts that takes time, and freeing them.
            if sum(len(getattr(piece, name)(*args, **kwargs)) for piece in slices(text)) > MAX_CHARS:
                raise _too_large(name, MAX_CHARS, "parts")
        case "replace", (_, _, int(count)) if 0 <= count <= MAX_CHARS:
            pass
        case _ if name not in _SEARCHES:
            raise _too_large(name, MAX_CHARS, "characters")
    return method(*args, **kwargs)


def _run(pieces: Iterable[str], strip: Callable[[str], str]) -> int:
    """How many characters are stripped before the first that stays."""
    length = 0
    for piece in pieces:
        left = len(strip(piece))
        length += len(piece) - left
        if left:
            break
    return length
