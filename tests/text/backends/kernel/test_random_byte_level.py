"""Small random tokenizers, where odd merges and overlapping added tokens meet often."""

import os
import random
import unicodedata

import pytest

from tests.text.backends.kernel.byte_level_files import LETTERS, byte_level_json, pre_tokenizer
from tests.text.backends.kernel.comparisons import SIMD_LEVELS, TINY, assert_same_ids, assert_same_text, load
from tokend.text.backends.byte_level import bytes_to_token
from tokend.text.backends.interface import pack_ids
from tokend.text.backends.kernel.backend import KernelBackend
from tokend.text.backends.kernel.config import read_config
from tokend.text.backends.kernel.patterns import PATTERNS
from tokend.text.backends.probe import disputed_tokens

SEEDS = 250 if os.environ.get("TOKEND_TEST_STRINGS") else 12
CHARACTERS = [*"aaasB1'  \n\n\t/,<>", "é", "e\u0301", "\u0301", "語", "。", "\u3000", "я"]
AROUND = {"type": "RobertaProcessing", "sep": ["b", 99], "cls": ["a", 98]}


def random_merges(rng):
    """Learned from random text, in an order that training would not always give."""
    merges = []
    symbols = list(bytes_to_token("".join(rng.choices(CHARACTERS, k=150)).encode()))
    for _ in range(rng.randrange(80)):
        at = rng.randrange(len(symbols) - 1)
        merges.append((symbols[at], symbols[at + 1]))
        symbols[at : at + 2] = [symbols[at] + symbols[at + 1]]
    if rng.random() < 0.5:
        rng.shuffle(merges)
    return merges if rng.random() < 0.5 else list(dict.fromkeys(merges))


def random_tokenizer(rng, pattern, is_disputable):
    """`is_disputable` allows the vocabularies that `tokenizers` 1.0 and 0.23 read differently."""
    drawn = ("".join(rng.choices(CHARACTERS, k=rng.randint(1, 4))) for _ in range(rng.randrange(6)))
    contents = {unicodedata.normalize("NFC", content): content for content in drawn}.values()
    # No merge makes these, and some are not even in the byte-level alphabet.
    words = ["".join(rng.choices(CHARACTERS, k=rng.randint(1, 2))) for _ in range(rng.randrange(20))]
    tokens = LETTERS + [bytes_to_token(word.encode()) for word in words]
    if is_disputable and rng.random() < 0.5:
        tokens = [token for token in tokens + words[:3] if token not in rng.sample("ĉ,ã", 2)]
    flags = ("special", "normalized", "lstrip", "rstrip", "single_word")
    return byte_level_json(
        pattern,
        random_merges(rng),
        [(content, [flag for flag in flags if rng.random() < 0.25]) for content in contents],
        {"ignore_merges": rng.random() < 0.5},
        tokens,
        normalizer=rng.choice([None, {"type": "NFC"}]),
        pre_tokenizer=pre_tokenizer(pattern, add_prefix_space=pattern == "GPT-2" and rng.random() < 0.5),
        post_processor=rng.choice([None, AROUND]),
    )


@pytest.mark.parametrize("pattern", PATTERNS)
def test_kernel_answers_as_the_library(pattern, oracle):
    for seed in range(SEEDS):
        rng = random.Random(f"{seed} {pattern}")
        spec, library = load(random_tokenizer(rng, pattern, is_disputable=bool(oracle)))
        config = read_config(spec, library)
        kernels = [KernelBackend(config, cache_bytes=1 << 16, simd=simd) for simd in SIMD_LEVELS]
        kernels.append(KernelBackend(config, **TINY))
        atoms = CHARACTERS + [token.content for token in library.added_tokens] * 2
        texts = ["".join(rng.choices(atoms, k=rng.randrange(12))) for _ in range(150)]
        texts += ["".join(rng.choices(rng.sample(atoms, 2), k=200)) for _ in range(10)]
        # Longer than a block, with many cuts and with none.
        texts += ["".join(rng.choices(atoms, k=7000)), rng.choice(atoms).join(["a", *[""] * 9000, "b c"])]
        reference = oracle.load(spec) if oracle else library
        if oracle or not disputed_tokens(library.added_tokens):
            assert_same_ids(kernels, reference, texts, rng.choice([1, 1, 3]), [(True, False), (False, True)])
        # Added tokens are decoded as 1.0 decodes them, and only 1.0 is made to refuse an unknown id.
        added = [token.id for token in library.added_tokens]
        ids = [i for i in range(library.vocab_size) if i not in added]
        ids += [] if oracle else [*added * 20, library.vocab_size]
        assert_same_text(kernels[0], reference, [pack_ids(rng.choices(ids, k=n % 9)) for n in range(200)])
