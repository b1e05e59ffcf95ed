"""Writes the kernel's Unicode tables, by asking the `tokenizers` that engines run about every character.

Its regular expressions, its normalizer and its digit split each follow another version of Unicode, so no
data file would do. Run it with the Python of .venv-reference; `--check` only compares.
"""

import sys
import textwrap
from collections.abc import Iterable, Iterator
from itertools import groupby, pairwise
from pathlib import Path
from typing import Any

import tokenizers

TARGET = Path(__file__).parents[1] / "server/kernel/unicode_tables.h"
CHARACTERS = [chr(code) for code in (*range(0xD800), *range(0xE000, sys.maxunicode + 1))]
# The kernel computes these syllables, as the standard does.
HANGUL = range(0xAC00, 0xD7A4)
PATTERNS = {
    "kUpper": r"[\p{Lu}\p{Lt}]",
    "kLower": r"\p{Ll}",
    "kCaseless": r"[\p{Lm}\p{Lo}]",
    "kMark": r"\p{M}",
    "kNumber": r"\p{N}",
    "kSymbol": r"[\p{P}\p{S}]",
    "kBlank": r"[^\S\r\n]",
    "kNewline": r"[\r\n]",
}

# The type stubs are those of the server's newer version.
library: Any = tokenizers
nfc, nfd = library.normalizers.NFC().normalize_str, library.normalizers.NFD().normalize_str


def matching(pattern: str) -> set[str]:
    split = library.pre_tokenizers.Split(library.Regex(pattern + "+"), "removed", invert=True)
    return set("".join(piece for piece, _ in split.pre_tokenize_str("".join(CHARACTERS))))


def numerals() -> set[str]:
    pieces = library.pre_tokenizers.Digits(individual_digits=True).pre_tokenize_str("aa".join(CHARACTERS))
    return {piece for piece, _ in pieces if len(piece) == 1}


def word_characters() -> set[str]:
    tokenizer = library.Tokenizer(library.models.WordLevel({"?": 0}, "?"))
    tokenizer.add_tokens([library.AddedToken("<>", single_word=True, normalized=False)])
    batches = (CHARACTERS[start : start + 4096] for start in range(0, len(CHARACTERS), 4096))
    return {
        character
        for batch in batches
        for character, encoding in zip(
            batch, tokenizer.encode_batch_fast([f"<>{character}" for character in batch]), strict=True
        )
        if len(encoding) == 1
    }


def each(normalize: Any, texts: Iterable[str]) -> list[str]:
    """One call for all, which is far quicker. NUL neither moves nor composes."""
    return list(normalize("\0".join(texts)).split("\0"))


def combining_classes(undecomposed: list[str]) -> dict[str, int]:
    """Numbered from 1 in their order, which is all that matters of them."""
    # These two have the highest and the lowest class, so any mark changes places with one.
    probes = [f"\u0345{character}\u0334" for character in undecomposed]
    marks = [
        c for c, before, after in zip(undecomposed, probes, each(nfd, probes), strict=True) if before != after
    ]
    ordered = nfd("".join(marks))
    classes = {ordered[0]: 1}
    for left, right in pairwise(ordered):
        classes[right] = classes[left] + (nfd(right + left) != right + left)
    return classes


def ranges(characters: Iterable[str]) -> Iterator[str]:
    for _, run in groupby(enumerate(sorted(map(ord, characters))), lambda item: item[1] - item[0]):
        codes = [code for _, code in run]
        yield chr(codes[0]) + chr(codes[-1])


def table(name: str, comment: str, rows: Iterable[str]) -> str:
    codes = " ".join(f"\\x{ord(character):X}" for row in rows for character in row)
    lines = "".join(f'\n    U"{line.replace(" ", "")}"' for line in textwrap.wrap(codes, 116))
    return f"{comment and f'// {comment}{chr(10)}'}inline constexpr std::u32string_view {name} ={lines}sv;\n"


def header() -> str:
    plain = CHARACTERS[1:]
    decomposed = dict(zip(plain, each(nfd, plain), strict=True))
    classes = combining_classes([c for c in plain if decomposed[c] == c])
    decompositions = {c: parts for c, parts in decomposed.items() if parts != c}
    replaced = {c for c in decompositions if nfc(c) != c}
    pairs = {c: nfc(parts[:-1]) + parts[-1] for c, parts in decompositions.items() if c not in replaced}
    seconds = {second for _, second in pairs.values()}
    changing = replaced | seconds | {c for c, parts in decompositions.items() if parts[0] in seconds}
    sets = {name: matching(pattern) for name, pattern in PATTERNS.items()}
    sets |= {"kNumeral": numerals(), "kWord": word_characters(), "kChangesInNfc": changing}
    tables = [
        *(table(f"{name}Ranges", "", ranges(characters)) for name, characters in sets.items()),
        table("kCombiningClasses", "A mark and its class.", (c + chr(classes[c]) for c in sorted(classes))),
        table(
            "kDecompositions",
            "A character, its full decomposition, and a zero.",
            (f"{c}{parts}\0" for c, parts in decompositions.items() if ord(c) not in HANGUL),
        ),
        table(
            "kCompositions",
            "Two characters and what they compose to.",
            sorted(pair + c for c, pair in pairs.items() if ord(c) not in HANGUL),
        ),
    ]
    version = ".".join(library.__version__.split(".")[:2])
    return (
        f"// Generated by scripts/generate_unicode.py from tokenizers {version}. Do not edit.\n"
        "// A range is its first and last character. unicode.h says what each set means.\n"
        "// clang-format off\n#pragma once\n\n#include <string_view>\n\n"
        "namespace tokend::unicode_tables {\n\nusing namespace std::string_view_literals;\n\n"
        + "\n".join(tables)
        + "\n}  // namespace tokend::unicode_tables\n"
    )


if __name__ == "__main__":
    if "--check" not in sys.argv:
        TARGET.write_text(header())
    elif TARGET.read_text() != header():
        sys.exit(f"{TARGET.name} is out of date; run `make unicode`")
