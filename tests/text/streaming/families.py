"""Every real tokenizer family, and small tokenizers with the decoder chains that those lack."""

import functools
import json
import re
import tempfile
from pathlib import Path

from tests.tokenizer_files import EVERY_FAMILY, model
from tokend.text.backends.interface import pack_ids, view_ids
from tokend.text.loading import load_model
from tokend.text.streaming import Detokenizer


def chain(*decoders):
    return {"type": "Sequence", "decoders": list(decoders)}


def replace(old, new, kind="String"):
    return {"type": "Replace", "pattern": {kind: old}, "content": new}


def strip(start, stop=0):
    return {"type": "Strip", "content": " ", "start": start, "stop": stop}


def metaspace(scheme):
    return {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme}


def ctc(cleanup):
    return {"type": "CTC", "pad_token": "<pad>", "word_delimiter_token": "|", "cleanup": cleanup}


def wordpiece(cleanup):
    return {"type": "WordPiece", "prefix": "##", "cleanup": cleanup}


SPACES, FALLBACK, FUSE = replace("▁", " "), {"type": "ByteFallback"}, {"type": "Fuse"}
BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
SUFFIX = {"type": "BPEDecoder", "suffix": "</w>"}
CHAINS = {
    "no-decoder": None,
    "empty-chain": chain(),
    "strip-three": chain(SPACES, FALLBACK, FUSE, strip(3)),
    "strip-each-token": chain(SPACES, strip(2), FALLBACK),
    "replace-after-bytes": chain(FALLBACK, chain(SPACES, FUSE), strip(1)),
    "regex": chain(replace(r"^▁|(?<=\p{L})▁+", "$0_", "Regex"), replace("", "x"), FALLBACK, FUSE),
    "metaspace-first": metaspace("first"),
    "metaspace-never": metaspace("never"),
    "metaspace-then-bytes": chain(metaspace("always"), FALLBACK),
    "metaspace-after-fuse": chain(FUSE, metaspace("always")),
    "wordpiece-clean": wordpiece(True),
    "wordpiece-plain": wordpiece(False),
    "suffix": SUFFIX,
    "suffix-then-strip": chain(SUFFIX, SPACES, FUSE, strip(1)),
    "ctc-clean": ctc(True),
    "ctc-plain": ctc(False),
    "ctc-then-wordpiece": chain(ctc(True), wordpiece(True)),
    "byte-level": BYTE_LEVEL,
    "byte-level-then-strip": chain(BYTE_LEVEL, SPACES, strip(1)),
}
FAMILIES = [*EVERY_FAMILY, *CHAINS]

WORDS = [
    "a", "b", "▁b", "▁", "▁▁", "▁▁c▁d", "##x", "##", "x</w>", "</w>", "y</w>z</w>", "|", "<pad>", "a<pad>|",
    ".", "?", "!", ",", "n't", "'m", "'s", "'ve", "'re", "do not", "' ", "a ' b", " ", "Ġq", "Ġ", "â", "Ĥ",
    "¬", "Ġâ", "Ĥ¬a", "Ġ▁", "€", "\ufffd", "<0xe2>", "<0x+A>", "<0xZZ>",
]  # fmt: skip
# Content, special, normalized.
ADDED = [
    ("<s>", True, False), ("</s>", True, False), ("Ġé▁", False, False), ("Ġé", False, False),
    ("Up x", False, True), ("Sp x", True, True),
]  # fmt: skip


def small_model(decoder):
    vocab = [*WORDS, *(f"<0x{byte:02X}>" for byte in range(256))]
    flags = {"lstrip": False, "rstrip": False, "single_word": False}
    spec = {
        "version": "1.0",
        "added_tokens": [
            {"id": token_id, "content": content, "special": special, "normalized": normalized, **flags}
            for token_id, (content, special, normalized) in enumerate(ADDED, len(vocab))
        ],
        "normalizer": {"type": "Lowercase"},
        "decoder": decoder,
        "model": {
            "type": "BPE",
            "vocab": {token: token_id for token_id, token in enumerate(vocab)},
            "merges": [],
            "byte_fallback": True,
        },
    }
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "tokenizer.json").write_text(json.dumps(spec))
        Path(folder, "tokenizer_config.json").write_text('{"bos_token": "<s>"}')
        return load_model(f"small={folder}", "library")


class Family:
    def __init__(self, loaded):
        self.model = loaded
        self.detokenizer = Detokenizer(loaded)
        self.open = self.detokenizer.open
        self.has_fallback = "ByteFallback" in json.dumps(loaded.pipeline.get("decoder"))
        self._characters = [self.encode(text) for text in (" ", "  ", "\n", "é", "€", "𓀀", "▁", "ꙮ", "🫠")]
        self._added = [token.id for token in loaded.added_tokens]
        self._special = [token.id for token in loaded.added_tokens if token.special][:4]

    def encode(self, text):
        [ids] = self.model.backend.encode(
            [text.encode()], add_special_tokens=False, split_special_tokens=False
        )
        return list(view_ids(ids))

    def decode(self, ids, skip):
        return self.model.decode([pack_ids(ids)], skip)[0].decode()

    def random_ids(self, rng, broken=False):
        """Tokens of every kind. `broken` adds parts of characters, which random tokens can be as well."""
        size = self.model.backend.vocab_size
        ids = []
        for _ in range(rng.choice([1, 2, 3, 6, 14])):
            character = rng.choice(self._characters)
            cut = rng.randint(0, len(character))
            ids += rng.choice(
                [
                    [rng.randrange(size)],
                    [rng.randrange(len(WORDS))] * rng.choice([1, 1, 2]),
                    [rng.randrange(len(WORDS))],
                    [rng.choice(self._added)],
                    [rng.choice(self._special)] * rng.choice([1, 1, 9]),
                    character,
                    rng.choice([character[:cut], character[cut:]]) if broken else character,
                    [*character[:cut], rng.choice(self._special), *character[cut:]],
                ]
            )
        return [token_id for token_id in ids if self.model.backend.token(token_id) is not None]

    def has_bad_run(self, ids, skip):
        """Whether a run of byte tokens is not UTF-8: the one case in which a stream differs from Decode."""
        if not self.has_fallback:
            return False
        skipped = {token.id for token in self.model.added_tokens if token.special and skip}
        runs = [b""]
        for token_id in ids:
            if byte := re.fullmatch(r"<0x([+\da-fA-F]{2})>", self.model.backend.token(token_id)):
                runs[-1] += bytes([int(byte[1], 16)])
            elif token_id not in skipped:
                runs.append(b"")
        return any(run.decode(errors="ignore").encode() != run for run in runs)


@functools.cache
def family(name):
    return Family(small_model(CHAINS[name]) if name in CHAINS else model(name))


def chunks(rng, ids):
    cuts = sorted(rng.randint(0, len(ids)) for _ in range(rng.choice([0, 1, 3, 2 * len(ids)])))
    return [ids[start:end] for start, end in zip([0, *cuts], [*cuts, len(ids)], strict=True)]


def run(sequence, steps):
    return "".join(map(sequence.step, steps)) + sequence.finish()
