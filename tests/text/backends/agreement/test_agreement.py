"""Each engine against `tokenizers` 1.0 and 0.23, both running.

CI takes a sample. `make agreement` sets TOKEND_TEST_STRINGS, and then takes every code point, the
whole corpora, and that many awkward strings in all.
"""

import copy
import json
import os
import pickle
import random
import re
import subprocess
from pathlib import Path

import pytest

from tests.text.backends.agreement.strings import CODE_POINTS, awkward, in_contexts
from tests.text.backends.fastokens.generated import boundary_merges, byte_level_json
from tests.text.backends.kernel.engines import encode
from tests.tokenizer_files import corpus, folder, provided
from tokend.text.backends.choice import choose_backend
from tokend.text.backends.fastokens.fences import NEW_IN_NFC, UNASSIGNED_KANA, character_class
from tokend.text.backends.fastokens.pipelines import SPLITS
from tokend.text.backends.interface import view_ids
from tokend.text.backends.library import LibraryBackend
from tokend.text.spec import TOKENIZER, Spec

STRINGS = int(os.environ.get("TOKEND_TEST_STRINGS", 0))
BATCH = 2000
REAL = {
    "gemma4": "kernel",
    "mistral": "kernel",
    "qwen3": "fastokens",
    "gptoss": "fastokens",
    "gpt2": "fastokens",
    # fastokens has no scanner for its pipeline.
    "smollm2": "library",
}
# The patterns of the real files come again, as these vocabularies show what theirs hide.
ENGINES = REAL | dict.fromkeys(SPLITS, "fastokens")
# Where docs/configuration.md says that 1.0 differs from 0.23. tokend follows 1.0 there.
NEW_NUMERALS = [(0x1246F, 0x1246F), (0x12475, 0x1247F), (0x12550, 0x12686)]
# Unassigned planes. SmolLM2 has no token for their lead bytes, and 0.23 merges what is left otherwise.
NO_LEAD_BYTE = [(0x40000, 0xBFFFF)]
OLD_LIBRARY_DIFFERS = {
    "DeepSeek V3": UNASSIGNED_KANA,
    "smollm2": NEW_NUMERALS + NO_LEAD_BYTE,
    **dict.fromkeys(["qwen3", "Qwen 2", "Qwen 3.5"], NEW_IN_NFC),
}


def generated_file(family):
    added = [("<|end|>", ["special"]), ("<tool>", []), ("<｜a▁b｜>", ["special", "normalized"])]
    added += [("<l>", ["lstrip"]), ("<r>", ["rstrip", "special"])]
    normalizer = {"type": "NFC"} if family.startswith("Qwen") else None
    options = {"ignore_merges": family in ("Llama 3", "o200k", "Tekken")}
    return json.dumps(byte_level_json(family, boundary_merges(), added, options, normalizer=normalizer))


class Comparison:
    def __init__(self, name, old_library):
        file = (folder(name) / TOKENIZER).read_text() if name in REAL else generated_file(name)
        self.name, self.old_library = name, old_library
        self._send(file)
        spec = Spec.parse({TOKENIZER: file.encode()})
        self.library = LibraryBackend(spec)
        self.backend, reason = choose_backend(spec, self.library, "auto")
        assert self.backend.name == ENGINES[name], reason
        self.backends = [self.backend]
        if self.backend.name == "fastokens":
            # The same tables, with a cut wherever one is allowed.
            cutting = copy.copy(self.backend)
            cutting._cutter = copy.copy(cutting._cutter)
            cutting._cutter.piece_bytes = 1
            self.backends.append(cutting)
        ranges = OLD_LIBRARY_DIFFERS.get(name)
        self.is_excused = re.compile(character_class(ranges) if ranges else "(?!)").search

    def check(self, texts, add=False, split=False, cut=False):
        self._send((texts, add, split))
        batch = [text.encode() for text in texts]
        expected = encode(self.library, batch, add, split)
        wrong = []
        for backend in self.backends[: 1 + cut]:
            wrong += self._differences("1.0", texts, encode(backend, batch, add, split), expected)
        old = self._differences("0.23", texts, expected, pickle.load(self.old_library.stdout))
        wrong += [difference for difference in old if not self.is_excused(difference[1])]
        assert not wrong, f"{len(wrong)} differ, {add=}, {split=}: {min(wrong, key=lambda w: len(w[1]))!a}"

    def _send(self, message):
        pickle.dump(message, self.old_library.stdin)
        self.old_library.stdin.flush()

    @staticmethod
    def _differences(version, texts, got, expected):
        return [
            (version, text, view_ids(ours).tolist(), view_ids(theirs).tolist())
            for text, ours, theirs in zip(texts, got, expected, strict=True)
            if ours != theirs
        ]


@pytest.fixture(scope="module", params=list(ENGINES))
def comparison(request):
    command = [provided("TOKEND_TEST_REFERENCE_PYTHON"), Path(__file__).with_name("old_library.py")]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as old_library:
        try:
            yield Comparison(request.param, old_library)
        finally:
            old_library.kill()


def test_awkward_strings(comparison):
    rng, added = random.Random(comparison.name), [token.content for token in comparison.library.added_tokens]
    batches = -(-STRINGS // (BATCH * len(ENGINES))) or 2
    for i in range(batches):
        comparison.check(awkward(rng, BATCH, added), add=i % 3 == 0, split=i % 4 == 1, cut=i % 5 == 0)
    print(f"\n{comparison.name} on {comparison.backend.name}: {batches * BATCH} strings agree")


def test_code_points(comparison):
    codes = CODE_POINTS if STRINGS else CODE_POINTS[:0x200] + CODE_POINTS[0x200:0x20000:211]
    for start in range(0, len(codes), BATCH):
        comparison.check(list(map(in_contexts, codes[start : start + BATCH])), cut=codes[start] < 0x10000)


@pytest.mark.parametrize("kind", ["prose", "code", "multilingual"])
def test_corpora(comparison, kind):
    text = corpus(kind) if STRINGS else corpus(kind)[-40_000:]
    for start in range(0, len(text), 300_000):
        comparison.check([text[start : start + 300_000]], cut=start == 0)
