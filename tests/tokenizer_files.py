"""Where tests find tokenizers and real text. Whatever is not at hand skips its test."""

import functools
import json
import os
import shutil
from pathlib import Path

import pytest
import tokenizers

import tokend
from harness.corpora import read_corpus
from tokend.errors import StartupError
from tokend.text.loading import load_model
from tokend.text.loading.sources import read_files

DEMO = Path(tokend.__file__).parent / "demo"
HUB = {
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "gpt2": "openai-community/gpt2",
    "bert": "google-bert/bert-base-uncased",
    "t5": "google-t5/t5-small",
}
LOCAL = ["gemma4", "gemma3", "mistral", "qwen3", "gptoss"]
EVERY_FAMILY = ["demo", *LOCAL, *HUB]


def missing(reason):
    """CI sets TOKEND_TEST_REQUIRE_ALL once it has provided everything, so that nothing skips unseen."""
    (pytest.fail if os.environ.get("TOKEND_TEST_REQUIRE_ALL") else pytest.skip)(reason)


def provided(variable):
    """The path in an environment variable, such as TOKEND_TEST_REFERENCE_PYTHON."""
    return Path(os.environ.get(variable) or missing(f"{variable} is not set"))


def program(name):
    return shutil.which(name) or missing(f"{name} is not on PATH")


@functools.cache
def _hub_folder(repo):
    from huggingface_hub import snapshot_download

    try:
        read_files(repo)
    except StartupError:
        return None
    return Path(snapshot_download(repo, allow_patterns=["tokenizer.json"]))


def folder(name):
    if name == "demo":
        return DEMO
    if name in HUB:
        return _hub_folder(HUB[name]) or missing(f"the Hub is out of reach for {HUB[name]}")
    return provided("TOKEND_TEST_TOKENIZERS") / name


@functools.cache
def model(name, engine="auto"):
    return load_model(f"{name}={folder(name)}", engine)


@functools.cache
def reference(name):
    """The library itself, with nothing of tokend's in the way."""
    tokenizer = tokenizers.Tokenizer.from_file(folder(name) / "tokenizer.json")
    tokenizer.truncation = tokenizer.padding = None
    return tokenizer.compile()


def edited_copy(target, name="demo", tokenizer=None, config=None):
    """A copy of a model's folder, with top-level keys of its two JSON files replaced."""
    shutil.copytree(folder(name), target, dirs_exist_ok=True)
    for file, changes in (("tokenizer.json", tokenizer), ("tokenizer_config.json", config)):
        if changes:
            path = target / file
            path.write_text(json.dumps(json.loads(path.read_bytes()) | changes))
    return target


@functools.cache
def corpus(name):
    return read_corpus(name) or missing(f"the {name} corpus is not installed")
