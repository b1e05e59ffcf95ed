"""Which models vLLM renders with its own code, and not with their chat template."""

from collections.abc import Collection

from tokend.text.loading.context_length import text_config
from tokend.text.loading.layout import may_be_mistral_format
from tokend.text.spec import Spec

# The architectures for which vLLM picks a tokenizer mode that does not just apply the chat template.
MODES_BY_ARCHITECTURE = {
    "Alpamayo2Super": "alpamayo2_super",
    "DeepseekV32ForCausalLM": "deepseek_v32",
    "DeepseekV4ForCausalLM": "deepseek_v4",
    "DeepseekV4ForConditionalGeneration": "deepseek_v4",
    "DeepseekV41ForCausalLM": "deepseek_v41",
    "ErgoForCausalLM": "ergo",
    "HYV4VLForConditionalGeneration": "hy_v4",
    "InklingForCausalLM": "inkling",
    "InklingForConditionalGeneration": "inkling",
    "Inkling2ForConditionalGeneration": "inkling",
    "Inkling2LoopForConditionalGeneration": "inkling",
    "KimiK3ForConditionalGeneration": "kimi_k3",
    "KimiK31ForConditionalGeneration": "kimi_k3",
    "MoonshotKimiaForCausalLM": "kimi_audio",
    "Qwen4MoeForConditionalGeneration": "qwen4",
}
# vLLM picks these by a model's files.
MODES_BY_FILES = ("mistral", "unlimited_ocr2")
# And these only when its own flags ask for them.
MODES_BY_FLAG = ("cohere", "glm5_next", "terratorch")


def tokenizer_mode(spec: Spec, file_names: Collection[str]) -> str:
    architectures = spec.model_config.get("architectures")
    for architecture in architectures if isinstance(architectures, list) else ():
        if mode := MODES_BY_ARCHITECTURE.get(str(architecture)):
            return mode
    if may_be_mistral_format(file_names):
        return "mistral"
    return "unlimited_ocr2" if text_config(spec.model_config).get("unlimited_ocr2") else ""
