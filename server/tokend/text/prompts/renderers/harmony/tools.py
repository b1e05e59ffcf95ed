"""Writes function tools as the TypeScript that Harmony shows the model.

The Harmony library gives this text only as ids, and its tokenizer holds the GIL for a time that grows with
the square of a word's length. So the text is written here, and the tests compare it with the library's.
"""

import json
import math
from collections.abc import Callable
from decimal import Decimal
from functools import partial
from typing import Any

from tokend.errors import BadField
from tokend.text.prompts.json_output import dumps
from tokend.text.prompts.slices import slices
from tokend.text.spec import Json

_SCALARS = {"string": "string", "number": "number", "integer": "number", "boolean": "boolean"}
_quoted = partial(dumps, encoder=json.JSONEncoder(ensure_ascii=False))


def tools_text(functions: list[Json], check_size: Callable[[int], None]) -> str:
    """`check_size` is told the length so far, since indentation can make it many times that of the JSON."""
    out = _Writer(check_size)
    out.write("# Tools\n\n## functions\n\nnamespace functions {\n\n")
    for function in functions:
        out.comment_lines(function["description"] or "")
        if function["parameters"] is None:
            out.write(f"type {function['name']} = () => any;\n\n")
        else:
            out.write(f"type {function['name']} = (_: ")
            out.schema(function["parameters"], "")
            out.write(") => any;\n\n")
    out.write("} // namespace functions")
    return "".join(out.pieces)


class _Writer:
    def __init__(self, check_size: Callable[[int], None]) -> None:
        self.pieces: list[str] = []
        self._check_size, self._size = check_size, 0
        # The pieces that contain "null". A type that has the word anywhere is not marked nullable.
        self._nulls = 0

    def write(self, text: str) -> None:
        self._size += len(text)
        self._check_size(self._size)
        self._nulls += "null" in text
        self.pieces.append(text)

    def comment_lines(self, text: str) -> None:
        if text:
            self.write("// ")
            lines = "".join([piece.replace("\r\n", "\n") for piece in slices(text, unbroken="\r\n")])
            for piece in slices(lines.removesuffix("\n")):
                self.write(piece.replace("\n", "\n// "))
            self.write("\n")

    def schema(self, schema: Any, indent: str) -> None:
        kind = _object(schema).get("type")
        if (variants := _field(schema, "oneOf", list)) is not None:
            for variant in variants:
                self._variant(variant, indent, _field(variant, "description", str), _quoted)
        elif names := _strings(kind):
            self.write(" | ".join(["number" if name == "integer" else name for name in names]))
        elif kind == "object":
            self._properties(schema, indent)
        elif kind == "array" and "items" in schema:
            self.schema(schema["items"], indent)
            self.write("[]")
        elif kind == "string" and (choices := _strings(schema.get("enum"))):
            self.write('"' + '" | "'.join(choices) + '"')
        else:
            self.write("Array<any>" if kind == "array" else _SCALARS.get(_field(schema, "type", str), "any"))

    def _properties(self, schema: Json, indent: str) -> None:
        self._comment(indent, _field(schema, "description", str))
        self.write("{\n")
        required = {name for name in _field(schema, "required", list) or () if isinstance(name, str)}
        for name, member in _object(schema.get("properties")).items():
            self._property(f"{indent}{name}{'' if name in required else '?'}:", _object(member), indent)
        self.write(indent + "}")

    def _property(self, label: str, schema: Json, indent: str) -> None:
        description, variants = _field(schema, "description", str), _field(schema, "oneOf", list)
        if (title := _field(schema, "title", str)) is not None:
            self.write(f"{indent}// {title}\n{indent}//\n")
        if "oneOf" not in schema:
            self._comment(indent, description)
        if examples := _field(schema, "examples", list):
            self._comment(indent, "Examples:")
            for example in _strings(examples):
                self._comment(indent, f'- "{example}"')
        if variants is None:
            self.write(f"{label} ")
            self._nullable(schema, f"{indent}    ")
            default = None if "oneOf" in schema else _default(schema, str)
            self.write(f", // {default}\n" if default else ",\n")
            return
        notes = [_field(variant, "description", str) for variant in variants]
        if description is not None and notes[:1] != [description]:
            self._comment(indent, description)
            notes[:1] = [None]
        self._comment(indent, _default(schema, str))
        self.write(label)
        for variant, note in zip(variants, notes, strict=False):
            self._variant(variant, indent, None if note == description else note, str)
        self.write(f"\n{indent},\n")

    def _variant(
        self, schema: Any, indent: str, note: str | None, write_choice: Callable[[str], str]
    ) -> None:
        self.write(f"\n{indent} | ")
        self._nullable(schema, f"{indent}   ")
        if notes := [each for each in (note, _default(_object(schema), write_choice)) if each is not None]:
            self.write(f" // {' '.join(notes)}")

    def _nullable(self, schema: Any, indent: str) -> None:
        nulls = self._nulls
        self.schema(schema, indent)
        if _field(schema, "nullable", bool) and self._nulls == nulls:
            self.write(" | null")

    def _comment(self, indent: str, text: str | None) -> None:
        if text is not None:
            self.write(f"{indent}// {text}\n")


def _object(value: Any) -> Json:
    return value if isinstance(value, dict) else {}


def _field(schema: Any, name: str, kind: type) -> Any:
    """Harmony overlooks a keyword whose value has the wrong type."""
    value = _object(schema).get(name)
    return value if isinstance(value, kind) else None


def _strings(values: Any) -> list[str]:
    return [value for value in values if isinstance(value, str)] if isinstance(values, list) else []


def _default(schema: Json, write_choice: Callable[[str], str]) -> str | None:
    if "default" not in schema:
        return None
    if not isinstance(value := schema["default"], str):
        return f"default: {_json(value)}"
    return f"default: {write_choice(value)}" if _field(schema, "enum", list) else f'default: "{value}"'


def _json(value: Any) -> str:
    """Compact, and with numbers as Rust's serde_json reads and writes them."""
    if isinstance(value, dict):
        return "{" + ",".join([f"{_quoted(key)}:{_json(member)}" for key, member in value.items()]) + "}"
    if isinstance(value, list):
        return "[" + ",".join([_json(member) for member in value]) + "]"
    if isinstance(value, float) or (isinstance(value, int) and not -(1 << 63) <= value < 1 << 64):
        return _float(value)
    return _quoted(value)


def _float(value: float) -> str:
    # It reads as many digits as fit in 64 bits, and scales them in floating point, which can round twice.
    sign, digits, exponent = Decimal(repr(value)).as_tuple()
    text = "".join(map(str, digits))
    kept = text[:20] if int(text[:20]) < 1 << 64 else text[:19]
    number, power = float(int(kept)), int(exponent) + len(text) - len(kept)
    if power < -308:
        number, power = number / 1e308, power + 308
    number = number * float(f"1e{power}") if power >= 0 else number / float(f"1e{-power}")
    if math.isinf(number):
        raise BadField("tools", "have a default that is too large a number for Harmony; send it as a string")
    written = format(Decimal(repr(number)), "f") if 1e-5 <= number < 1e-4 else repr(number)
    return "-" * sign + written.replace("e-0", "e-")
