"""fastokens serves only the pipelines that it was proved on."""

import importlib.metadata
import sys

import pytest

from tests.text.backends.fastokens.generated import LETTERS, byte_level_json
from tests.text.backends.kernel.engines import load
from tokend.errors import StartupError
from tokend.text.backends.choice import choose_backend
from tokend.text.backends.fastokens.engine import FastokensEngine
from tokend.text.backends.fastokens.pipelines import pre_tokenizer
from tokend.text.backends.interface import Unsupported
from tokend.text.backends.probe import check_agreement

GPT2 = pre_tokenizer("GPT-2")
SPLIT, BYTE_LEVEL = pre_tokenizer("Llama 3")["pretokenizers"]


def sequence(*steps):
    return {"pre_tokenizer": {"type": "Sequence", "pretokenizers": list(steps)}}


def reason_for_the_library(tokenizer):
    spec, library = load(tokenizer)
    backend, reason = choose_backend(spec, library, "auto")
    assert backend is library
    return reason.partition("not fastokens: ")[2]


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"normalizer": {"type": "NFKC"}}, "the normalizer"),
        ({"pre_tokenizer": GPT2 | {"add_prefix_space": True}}, "the pre-tokenizer"),
        ({"pre_tokenizer": BYTE_LEVEL}, "the pre-tokenizer"),
        (sequence({"type": "Digits", "individual_digits": True}, GPT2), "the pre-tokenizer"),
        (sequence(SPLIT, GPT2), "the pre-tokenizer"),
        (sequence(SPLIT | {"behavior": "Removed"}, BYTE_LEVEL), "the pre-tokenizer"),
        (sequence(SPLIT | {"pattern": {"Regex": r"\w+"}}, BYTE_LEVEL), "the pre-tokenizer"),
        ({"model": {"novel": 1}}, "novel"),
        ({"tokens": LETTERS[1:]}, "lacks a token for some byte"),
        ({"tokens": [*LETTERS, " "]}, "not written in the byte-level alphabet"),
        ({"tokens": [*LETTERS, "語"], "model": {"ignore_merges": True}}, "not written in the byte-level"),
        ({"model": {"vocab": {letter: 2 * i for i, letter in enumerate(LETTERS)}}}, "cannot load the file"),
        ({"added": [("<w>", ["single_word"])]}, "single_word"),
        ({"added": [("<r>", ["rstrip"]), ("  ", [])]}, "rstrip"),
    ],
)
def test_anything_else_goes_to_the_library_with_a_reason(changes, reason):
    assert reason in reason_for_the_library(byte_level_json(**changes))
    with pytest.raises(StartupError, match=f"--engine fastokens cannot serve.*{reason}"):
        choose_backend(*load(byte_level_json(**changes)), "fastokens")


def test_a_file_shaped_like_deepseeks_is_served():
    bos = "<｜begin▁of▁sentence｜>"
    tokenizer = byte_level_json(
        "DeepSeek V3",
        tokens=[bos, *LETTERS],
        added=[(bos, ["special"]), ("<｜User｜>", ["normalized"])],
        normalizer={"type": "Sequence", "normalizers": []},
    )
    assert choose_backend(*load(tokenizer), "auto")[0].name == "fastokens"


def test_without_fastokens_the_library_serves(monkeypatch):
    monkeypatch.setitem(sys.modules, "fastokens", None)
    assert "not installed" in reason_for_the_library(byte_level_json())


def test_another_version_is_not_trusted(monkeypatch):
    monkeypatch.setattr(importlib.metadata, "version", lambda name: "0.4.0")
    assert "0.4.0 is untested" in reason_for_the_library(byte_level_json())


def test_the_probe_reaches_fastokens_itself():
    spec, _ = load(byte_level_json(merges=[("e", "l"), ("H", "e")]))
    _, library = load(byte_level_json(merges=[("H", "e"), ("e", "l")]))
    with pytest.raises(Unsupported, match="ids of a probe text"):
        check_agreement(FastokensEngine(spec, library), library)
