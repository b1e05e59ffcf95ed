"""vLLM's own tokenizer and renderer, but for the one call that turns a prompt's text into ids.

So templates, length checks, images and detokenization all run vLLM's code.
"""

import os
from typing import Any

from jinja2.sandbox import ImmutableSandboxedEnvironment
from vllm.config import ModelConfig  # type: ignore[import-not-found]
from vllm.renderers import hf  # type: ignore[import-not-found]
from vllm.tokenizers.registry import get_tokenizer, resolve_tokenizer_args  # type: ignore[import-not-found]

from tokend_client.vllm_plugin.offloader import Offloader
from tokend_client.vllm_plugin.sandbox import cache_verdicts
from tokend_client.vllm_plugin.settings import Settings

# What decides a model's architecture, or whether its config is valid.
_MODEL_FIELDS = ["model", "tokenizer", "revision", "code_revision", "tokenizer_revision", "trust_remote_code"]
_MODEL_FIELDS += ["hf_token", "hf_config_path", "hf_overrides", "config_format", "model_impl", "runner"]
_MODEL_FIELDS += ["convert", "dtype", "max_model_len"]

cache_verdicts(ImmutableSandboxedEnvironment)


class StockTokenizer:
    """The hf mode loads a model in a way that the hf mode's class alone does not."""

    @staticmethod
    def from_pretrained(name: str, *arguments: Any, **settings: Any) -> Any:
        _require_hf_mode(resolve_tokenizer_args(name, tokenizer_mode="auto", **settings)[0])
        return get_tokenizer(name, *arguments, tokenizer_mode="hf", **settings)


class TokendRenderer(hf.HfRenderer):  # type: ignore[misc]
    def __init__(self, config: Any, tokenizer: Any) -> None:
        if not hasattr(hf, "tokenize_prompt") or not hasattr(self, "_wants_offsets"):
            raise RuntimeError(
                "the tokend plugin is for vLLM 0.36; use that, or drop --tokenizer-mode tokend"
            )
        if tokenizer is None:
            raise ValueError(
                "--tokenizer-mode tokend needs vLLM's own tokenizer too; drop --skip-tokenizer-init"
            )
        model, settings = config.model_config, Settings.read(os.environ)
        _require_hf_mode(_default_mode(model))
        super().__init__(config, tokenizer)
        self._offloader = Offloader(self.tokenizer, settings, [model.tokenizer, model.served_model_name])

    def _tokenize_prompt(self, prompt: Any, params: Any) -> Any:
        """vLLM's server runs this in its pool of threads."""
        return hf.tokenize_prompt(
            self._encode, prompt, params, want_offsets=self._wants_offsets(prompt, params)
        )

    def _encode(self, text: str, **arguments: Any) -> Any:
        """Stands in for the tokenizer, so it is vLLM that chooses the arguments and reads the result."""
        return self._offloader.encode(text, arguments) or self.tokenizer(text, **arguments)

    def shutdown(self) -> None:
        self._offloader.close()
        super().shutdown()


def _default_mode(model: Any) -> str:
    """vLLM picks a mode by architecture only while it builds a config whose mode is "auto"."""
    if getattr(model.hf_text_config, "unlimited_ocr2", False):
        return "unlimited_ocr2"
    return str(ModelConfig(**{name: getattr(model, name) for name in _MODEL_FIELDS}).tokenizer_mode)


def _require_hf_mode(mode: str) -> None:
    if mode not in ("auto", "hf"):
        raise ValueError(
            f"vLLM renders this model with its own code (the {mode} mode), so --tokenizer-mode tokend would "
            "change its ids; drop that flag"
        )
