"""Replays what the real vLLM's ModelConfig made of generated folders, and of each architecture."""

import json

from conformance.model_configs import folders, recorded
from tokend.text.loading.context_length import context_length
from tokend.text.loading.tokenizer_mode import (
    MODES_BY_ARCHITECTURE,
    MODES_BY_FILES,
    MODES_BY_FLAG,
    tokenizer_mode,
)
from tokend.text.spec import Spec


def read(folder):
    files = {"tokenizer.json": {"model": {}}, **folder}
    spec = Spec.parse({name: json.dumps(content).encode() for name, content in files.items()})
    return [context_length(spec), tokenizer_mode(spec, files) or "hf"]


def test_each_folder_has_vllms_context_length_and_mode():
    answered = [pair for pair in zip(folders(), recorded()["folders"], strict=True) if pair[1]]
    assert len(answered) > 300
    assert [(folder, theirs, read(folder)) for folder, theirs in answered if read(folder) != theirs] == []


def test_vllm_has_no_mode_that_the_table_lacks():
    assert {"hf", *MODES_BY_ARCHITECTURE.values(), *MODES_BY_FILES, *MODES_BY_FLAG} == set(
        recorded()["modes"]
    )


def test_each_architecture_has_vllms_mode():
    unanswered = recorded()["unanswered"]
    ours = {name: mode for name, mode in MODES_BY_ARCHITECTURE.items() if name not in unanswered}
    assert ours == recorded()["architectures"]
