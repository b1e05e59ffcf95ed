"""The kernel serves only what it implements exactly."""

import dataclasses
import sys

import pytest

import tokend.text.backends.kernel
from tests.text.backends.kernel.engines import (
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
from tokend.text.backends.interface import Unsupported, pack_ids
from tokend.text.backends.kernel.backend import KernelBackend
from tokend.text.backends.kernel.config import read_config
from tokend.text.backends.probe import check_agreement
from tokend.text.loading import load_model

METASPACE = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False}


def backends(tokenizer):
    spec, library = load(tokenizer)
    return choose_backend(spec, library, "kernel")[0], library


@pytest.mark.parametrize("name", ["demo", "mistral", "gemma4"])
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
        ({"post_processor": {"type": "BertProcessing", "sep": ["a", 2], "cls": ["b", 3]}}, "post-processor"),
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
            {"vocab": json}
            for json in (b"", b"[]", b'{"a":', b'{"a":-1}', b'{"a":4294967295}', b'{"\xff":0}')
        ),
        *({"vocab": json} for json in (b'{"a":99999999999}', b'{"a":0,"a":1}', rb'{"\ud800":0}', rb'{"\u12')),
        *(
            {"merges": json}
            for json in (b"", b'["ab"]', b'["a b c"]', b'[["a"]]', b'[["a","z"]]', b'["b a"]')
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
def test_spaces_and_word_characters_are_the_librarys(flags):
    codes = [*range(0xD800), *range(0xE000, 0x11000), *range(0x11000, sys.maxunicode, 61)]
    text = "".join(f"!{chr(code)}<t>!<t>{chr(code)}" for code in codes)
    assert_same_ids(*backends(tokenizer_json(added=[("<t>", flags)])), [text], flags=[(False, False)])


def test_single_word_tokens_mean_the_same_in_long_text():
    kernel, library = backends(tokenizer_json(added=[("a", []), ("bb", ["single_word"])]))
    for backend in (kernel, library):
        assert encode(backend, ["abb" * 10_000]) == [encode(backend, ["abb"])[0] * 10_000]
