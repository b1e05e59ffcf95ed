"""Small random tokenizers, where odd merges and overlapping added tokens meet often."""

import os
import random

import pytest

from tests.text.backends.fastokens.generated import LETTERS, byte_level_json
from tests.text.backends.kernel.engines import assert_same_ids, load
from tokend.text.backends.byte_level import bytes_to_token
from tokend.text.backends.fastokens.engine import FastokensEngine
from tokend.text.backends.fastokens.pipelines import SPLITS
from tokend.text.backends.interface import Unsupported

SEEDS = 2000 if os.environ.get("TOKEND_TEST_STRINGS") else 80
CHARACTERS = [*"aaabbB1'  \n\n,<>", "é", "e\u0301", "\u0301", "語", "。", "\u3000", "я"]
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


def random_tokenizer(rng):
    contents = dict.fromkeys(
        "".join(rng.choices(CHARACTERS, k=rng.randint(1, 4))) for _ in range(rng.randrange(6))
    )
    # No merge makes these, and some are not even in the byte-level alphabet.
    words = ["".join(rng.choices(CHARACTERS, k=rng.randint(1, 2))) for _ in range(rng.randrange(20))]
    unreachable = [bytes_to_token(word.encode()) for word in words] + rng.choice(
        [[], [], words[:3], [*contents]]
    )
    flags = ("special", "normalized", "lstrip", "rstrip")
    return byte_level_json(
        rng.choice(list(SPLITS)),
        random_merges(rng),
        [(content, [flag for flag in flags if rng.random() < 0.3]) for content in contents],
        {"ignore_merges": rng.random() < 0.5},
        LETTERS + unreachable,
        normalizer=rng.choice([None, {"type": "NFC"}]),
        post_processor=rng.choice([None, AROUND]),
    )


@pytest.mark.parametrize("group", range(4))
def test_ids_are_the_librarys(group):
    served = 0
    for seed in range(group, SEEDS, 4):
        rng = random.Random(seed)
        spec, library = load(random_tokenizer(rng))
        try:
            backend = FastokensEngine(spec, library, piece_bytes=rng.choice([1, 999]), least_batch_bytes=0)
        except Unsupported:
            continue
        served += 1
        atoms = CHARACTERS + [token.content for token in library.added_tokens] * 2
        texts = ["".join(rng.choices(atoms, k=rng.randrange(12))) for _ in range(150)]
        texts += ["".join(rng.choices(rng.sample(atoms, 2), k=200)) for _ in range(10)]
        assert_same_ids(backend, library, texts)
    assert served > SEEDS / 12
