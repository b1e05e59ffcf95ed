"""The kernel serves only what it implements exactly."""

import dataclasses
import json
import random
import sys

import pytest

import tokend.text.backends.kernel
from tests.text.backends.agreement.strings import awkward
from tests.text.backends.kernel.byte_level_files import (
    LETTERS,
    boundary_merges,
    byte_level_json,
    pre_tokenizer,
)
from tests.text.backends.kernel.comparisons import (
    BYTE_FALLBACK,
    BYTE_TOKENS,
    FUSE,
    REPLACE,
    RESTORE,
    STRIP,
    assert_same_ids,
    assert_same_text,
    decoders,
    encode,
    load,
    tokenizer_json,
)
from tests.tokenizer_files import edited_copy, model
from tokend.errors import StartupError
from tokend.text.backends.choice import choose_backend
from tokend.text.backends.interface import Unsupported, pack_ids, view_ids
from tokend.text.backends.kernel.backend import KernelBackend
from tokend.text.backends.kernel.config import read_config
from tokend.text.backends.kernel.patterns import PATTERNS
from tokend.text.backends.probe import check_agreement
from tokend.text.loading import load_model

METASPACE = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False}
GPT2 = pre_tokenizer("GPT-2")
SPLIT, BYTE_LEVEL = pre_tokenizer("Llama 3")["pretokenizers"]


def sequence(*steps):
    return {"pre_tokenizer": {"type": "Sequence", "pretokenizers": list(steps)}}


def backends(tokenizer):
    spec, library = load(tokenizer)
    return choose_backend(spec, library, "kernel")[0], library


@pytest.mark.parametrize(
    "name", ["demo", "mistral", "gemma4", "qwen3", "gptoss", "deepseek4", "gpt2", "smollm2"]
)
def test_the_family_gets_the_kernel(name):
    assert model(name).backend.name == "kernel"


def test_the_library_can_be_forced():
    spec, library = load(tokenizer_json())
    assert choose_backend(spec, library, "library") == (library, "--engine library was given")


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"normalizer": {"type": "NFC"}}, "the normalizer"),
        ({"normalizer": REPLACE | {"content": "_"}}, "the normalizer"),
        ({"normalizer": REPLACE | {"novel": 1}}, "the normalizer"),
        ({"normalizer": None}, "the pre-tokenizer"),
        ({"pre_tokenizer": METASPACE}, "the pre-tokenizer"),
        ({"normalizer": None, "pre_tokenizer": METASPACE | {"replacement": "_"}}, "the pre-tokenizer"),
        ({"pre_tokenizer": {"type": "Digits", "individual_digits": True}}, "the pre-tokenizer"),
        ({"decoder": None}, "the decoder"),
        ({"decoder": METASPACE}, "the decoder"),
        ({"decoder": decoders(RESTORE, BYTE_FALLBACK, STRIP)}, "the decoder"),
        ({"decoder": decoders(RESTORE, BYTE_FALLBACK, FUSE, STRIP | {"start": 2})}, "the decoder"),
        ({"model": {"novel": 1}}, "novel"),
        ({"model": {"ignore_merges": True}}, "ignore_merges"),
        ({"model": {"end_of_word_suffix": "</w>"}}, "end_of_word_suffix"),
        ({"model": {"unk_token": None}}, "neither byte fallback nor an unknown token"),
        ({"model": {"unk_token": "a"}}, "an ordinary character"),
        ({"model": {"vocab": {"<unk>": 0, "▁": 1, "a": 1}}}, "share an id"),
        ({"tokens": ["a"]}, "no token for a space"),
        ({"merges": [("a", "<unk>")]}, "the unknown token"),
        (
            {
                "tokens": ["▁", *BYTE_TOKENS],
                "merges": [("<0xC3>", "<0xA9>")],
                "model": {"byte_fallback": True},
            },
            "a byte token",
        ),
    ],
)
def test_anything_else_goes_to_the_library_with_a_reason(changes, reason):
    spec, library = load(tokenizer_json(**changes))
    backend, given = choose_backend(spec, library, "auto")
    assert backend is library
    assert reason in given
    with pytest.raises(StartupError, match=f"--engine kernel cannot serve.*{reason}"):
        choose_backend(spec, library, "kernel")


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"normalizer": {"type": "NFKC"}}, "the normalizer"),
        ({"pre_tokenizer": BYTE_LEVEL}, "the pre-tokenizer"),
        (sequence({"type": "Digits", "individual_digits": False}, GPT2), "the pre-tokenizer"),
        (sequence(SPLIT, GPT2), "the pre-tokenizer"),
        (sequence(SPLIT | {"behavior": "Removed"}, BYTE_LEVEL), "the pre-tokenizer"),
        (sequence(SPLIT | {"pattern": {"Regex": r"\w+"}}, BYTE_LEVEL), "the pre-tokenizer"),
        ({"model": {"novel": 1}}, "novel"),
        ({"tokens": LETTERS[1:], "model": {"unk_token": "<unk>"}}, "lacks a token for some byte"),
    ],
)
def test_other_byte_level_pipelines_go_to_the_library(changes, reason):
    spec, library = load(byte_level_json(**changes))
    backend, given = choose_backend(spec, library, "auto")
    assert backend is library
    assert reason in given


@pytest.mark.parametrize("pattern", [name for name, steps in PATTERNS.items() if len(steps) == 1])
def test_a_pattern_may_be_spelled_as_what_to_keep(pattern, old_library):
    split = PATTERNS[pattern][0] | {"behavior": "Removed", "invert": True}
    spec, library = load(byte_level_json(merges=boundary_merges(), **sequence(split, BYTE_LEVEL)))
    kernel, texts = choose_backend(spec, library, "kernel")[0], awkward(random.Random(0), 1000, [])
    assert_same_ids(kernel, old_library.load(spec), texts, flags=[(False, False)])


