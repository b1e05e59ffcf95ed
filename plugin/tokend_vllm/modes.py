"""Makes the choice of `--tokenizer-mode auto`, which vLLM skips when it is given the plugin's mode."""

import contextlib
from importlib.metadata import version
from typing import Any

from vllm.renderers.registry import RENDERER_REGISTRY
from vllm.tokenizers.registry import get_tokenizer, resolve_tokenizer_args, tokenizer_args_from_config
from vllm.transformers_utils.config import get_config

from tokend_vllm.log import log_once
from tokend_vllm.renderer import offloading

_VLLM_RELEASE = "0.36."
# The architectures that have a mode of their own in that release.
OWN_MODES = {
    "Alpamayo2Super": "alpamayo2_super",
    "DeepseekV32ForCausalLM": "deepseek_v32",
    "DeepseekV41ForCausalLM": "deepseek_v41",
    "DeepseekV4ForCausalLM": "deepseek_v4",
    "DeepseekV4ForConditionalGeneration": "deepseek_v4",
    "ErgoForCausalLM": "ergo",
    "HYV4VLForConditionalGeneration": "hy_v4",
    "Inkling2ForConditionalGeneration": "inkling",
    "Inkling2LoopForConditionalGeneration": "inkling",
    "InklingForCausalLM": "inkling",
    "InklingForConditionalGeneration": "inkling",
    "KimiK31ForConditionalGeneration": "kimi_k3",
    "KimiK3ForConditionalGeneration": "kimi_k3",
    "MoonshotKimiaForCausalLM": "kimi_audio",
    "Qwen4MoeForConditionalGeneration": "qwen4",
}
_OFFLOADED_MODES = ("hf", "deepseek_v32", "deepseek_v4", "deepseek_v41", "mistral")

if not version("vllm").startswith(_VLLM_RELEASE):
    raise RuntimeError(f"this tokend-vllm is for vLLM {_VLLM_RELEASE}x; use that, or drop --tokenizer-mode")


class StockTokenizer:
    """vLLM gives it no ModelConfig, so it reads the architecture from beside the tokenizer."""

    @staticmethod
    def from_pretrained(name: str, *arguments: Any, **settings: Any) -> Any:
        return get_tokenizer(name, *arguments, tokenizer_mode=_mode_of_files(name, settings), **settings)


def build_renderer(config: Any, tokenizer: Any) -> Any:
    model = config.model_config
    _, name, arguments, settings = tokenizer_args_from_config(model)
    mode = "terratorch" if model.model_impl == "terratorch" else _mode(model.architecture, name, settings)
    if mode == "ergo":
        raise ValueError(
            "vLLM sets up this model's sampling only in its own tokenizer mode; drop --tokenizer-mode tokend"
        )
    if tokenizer is not None and mode != _mode_of_files(name, settings):  # As with --hf-overrides.
        tokenizer = get_tokenizer(name, *arguments, tokenizer_mode=mode, **settings)
    if mode == "hf" and getattr(model.hf_text_config, "unlimited_ocr2", False):
        mode = "unlimited_ocr2"
    stock = RENDERER_REGISTRY.load_renderer_cls(mode)
    if tokenizer is None:
        log_once("Nothing goes to tokend: with --skip-tokenizer-init, vLLM tokenizes nothing")
    elif mode not in _OFFLOADED_MODES:
        log_once(f"Nothing goes to tokend: vLLM renders this model with its own code (the {mode} mode)")
    else:
        return offloading(stock)(config, tokenizer)
    return stock(config, tokenizer)


def _mode(architecture: str, name: str, settings: dict[str, Any]) -> str:
    mode = OWN_MODES.get(architecture, "auto")
    return str(resolve_tokenizer_args(name, tokenizer_mode=mode, **settings)[0])


def _mode_of_files(name: str, settings: dict[str, Any]) -> str:
    architectures = None
    with contextlib.suppress(ValueError, OSError):  # A tokenizer's folder need not have a config.
        source = {key: settings.get(key) for key in ("trust_remote_code", "revision", "code_revision")}
        architectures = get_config(name, **source).architectures
    return _mode(architectures[0] if architectures else "", name, settings)
