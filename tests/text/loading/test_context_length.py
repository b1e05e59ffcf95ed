import json

import pytest

from tokend.text.loading.context_length import context_length
from tokend.text.spec import Spec

LLAMA = {"model_type": "llama", "max_position_embeddings": 4096}
ORIGINAL = {"original_max_position_embeddings": 1024}
LONG_ROPE = {"type": "longrope", "short_factor": [1] * 48, "long_factor": [1] * 48}
LINEAR = {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}
# config.json, and the length that vLLM 0.35 derived from it.
AS_IN_VLLM = [
    (LLAMA, 4096),
    ({"model_type": "gpt2", "n_positions": 1024}, 1024),
    (LLAMA | {"seq_length": 2048}, 2048),
    (LLAMA | {"model_max_length": 131072}, 131072),
    (LLAMA | LINEAR, 32768),
    (LLAMA | {"rope_scaling": {"type": "dynamic", "factor": 2.5}}, 10240),
    (LLAMA | {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4}}, 8192),
    (LLAMA | {"rope_scaling": {"rope_type": "yarn", "factor": 4.0, **ORIGINAL}}, 4096),
    (LLAMA | {"rope_scaling": None}, 4096),
    (LLAMA | {"model_type": "phi3", "rope_scaling": LONG_ROPE, **ORIGINAL}, 1024),
    ({"model_type": "llava", "max_position_embeddings": 512, "text_config": LLAMA | LINEAR}, 32768),
    ({"model_type": "gemma3", "text_config": {"max_position_embeddings": 131072, **LINEAR}}, 131072),
]


def length(config, model_config):
    files = {"tokenizer.json": {"model": {}}, "tokenizer_config.json": config, "config.json": model_config}
    return context_length(Spec.parse({name: json.dumps(content).encode() for name, content in files.items()}))


@pytest.mark.parametrize(("model_config", "expected"), AS_IN_VLLM)
def test_the_length_that_vllm_derives(model_config, expected):
    assert length({}, model_config) == expected


def test_the_tokenizers_config_comes_first_even_as_a_float():
    found = length({"model_max_length": 512.0}, LLAMA)
    assert (found, type(found)) == (512, int)


@pytest.mark.parametrize("none", [10**30, 1e30, float("inf"), float("nan"), None, True, 0, -1, "x", [], {}])
def test_what_is_no_length(none):
    assert length({"model_max_length": none}, LLAMA) == 4096
    assert length({}, {"max_position_embeddings": none, "rope_scaling": none, "text_config": none}) is None
