"""Offsets against `tokenizers` 0.23, which lives in a venv of its own."""

import json
import random
import subprocess
from unittest import mock

import pytest

from tests.tokenizer_files import edited_copy, folder, model, provided
from tokend.errors import InvalidInput
from tokend.text.backends import offsets as offsets_module
from tokend.text.loading import load_model
from tokend.text.tasks import EncodeOptions

REFERENCE = """
import json, sys
from tokenizers import Tokenizer
path, texts = json.load(sys.stdin)
encodings = map(Tokenizer.from_file(path).encode, texts)
json.dump([(encoding.ids, encoding.offsets) for encoding in encodings], sys.stdout)
"""
WORDS = [
    *[
        "Hello",
        " world",
        "naïve",
        "日本語",
        "🙂",
        "𒀀",
        "ệ",
        "Ġ",
        "▁",
        "▁▁",
        "42",
        "it's",
        "> </",
        "<0x41>",
        "\0",
    ],
    *[
        " ",
        "  ",
        "\n",
        "\n\n",
        "\t",
        "\r\n",
        "\u00a0",
        "<b>",
        "<s>",
        "<bos>",
        "<|turn>",
        "<|im_end|>",
        "<|endoftext|>",
    ],
]
LENGTHS = {
    "chars": len,
    "bytes": lambda text: len(text.encode()),
    "utf16": lambda text: len(text.encode("utf-16-le")) // 2,
}
METASPACE = {"type": "Metaspace", "replacement": "▁", "split": False}
BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": True, "trim_offsets": True, "use_regex": True}
ROBERTA = {"type": "RobertaProcessing", "sep": ["<|endoftext|>", 50256], "cls": ["<|endoftext|>", 50256]}
VARIANTS = {
    "first": ("demo", {"normalizer": None, "pre_tokenizer": METASPACE | {"prepend_scheme": "first"}}),
    "always": ("demo", {"normalizer": None, "pre_tokenizer": METASPACE | {"prepend_scheme": "always"}}),
    "prefix space, trimmed": ("gpt2", {"pre_tokenizer": BYTE_LEVEL, "post_processor": BYTE_LEVEL}),
    "roberta": ("gpt2", {"post_processor": ROBERTA | {"trim_offsets": True, "add_prefix_space": False}}),
}


def spans(encoded):
    assert not isinstance(encoded, InvalidInput), encoded
    bounds = memoryview(encoded.offsets).cast("I")
    return list(zip(bounds[::2], bounds[1::2], strict=True))


def encode(loaded, text, **options):
    return loaded.encode([text.encode()], EncodeOptions(**options))[0]


def assert_offsets_match(loaded, location):
    rng = random.Random(0)
    texts = ["", *WORDS, *("".join(rng.choices(WORDS, k=rng.randrange(2, 10))) for _ in range(300))]
    job = json.dumps([str(location / "tokenizer.json"), texts]).encode()
    output = subprocess.check_output([provided("TOKEND_TEST_REFERENCE_PYTHON"), "-c", REFERENCE], input=job)
    for text, (ids, offsets) in zip(texts, json.loads(output), strict=True):
        assert memoryview(encode(loaded, text).ids).cast("I").tolist() == ids, text
        # Chunks of a few ids end inside characters, and beside added tokens and prepended spaces.
        for chunk_ids in (offsets_module.CHUNK_IDS, rng.randint(1, 4)):
            with mock.patch.multiple(offsets_module, CHUNK_IDS=chunk_ids, _SLICE_BYTES=chunk_ids + 2):
                for unit, length in LENGTHS.items():
                    expected = [tuple(length(text[:bound]) for bound in span) for span in offsets]
                    assert spans(encode(loaded, text, offsets=unit)) == expected, (text, unit, chunk_ids)


@pytest.mark.parametrize("name", ["demo", "gemma4", "gemma3", "mistral", "qwen3", "gptoss", "gpt2"])
def test_real_tokenizers(name):
    assert_offsets_match(load_model(str(folder(name)), like_transformers=False), folder(name))


@pytest.mark.parametrize("variant", VARIANTS)
def test_other_pipelines(variant, tmp_path):
    name, changes = VARIANTS[variant]
    edited_copy(tmp_path, name, tokenizer=changes)
    assert_offsets_match(load_model(str(tmp_path), like_transformers=False), tmp_path)


@pytest.mark.parametrize("side", ["left", "right"])
def test_offsets_follow_truncation(side):
    whole = spans(encode(model("demo"), "one naïve 🙂 two", offsets="bytes"))
    cut = spans(
        encode(model("demo"), "one naïve 🙂 two", offsets="bytes", max_tokens=4, truncation_side=side)
    )
    assert cut == (whole[:4] if side == "right" else whole[:1] + whole[-3:])


def test_offsets_without_special_tokens_and_with_split_ones():
    encoded = encode(
        model("demo"),
        "a<bos>",
        offsets="chars",
        add_special_tokens=False,
        split_special_tokens=True,
        return_tokens=True,
    )
    assert ["a<bos>"[start:end] for start, end in spans(encoded)] == encoded.tokens
    assert len(encoded.tokens) > 2


@pytest.mark.parametrize(
    ("name", "text", "reason"),
    [
        ("qwen3", "e\u0301", "normalized it"),
        ("bert", "a", "only for Gemma-style"),
        ("t5", "a", "only for Gemma-style"),
    ],
)
def test_inexact_offsets_are_refused(name, text, reason):
    error = encode(model(name), text, offsets="bytes")
    assert isinstance(error, InvalidInput)
    assert reason in str(error)


def test_an_unknown_character_fails_only_its_own_text(tmp_path):
    without_fallback = json.loads((folder("demo") / "tokenizer.json").read_bytes())["model"] | {
        "byte_fallback": False
    }
    loaded = load_model(str(edited_copy(tmp_path, tokenizer={"model": without_fallback})))
    good, bad = loaded.encode([b"a", "𒀀".encode()], EncodeOptions(offsets="chars"))
    assert spans(good) == [(0, 0), (0, 1)]
    assert "unknown character" in str(bad)
