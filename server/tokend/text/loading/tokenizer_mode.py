"""Which models vLLM renders with its own code, and not with their chat template."""

from collections.abc import Collection
from fnmatch import filter as matching

from tokend.text.spec import Spec

# The architectures for which vLLM picks a tokenizer mode that does not just apply the chat template.
_TOKENIZER_MODES = {
    "Alpamayo2Super": "alpamayo2_super",
    "DeepseekV32ForCausalLM": "deepseek_v32",
    "DeepseekV4ForCausalLM": "deepseek_v4",
    "DeepseekV4ForConditionalGeneration": "deepseek_v4",
    "DeepseekV41ForCausalLM": "deepseek_v41",
    "HYV4VLForConditionalGeneration": "hy_v4",
    "InklingForCausalLM": "inkling",
    "InklingForConditionalGeneration": "inkling",
    "Inkling2ForConditionalGeneration": "inkling",
    "Inkling2LoopForConditionalGeneration": "inkling",
    "KimiK3ForConditionalGeneration": "kimi_k3",
    "KimiK31ForConditionalGeneration": "kimi_k3",
    "MoonshotKimiaForCausalLM": "kimi_audio",
}


def tokenizer_mode(spec: Spec, file_names: Collection[str]) -> str:
    architectures = spec.model_config.get("architectures")
    for architecture in architectures if isinstance(architectures, list) else ():
        if mode := _TOKENIZER_MODES.get(str(architecture)):
            return mode
    # vLLM also wants consolidated weights, but a folder for tokend seldom holds the weights.
    if "tekken.json" in file_names or matching(file_names, "tokenizer.model.v*"):
        return "mistral"
    return ""
