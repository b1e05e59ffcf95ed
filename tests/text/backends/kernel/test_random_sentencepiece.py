"""Tiny alphabets make merges and added tokens overlap all the time, which is where a wrong cut shows."""

import os
import random

import pytest

from tests.text.backends.kernel.comparisons import (
    BYTE_FALLBACK,
    BYTE_TOKENS,
    FUSE,
    PREPEND,
    REPLACE,
    RESTORE,
    SIMD_LEVELS,
    STRIP,
    TINY,
    assert_same_ids,
    assert_same_text,
    decoders,
    load,
    tokenizer_json,
)
from tokend.text.backends.interface import pack_ids
from tokend.text.backends.kernel.backend import KernelBackend
from tokend.text.backends.kernel.config import read_config
from tokend.text.backends.probe import disputed_tokens

SEEDS = 250 if os.environ.get("TOKEND_TEST_STRINGS") else 25
# "é" and "\u08e9" share a slot in the table of cuts.
CHARACTERS = "abc<>_1\n\t\0é\u08e9\u3000語😀"
SPACINGS = {
    "replace": {"normalizer": REPLACE},
    "prepend": {"normalizer": {"type": "Sequence", "normalizers": [PREPEND, REPLACE]}},
} | {
    f"metaspace-{scheme}-{split}": {
        "normalizer": None,
        "pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": split},
    }
    for scheme in ("first", "always", "never")
    for split in (False, True)
}


def random_merges(rng, characters):
    tokens, merges = list(characters), []
    for _ in range(rng.choice([2, 8, 30, 80])):
        left, right = (rng.choice(rng.choice([characters, tokens])) for _ in range(2))
        if len(left + right) <= 8:
            tokens.append(left + right)
            merges.append((left, right))
    if rng.random() < 0.5:  # As a converted SentencePiece model does, list every split of every token.
        merges = [(t[:i], t[i:]) for t in tokens for i in range(len(t)) if {t[:i], t[i:]} <= set(tokens)]
    if rng.random() < 0.5:
        rng.shuffle(merges)
    if rng.random() < 0.4:  # As in Gemma, whose indentation can be cut off, or nearly so.
        runs = [("▁" * rng.randint(1, 3), "▁" * rng.randint(1, 2)) for _ in range(rng.randrange(5))]
        merges = [("▁", "▁"), *runs, *(m for m in merges if not m[1].endswith("▁") or rng.random() < 0.05)]
    return merges


def random_added_tokens(rng, alphabet):
    contents = ("".join(rng.choices(alphabet, k=rng.randint(1, 3))) for _ in range(rng.choice([0, 1, 2, 6])))
    flags = ("special", "normalized", "lstrip", "rstrip", "single_word")
    distinct = {content.replace(" ", "▁"): content for content in contents}
    return [(content, [flag for flag in flags if rng.random() < 0.25]) for content in distinct.values()]


def random_tokenizer(rng, alphabet, spacing):
    known = ["▁", *(character for character in alphabet if character != "▁" and rng.random() < 0.8)]
    byte_fallback = rng.random() < 0.6
    around = [[{"SpecialToken": {"id": "x", "type_id": 0}}] * rng.randrange(3) for _ in range(2)]
    single = [*around[0], {"Sequence": {"id": "A", "type_id": 0}}, *around[1]]
    return tokenizer_json(
        known + BYTE_TOKENS * byte_fallback,
        random_merges(rng, known),
        random_added_tokens(rng, alphabet),
        {"byte_fallback": byte_fallback, "fuse_unk": rng.random() < 0.5},
        decoder=decoders(RESTORE, *[BYTE_FALLBACK] * rng.randrange(2), *[FUSE, STRIP][: rng.randrange(3)]),
        post_processor={
            "type": "TemplateProcessing",
            "single": single,
            "pair": [*single, {"Sequence": {"id": "B", "type_id": 1}}],
            "special_tokens": {"x": {"id": "x", "ids": [0], "tokens": ["<unk>"]}},
        },
        **SPACINGS[spacing],
    )


def check_one(seed, spacing, oracle):
    rng = random.Random(f"{seed} {spacing}")
    alphabet = [" ", "▁", *rng.sample(CHARACTERS, rng.randint(1, 6))]
    spec, library = load(random_tokenizer(rng, alphabet, spacing))
    parts = [*alphabet, "  "] + [token.content for token in library.added_tokens]
    texts = ["".join(rng.choices(parts, k=size)) for size in [*range(12)] * 3 + [40, 40, 200, 5000]]
    texts += [rng.choice(parts) * 700 + rng.choice(parts)]
    ids = [*range(min(library.vocab_size, 8)), *(token.id for token in library.added_tokens)]
    sequences = [
        pack_ids(rng.choice(rng.choice([ids, range(library.vocab_size + 1)])) for _ in range(size))
        for size in range(20)
    ]
    config = read_config(spec, library)
    kernels = [KernelBackend(config, cache_bytes=1 << 16, simd=simd) for simd in SIMD_LEVELS]
    kernels.append(KernelBackend(config, **TINY))
    if oracle or not disputed_tokens(library.added_tokens):
        reference, flags = oracle.load(spec) if oracle else library, [(True, False), (False, True)]
        assert_same_ids(kernels, reference, texts, rng.choice([1, 1, 1, 3]), flags)
    assert_same_text(kernels[0], library, sequences)


@pytest.mark.parametrize("spacing", SPACINGS)
def test_kernel_answers_as_the_library(spacing, oracle):
    for seed in range(SEEDS * (4 if spacing == "replace" else 1)):
        check_one(seed, spacing, oracle)
