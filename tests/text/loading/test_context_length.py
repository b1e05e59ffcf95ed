"""Odd configs. tests/conformance compares the usual ones with vLLM."""

import json

import pytest

from tokend.text.loading.context_length import context_length
from tokend.text.spec import Spec

LLAMA = {"model_type": "llama", "max_position_embeddings": 4096}


def length(config, model_config):
    files = {"tokenizer.json": {"model": {}}, "tokenizer_config.json": config, "config.json": model_config}
    return context_length(Spec.parse({name: json.dumps(content).encode() for name, content in files.items()}))


def test_the_tokenizers_config_counts_where_there_is_no_other():
    assert length({"model_max_length": 512}, LLAMA) == 4096
    assert length({"model_max_length": 512}, {"model_type": "unheard_of"}) is None
    found = length({"model_max_length": 512.0}, {})
    assert (found, type(found)) == (512, int)


@pytest.mark.parametrize("none", [10**30, 1e30, float("inf"), float("nan"), None, True, 0, -1, "x", [], {}])
def test_what_is_no_length(none):
    assert length({"model_max_length": none}, {}) is None
    assert length({}, {"max_position_embeddings": none, "rope_scaling": none, "text_config": none}) is None