@pytest.mark.parametrize(
    ("name", "config"),
    [
        *((name, {}) for name in ("Cohere", "GPT2", "GPTNeoX", "Qwen2", "Qwen3_5", "Roberta")),
        *((name, {"add_prefix_space": True}) for name in ("GPT2", "GPTNeoX", "Roberta")),
    ],
)
def test_the_pipelines_that_transformers_rebuilds_get_the_kernel(name, config, tmp_path):
    (tmp_path / "tokenizer.json").write_text(json.dumps(byte_level_json("Llama 3", [("Ġ", "a")])))
    (tmp_path / "tokenizer_config.json").write_text(
        json.dumps(config | {"tokenizer_class": f"{name}Tokenizer"})
    )
    loaded = load_model(str(tmp_path))
    assert (loaded.tokenizer_class, loaded.backend.name) == (f"{name}Tokenizer", "kernel"), (
        loaded.backend_reason
    )


def test_the_probe_does_not_hold_the_kernel_to_what_engines_do_otherwise():
    kernel, _ = backends(byte_level_json(added=[("<r>", ["rstrip"]), ("\n", [])]))
    assert list(map(kernel.token, view_ids(encode(kernel, ["<r> \na"])[0]))) == ["<r>", "\n", "a"]


def test_a_missing_extension_is_the_reason(monkeypatch):
    monkeypatch.delattr(tokend.text.backends.kernel, "_native", raising=False)
    monkeypatch.setitem(sys.modules, "tokend.text.backends.kernel._native", None)
    spec, library = load(tokenizer_json())
    backend, reason = choose_backend(spec, library, "auto")
    assert backend is library
    assert "not built" in reason


@pytest.mark.parametrize(
    ("mistake", "found_in"),
    [
        ({"merges": b"[]"}, "ids of a probe text"),
        ({"prepend": "normalizer"}, "ids of a probe text"),
        ({"strip_spaces": 1}, "text of probe ids"),
        ({"vocab": '{"<unk>":0,"▁":1,"b":2,"a":3,"ab":4}'.encode()}, "spelling"),
        ({"vocab": '{"<unk>":0,"▁":1,"a":2,"b":3,"ab":5}'.encode()}, "size"),
    ],
)
def test_the_probe_catches_a_kernel_that_differs(mistake, found_in):
    spec, library = load(tokenizer_json(merges=[("a", "b")]))
    with pytest.raises(Unsupported, match=found_in):
        check_agreement(KernelBackend(dataclasses.replace(read_config(spec, library), **mistake)), library)


@pytest.mark.parametrize(
    "damage",
    [
        *(
            {"vocab": text}
            for text in (b"", b"[]", b'{"a":', b'{"a":-1}', b'{"a":4294967295}', b'{"\xff":0}')
        ),
        *({"vocab": text} for text in (b'{"a":99999999999}', b'{"a":0,"a":1}', rb'{"\ud800":0}', rb'{"\u12')),
        *(
            {"merges": text}
            for text in (b"", b'["ab"]', b'["a b c"]', b'[["a"]]', b'[["a","z"]]', b'["b a"]')
        ),
        {"byte_fallback": True},
    ],
)
def test_malformed_tables_are_refused(damage):
    config = read_config(*load(tokenizer_json(merges=[("a", "b")])))
    with pytest.raises(Unsupported):
        KernelBackend(dataclasses.replace(config, **damage))


def test_a_gap_in_the_ids_is_unknown():
    kernel, library = backends(tokenizer_json(model={"vocab": {"<unk>": 0, "▁": 1, "a": 5}}))
    assert (kernel.vocab_size, kernel.token(3)) == (6, None)
    assert_same_text(kernel, library, [pack_ids([5, i]) for i in range(8)])


def test_a_byte_token_may_be_absent_if_its_character_is_there():
    tokens = ["▁", "\t", "<0xc3>", "<0x+A>", "<0xZZ>", *(t for t in BYTE_TOKENS if t != "<0x09>")]
    kernel, library = backends(tokenizer_json(tokens, model={"byte_fallback": True}))
    assert_same_ids(kernel, library, ["a\té"])
    assert_same_text(kernel, library, [pack_ids([i, library.token_id("<0xA9>")]) for i in range(8)])


def test_a_token_listed_only_in_the_config_is_one_id(tmp_path):
    size = model("demo").backend.vocab_size
    config = {"added_tokens_decoder": {str(size): {"content": "<|late|>", "special": True}}}
    backend = load_model(str(edited_copy(tmp_path, config=config)), "kernel").backend
    assert encode(backend, ["<|late|>"]) == [pack_ids([size])]


@pytest.mark.parametrize("flags", [["lstrip", "rstrip"], ["single_word"]])
def test_spaces_and_word_characters_are_the_librarys(flags, old_library):
    codes = [*range(0xD800), *range(0xE000, 0x11000), *range(0x11000, sys.maxunicode, 61)]
    text = "".join(f"!{chr(code)}<t>!<t>{chr(code)}" for code in codes)
    spec, library = load(tokenizer_json(added=[("<t>", flags)]))
    kernel = choose_backend(spec, library, "kernel")[0]
    assert_same_ids(kernel, old_library.load(spec), [text], flags=[(False, False)])


def test_single_word_tokens_mean_the_same_in_long_text():
    kernel, library = backends(tokenizer_json(added=[("a", []), ("bb", ["single_word"])]))
    for backend in (kernel, library):
        assert encode(backend, ["abb" * 10_000]) == [encode(backend, ["abb"])[0] * 10_000]
