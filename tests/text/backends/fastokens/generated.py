"""Byte-level tokenizers made for the tests, with each pattern that fastokens serves."""

import random

from tests.text.backends.kernel.engines import tokenizer_json
from tokend.text.backends.byte_level import bytes_to_token
from tokend.text.backends.fastokens.pipelines import pre_tokenizer

LETTERS = list(bytes_to_token(bytes(range(256))))
DECODER = {"type": "ByteLevel", "add_prefix_space": True, "trim_offsets": True, "use_regex": True}


def byte_level_json(family="Qwen 2", merges=(), added=(), model=None, tokens=LETTERS, **sections):
    sections = {"normalizer": None, "pre_tokenizer": pre_tokenizer(family), "decoder": DECODER} | sections
    return tokenizer_json(tokens, merges, added, {"unk_token": None} | (model or {}), **sections)


def boundary_merges():
    """Joins the last byte of any character to the first of any other, so that a misplaced split shows.

    A real vocabulary hides most such mistakes, as it has no merges for rare characters.
    """
    pairs = [(left, right) for left in LETTERS[:0xC0] for right in LETTERS[:0x80] + LETTERS[0xC2:0xF5]]
    random.Random(0).shuffle(pairs)
    return pairs
