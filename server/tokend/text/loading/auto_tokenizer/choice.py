"""Which tokenizer class `AutoTokenizer` picks for a model. Tests compare the tables with the real ones."""

from fnmatch import fnmatchcase

from tokend.text.spec import Spec, steps_of

# The class that takes tokenizer.json as it is.
GENERIC = "TokenizersBackend"

ALIASES = {
    "PreTrainedTokenizer": GENERIC,
    "PythonBackend": GENERIC,
    "BloomTokenizer": GENERIC,
    "BartTokenizer": "RobertaTokenizer",
    "MobileBertTokenizer": "BertTokenizer",
    "SqueezeBertTokenizer": "BertTokenizer",
}
_MODEL_TYPES = {
    GENERIC: """
        EvollaModel arctic aria beam bigbird_pegasus canary chatlm cohere_asr ernie4_5 ernie4_5_moe flex_olmo
        fuyu glm glm4 glm4_moe glm4_moe_lite glm4v glm4v_moe glm_image glmasr got_ocr2 gpt_bigcode
        gradium_phonon_tts granite granitemoe granitemoehybrid granitemoeshared h2ovl_chat hyperclovax
        hyperclovax_vlm internlm2 internlm3 iquestcoder jamba kimi_k25 kimi_linear kosmos-2 llava llava_next
        mimo_v2_flash minicpm3 minicpm_ocr minicpmv minicpmv4_6 minicpmv4_7 minimax_m2 ministral ministral3
        mistral mistral3 mistral_large4 mixtral modernbert modernbert-decoder molmo molmo2 nemo_speechlm
        nemotron nvfp4 nystromformer olmo2 olmo3 olmo_hybrid omniasr opencua openvla paddleocr_vl pegasus_x
        persimmon phi3 phi3_v phimoe pix2struct pixtral pocket_tts smolvlm stablelm step3_vl umt5 vipllava
        voxtral voxtral_realtime xlm-roberta-xl""",
    "BertTokenizer": """
        align bark bert blip bros chinese_clip convbert distilbert electra ernie flava git grounding-dino
        layoutlm megatron-bert mm-grounding-dino nezha nomic_bert qdqbert realm retribert squeezebert tvp vilt
        visual_bert""",
    "CohereTokenizer": "aya_vision cohere cohere2",
    "GemmaTokenizer": """
        diffusion_gemma gemma gemma2 gemma3 gemma3_text gemma3n gemma3n_text recurrent_gemma shieldgemma2
        t5gemma zaya""",
    "GPT2Tokenizer": """
        blip-2 codegen dbrx emu3 gpt2 gpt_neo gptj hyperclovax_vision_v2 instructblip instructblipvideo jais2
        opt phi starcoder2""",
    "GPTNeoXTokenizer": "falcon_mamba gpt_neox mamba mamba2 mpt olmo olmoe rwkv xlstm",
    "LlamaTokenizer": "idefics idefics2",
    "MPNetTokenizer": "mpnet",
    "Qwen2Tokenizer": """
        audioflamingo3 colqwen2 cosmos3_omni dots3_note fun_asr_nano hunyuan_vl internvl lighton_ocr
        llava_onevision1_5 moss_transcribe_diarize ovis2 qianfan_ocr qwen2 qwen2_5_omni qwen2_5_vl qwen2_audio
        qwen2_moe qwen2_vl qwen3 qwen3_asr qwen3_moe qwen3_next qwen3_omni_moe qwen3_vl qwen3_vl_moe
        vibevoice""",
    "Qwen3_5Tokenizer": """
        qwen3_5 qwen3_5_moe qwen3_5_moe_text qwen3_5_text qwen4 qwen4_exp qwen4_moe qwen4_moe_text
        qwen4_text""",
    "RobertaTokenizer": """
        bart bridgetower clap data2vec-text ibert lilt longformer mega mra roberta roberta-prelayernorm""",
    "Siglip2Tokenizer": "siglip2",
    "T5Tokenizer": "mt5 musicgen musicgen_melody switch_transformers t5",
    "XLMRobertaTokenizer": "gte jina_embeddings_v3 metaclip_2 trocr xlm-roberta xmod",
}
CLASS_OF_MODEL_TYPE = {kind: name for name, kinds in _MODEL_TYPES.items() for kind in kinds.split()}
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


def choose_class(spec: Spec, location: str) -> str:
    """The class's name, or a description of it where the files do not tell the name."""
    auto_map = spec.config.get("auto_map")
    if auto_map and (not isinstance(auto_map, dict) or auto_map.get("AutoTokenizer")):
        return "the model's own code"
    if any(fnmatchcase(location.partition("@")[0].lower(), pattern) for pattern in GENERIC_HUB_IDS):
        return GENERIC
    registered = CLASS_OF_MODEL_TYPE.get(spec.model_type)
    declared = spec.config.get("tokenizer_class") or spec.model_config.get("tokenizer_class")
    if registered and (not declared or registered == GENERIC or spec.model_type in OVERRIDING_MODEL_TYPES):
        return registered
    if not declared:
        return f"its class for the model type '{spec.model_type}'" if spec.model_type else GENERIC
    name = str(declared).removesuffix("Fast")
    steps = steps_of(spec.pipeline, "pre_tokenizer") + steps_of(spec.pipeline, "decoder")
    if name == "LlamaTokenizer" and any(step.get("type") == "ByteLevel" for step in steps):
        return GENERIC
    return ALIASES.get(name, name)
