"""Which tokenizer class `AutoTokenizer` picks for a model. Tests compare the tables with the real ones."""

import re
from fnmatch import fnmatchcase
from importlib import resources

from tokend.text.spec import Spec, steps_of

# The class that takes tokenizer.json as it is.
GENERIC = "TokenizersBackend"

ALIASES = {
    "PreTrainedTokenizer": GENERIC,
    "PythonBackend": GENERIC,
    "BloomTokenizer": GENERIC,
    "BartTokenizer": "RobertaTokenizer",
    "LEDTokenizer": "RobertaTokenizer",
    "MvpTokenizer": "RobertaTokenizer",
    "LxmertTokenizer": "BertTokenizer",
    "MobileBertTokenizer": "BertTokenizer",
    "SqueezeBertTokenizer": "BertTokenizer",
}
# Every class of `transformers`, each with the model types that it is registered for.
_TABLE = resources.files(__package__).joinpath("model_types.txt").read_text()
MODEL_TYPES = {name: kinds.split() for name, kinds in re.findall(r"(\w+):(.*(?:\n .*)*)", _TABLE)}
CLASS_OF_MODEL_TYPE = {kind: name for name, kinds in MODEL_TYPES.items() for kind in kinds}
# vLLM does not ask AutoTokenizer for these.
GENERIC_IN_VLLM = ("internlm2", "step3_vl", "step3p7", "step5", "step5_vl", "unlimited-ocr", "unlimited_ocr")
# For these model types, as for those of GENERIC, the class that the files declare is ignored.
OVERRIDING_MODEL_TYPES = (
    "hyperclovax_vision_v2",
    "qwen2",
    "qwen3_5",
    "qwen3_5_moe",
    "qwen3_5_moe_text",
    "qwen4_exp",
    "siglip2",
)
GENERIC_HUB_IDS = (
    "allenai/dolma2-tokenizer",
    "deepseek-ai/deepseek-coder-*",
    "deepseek-ai/deepseek-r1-distill-llama-*",
    "google/umt5-small",
    "naver-clova-ix/donut-*",
    "salesforce/blip2-flan-t5-*",
    "salesforce/blip2-opt-*",
    "salesforce/instructblip-flan-t5-*",
    "stepfun-ai/step-3.7-*",
)


def choose_class(spec: Spec, location: str) -> str | None:
    """The class's name. None where the files name no known class, so `transformers` falls back on GENERIC."""
    auto_map = spec.config.get("auto_map")
    if spec.model_type in GENERIC_IN_VLLM:
        return GENERIC
    if auto_map and (not isinstance(auto_map, dict) or auto_map.get("AutoTokenizer")):
        return "the model's own code"
    if any(fnmatchcase(location.partition("@")[0].lower(), pattern) for pattern in GENERIC_HUB_IDS):
        return GENERIC
    registered = CLASS_OF_MODEL_TYPE.get(spec.model_type)
    declared = spec.config.get("tokenizer_class") or spec.model_config.get("tokenizer_class")
    if registered and (not declared or registered == GENERIC or spec.model_type in OVERRIDING_MODEL_TYPES):
        return ALIASES.get(registered, registered)
    if not declared:
        return None if spec.model_type else GENERIC
    name = str(declared).removesuffix("Fast")
    steps = steps_of(spec.pipeline, "pre_tokenizer") + steps_of(spec.pipeline, "decoder")
    if name == "LlamaTokenizer" and any(step.get("type") == "ByteLevel" for step in steps):
        return GENERIC
    return ALIASES.get(name, name if name in MODEL_TYPES else None)
