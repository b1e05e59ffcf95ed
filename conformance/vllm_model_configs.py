"""Runs in vLLM's environment, and writes down what its ModelConfig makes of each folder in a directory."""

import json
import sys
from importlib import import_module
from pathlib import Path
from typing import Any


def main(directory: Path) -> None:
    vllm, tokenizers = import_module("vllm"), import_module("vllm.tokenizers.registry")
    renderers = import_module("vllm.renderers.registry").RENDERER_REGISTRY.renderers
    architectures = sorted(vllm.ModelRegistry.get_supported_archs())
    # To inspect a model's class, vLLM starts a process, and for some it needs a GPU. Only the name decides
    # the mode, so each name is given a class that is already here.
    llama = import_module("vllm.model_executor.models.llama").LlamaForCausalLM
    bert = import_module("vllm.model_executor.models.bert").BertEmbeddingModel
    for name in architectures:
        vllm.ModelRegistry.register_model(name, bert if name == "BertModel" else llama)

    def read(folder: Path, **overrides: Any) -> tuple[int, str] | None:
        try:
            config = import_module("vllm.config").ModelConfig(str(folder), hf_overrides=overrides)
        except Exception:  # It refuses a config with whatever its class raises.
            return None
        mode = tokenizers.tokenizer_args_from_config(config)[0]
        return config.max_model_len, mode

    by_name = {name: read(directory / "plain", architectures=[name]) for name in architectures}
    answers = {
        "modes": sorted({*tokenizers.TokenizerRegistry.tokenizers, *renderers}),
        "architectures": {name: each and each[1] for name, each in by_name.items()},
        "folders": {folder.name: read(folder) for folder in directory.iterdir()},
    }
    (directory / "answers.json").write_text(json.dumps(answers))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
