"""The kernel, in each instruction set, against a running `tokenizers` 0.23.

CI takes a sample. `make agreement` sets TOKEND_TEST_STRINGS, and then takes every code point, the
whole corpora, and that many awkward strings in all.
"""

import os
import random
import subprocess
import unicodedata
from pathlib import Path
from typing import NamedTuple

import pytest

from tests.text.backends.agreement.strings import CODE_POINTS, awkward, in_contexts
from tests.text.backends.kernel.byte_level_files import boundary_merges, byte_level_json
from tests.text.backends.kernel.comparisons import SIMD_LEVELS, TINY, assert_same_ids, load
from tests.tokenizer_files import corpus, folder, provided
from tokend.text.backends.choice import choose_backend
from tokend.text.backends.kernel.backend import KernelBackend
from tokend.text.backends.kernel.config import read_config
from tokend.text.backends.kernel.patterns import PATTERNS
from tokend.text.backends.library import LibraryBackend
from tokend.text.spec import TOKENIZER, Spec

STRINGS = int(os.environ.get("TOKEND_TEST_STRINGS", 0))
BATCH = 2000
REAL = ["gemma4", "mistral", "qwen3", "gptoss", "deepseek4", "gpt2", "smollm2"]
# The patterns of the real files come again, as these vocabularies show what theirs hide.
MODELS = [*REAL, *PATTERNS]


def generated_file(pattern):
    added = [("<|end|>", ["special"]), ("<tool>", []), ("<｜a▁b｜>", ["special", "normalized"])]
    added += [("<l>", ["lstrip"]), ("<r>", ["rstrip", "special"]), ("<w>", ["single_word"])]
    normalizer = {"type": "NFC"} if pattern.startswith("Qwen") else None
    options = {"ignore_merges": pattern in ("Llama 3", "o200k", "Tekken")}
    return byte_level_json(pattern, boundary_merges(), added, options, normalizer=normalizer)


class Comparison(NamedTuple):
    name: str
    added_tokens: list[str]
    # The last also cuts a text for its threads wherever it may.
    kernels: list[KernelBackend]
    reference: object

    def check(self, texts, add=False, split=False, tiny=False):
        kernels = self.kernels if tiny else self.kernels[:-1]
        assert_same_ids(kernels, self.reference, texts, threads=1 + tiny, flags=[(add, split)])


@pytest.fixture(scope="module", params=MODELS)
def comparison(request, old_library):
    if request.param in REAL:
        spec = Spec.parse({TOKENIZER: (folder(request.param) / TOKENIZER).read_bytes()})
        library = LibraryBackend(spec)
    else:
        spec, library = load(generated_file(request.param))
    old_library.load(spec)
    config = read_config(spec, library)
    kernels = [
        choose_backend(spec, library, "kernel")[0],
        *(KernelBackend(config, simd=simd) for simd in SIMD_LEVELS[:-1]),
        KernelBackend(config, **TINY),
    ]
    return Comparison(request.param, [token.content for token in library.added_tokens], kernels, old_library)


def test_awkward_strings(comparison):
    rng = random.Random(comparison.name)
    batches = -(-STRINGS // (BATCH * len(MODELS))) or 2
    for i in range(batches):
        texts = awkward(rng, BATCH, comparison.added_tokens)
        comparison.check(texts, add=i % 3 == 0, split=i % 4 == 1, tiny=i % 5 == 0)
    print(f"\n{comparison.name}: {batches * BATCH} strings agree")


def test_code_points(comparison):
    codes = CODE_POINTS if STRINGS else CODE_POINTS[:0x200] + CODE_POINTS[0x200:0x20000:211]
    for start in range(0, len(codes), BATCH):
        comparison.check(list(map(in_contexts, codes[start : start + BATCH])), tiny=start == 0)


@pytest.mark.parametrize("kind", ["prose", "code", "multilingual"])
def test_corpora(comparison, kind):
    text = corpus(kind) if STRINGS else corpus(kind)[-40_000:]
    for start in range(0, len(text), 300_000):
        comparison.check([text[start : start + 300_000]], tiny=start == 0)


def test_nfc(old_library):
    """Python's tables are newer than the library's, so they serve only to pick the characters."""
    spec, library = load(byte_level_json(normalizer={"type": "NFC"}))
    rng = random.Random(0)
    whole = [c for c in map(chr, CODE_POINTS[:0x30000]) if not unicodedata.is_normalized("NFD", c)]
    marks = [c for c in map(chr, CODE_POINTS[:0x30000]) if unicodedata.combining(c)]
    texts = [*whole, *(unicodedata.normalize("NFD", character) for character in whole)]
    for _ in range(STRINGS // 20 or 10_000):
        few = rng.choices(whole, k=1) + rng.choices(
            [c for c in rng.sample(whole, 40) if c < "가"] or "é", k=2
        )
        pool = [*few, *unicodedata.normalize("NFD", "".join(few)), *rng.sample(marks, 2)]
        texts.append("".join(rng.choices(pool, k=rng.randrange(2, 9))))
    texts.append("a" + "".join(rng.choices(marks, k=20_000)))
    kernel = KernelBackend(read_config(spec, library))
    assert_same_ids(kernel, old_library.load(spec), texts, flags=[(False, False)])


@pytest.mark.skipif(not STRINGS, reason="it takes 20 seconds, so it is left to `make agreement`")
def test_the_unicode_tables_are_current():
    script = Path(__file__).parents[4] / "scripts/generate_unicode.py"
    subprocess.run([provided("TOKEND_TEST_REFERENCE_PYTHON"), script, "--check"], check=True)
