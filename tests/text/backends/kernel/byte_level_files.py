"""Byte-level tokenizers made for the tests, with each pattern that the kernel serves."""

import random

from tests.text.backends.kernel.comparisons import tokenizer_json
from tokend.text.backends.byte_level import bytes_to_token
from tokend.text.backends.kernel.patterns import PATTERNS

LETTERS = list(bytes_to_token(bytes(range(256))))
DECODER = {"type": "ByteLevel", "add_prefix_space": True, "trim_offsets": True, "use_regex": True}


def pre_tokenizer(pattern, add_prefix_space=False):
    """As real files spell it."""
    is_built_in = pattern in ("GPT-2", "SmolLM2")
    byte_level = DECODER | {"add_prefix_space": add_prefix_space, "use_regex": is_built_in}
    splits = PATTERNS[pattern][: -1 if is_built_in else None]
    return {"type": "Sequence", "pretokenizers": [*splits, byte_level]} if splits else byte_level


def byte_level_json(pattern="Qwen 2", merges=(), added=(), model=None, tokens=LETTERS, **sections):
    sections = {"normalizer": None, "pre_tokenizer": pre_tokenizer(pattern), "decoder": DECODER} | sections
    return tokenizer_json(tokens, merges, added, {"unk_token": None} | (model or {}), **sections)


def boundary_merges():
    """Joins the last byte of any character to the first of any other, so that a misplaced split shows.

    A real vocabulary hides most such mistakes, as it has no merges for rare characters.
    """
    pairs = [(left, right) for left in LETTERS[:0xC0] for right in LETTERS[:0x80] + LETTERS[0xC2:0xF5]]
    random.Random(0).shuffle(pairs)
    return pairs
