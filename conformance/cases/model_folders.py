"""Model folders that differ in what decides vLLM's context length and tokenizer mode."""

from random import Random

from conformance.cases.values import Json, chance, some, weighted

# Each file's JSON, by its name.
Folder = dict[str, Json]

PLAIN: Json = {"architectures": ["LlamaForCausalLM"], "model_type": "llama"}
_ARCHITECTURES = {
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "gemma": "GemmaForCausalLM",
    "gemma2": "Gemma2ForCausalLM",
    "gemma3_text": "Gemma3ForCausalLM",
    "phi3": "Phi3ForCausalLM",
    "gpt2": "GPT2LMHeadModel",
    "bloom": "BloomForCausalLM",
    "mamba": "MambaForCausalLM",
    "mamba2": "Mamba2ForCausalLM",
    "bert": "BertModel",
}
_WITHOUT_ROPE = ("gpt2", "bloom", "mamba", "mamba2", "bert")
_LENGTHS = [512, 1000, 4096, 40960, 131072]
_OTHER_KEYS = ["max_seq_len", "seq_length", "model_max_length", "max_sequence_length", "seq_len"]
_FILES = ["tekken.json", "tokenizer.model.v3", "tokenizer.model", "consolidated.safetensors"]


def model_folder(random: Random) -> Folder:
    kind = random.choice(list(_ARCHITECTURES))
    config = {"architectures": [_ARCHITECTURES[kind]], **_text_config(random, kind)}
    if kind in ("llama", "mistral", "gemma3_text") and chance(random, 0.4):
        config = _multimodal(random, _text_config(random, kind))
    tokenizer = some(random, 0.7, model_max_length=random.choice([*_LENGTHS, 10**30]))
    others: Folder = {name: {} for name in [*_FILES, "model.safetensors"] if chance(random, 0.2)}
    # With no weights at all, tokend cannot tell which of them the engine has.
    weights: Folder = {} if "consolidated.safetensors" in others else {"model.safetensors": {}}
    return {
        "config.json": config | {"dtype": "bfloat16"},
        "tokenizer_config.json": tokenizer,
        **others,
        **weights,
    }


def _text_config(random: Random, kind: str) -> Json:
    config: Json = {"model_type": kind}
    if kind in ("gpt2", "bert", "phi3") or chance(random, 0.8):
        config["n_positions" if kind == "gpt2" else "max_position_embeddings"] = random.choice(_LENGTHS)
    config |= {key: random.choice(_LENGTHS) for key in _OTHER_KEYS if chance(random, 0.07)}
    config |= some(random, 0.6 if kind == "bert" else 0.1, position_embedding_type="absolute")
    if kind == "phi3":
        factors = {"short_factor": [1] * 48, "long_factor": [1] * 48}
        rope = {"type": random.choice(["longrope", "su"]), **factors}
        return config | {"original_max_position_embeddings": 256} | some(random, 0.7, rope_scaling=rope)
    if kind not in _WITHOUT_ROPE and chance(random, 0.6):
        key = "rope_scaling" if kind == "gemma3_text" else random.choice(["rope_scaling", "rope_parameters"])
        config[key] = _rope(random)
    return config


def _rope(random: Random) -> Json:
    kind = weighted(random, {"linear": 3, "dynamic": 2, "yarn": 2, "llama3": 1, "proportional": 1})
    rope = {random.choice(["rope_type", "type"]): kind, "factor": random.choice([1.0, 2.5, 8.0])}
    if kind in ("yarn", "llama3"):
        rope["original_max_position_embeddings"] = 256
    return rope | ({"low_freq_factor": 1.0, "high_freq_factor": 4.0} if kind == "llama3" else {})


def _multimodal(random: Random, text: Json) -> Json:
    kind, name = ("gemma3", "Gemma3") if text["model_type"] == "gemma3_text" else ("llava", "Llava")
    outer = {"architectures": [f"{name}ForConditionalGeneration"], "model_type": kind, "text_config": text}
    outer |= some(random, 0.3, max_position_embeddings=random.choice(_LENGTHS))
    if chance(random, 0.15):
        thinker = {"text_config": {"max_position_embeddings": random.choice(_LENGTHS)}}
        return {
            "architectures": ["Qwen2_5OmniModel"],
            "model_type": "qwen2_5_omni",
            "thinker_config": thinker,
        }
    if chance(random, 0.15):
        language = {"max_position_embeddings": random.choice(_LENGTHS)}
        return {
            "architectures": ["BagelForConditionalGeneration"],
            "model_type": "bagel",
            "llm_config": language,
        }
    return outer
