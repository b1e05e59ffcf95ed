"""A model's context length: what vLLM derives from config.json."""

from typing import Any

from tokend.text.spec import MISTRAL_PARAMS, Json, Spec, parse_object

# `transformers` writes 1e30 for "no limit".
_LONGEST_REAL_CONTEXT = 1 << 31
_LENGTH_KEYS = (
    "n_positions",
    "max_seq_len",
    "seq_length",
    "max_target_positions",
    "max_sequence_length",
    "max_seq_length",
    "seq_len",
)
# With these kinds of RoPE scaling, the config states the scaled length.
_ALREADY_SCALED = (
    "su",
    "longrope",
    "llama3",
    "yarn",
    "deepseek_yarn",
    "deepseek_llama_scaling",
    "proportional",
)
# By model type, for configs that leave the length to their class, as Gemma 3's do. Any other stays unknown.
_DEFAULT_LENGTHS = {
    "gemma": 8192,
    "gemma2": 8192,
    "gemma3": 131072,
    "gemma3_text": 131072,
    "llama": 2048,
    "mistral": 131072,
    "qwen2": 32768,
    "qwen3": 32768,
}
# These classes have no length at all, and vLLM then assumes one.
_WITHOUT_POSITIONS, _ASSUMED_LENGTH = ("bloom", "mamba", "mamba2"), 2048
_MISTRAL_LENGTH = 128_000


def context_length(spec: Spec) -> int | None:
    if MISTRAL_PARAMS in spec.files:
        return _mistral_length(parse_object(spec.files[MISTRAL_PARAMS], MISTRAL_PARAMS), spec)
    of_tokenizer = _length(spec.config.get("model_max_length"))
    if not spec.model_config:  # vLLM cannot run such a folder.
        return of_tokenizer
    config = text_config(spec.model_config)
    default = _DEFAULT_LENGTHS.get(str(config.get("model_type", spec.model_type)))
    stated = [config.get("max_position_embeddings", default), *map(config.get, _LENGTH_KEYS)]
    length = _length(config.get("model_max_length")) or min(filter(None, map(_length, stated)), default=None)
    if length is None and spec.model_type in _WITHOUT_POSITIONS:
        length = _ASSUMED_LENGTH
    # vLLM heeds the tokenizer only for an embedding model with absolute positions.
    if (
        of_tokenizer
        and spec.model_config.get("position_embedding_type") == "absolute"
        and not _generates(spec)
    ):
        length = min(length or of_tokenizer, of_tokenizer)
    return length and _scaled(length, config, spec.model_type)


def text_config(config: Json) -> Json:
    for key in ("thinker_config", "vlm_config", "llm_config", "text_config"):
        config = _object(config.get(key)) or config
    return config


def _mistral_length(params: Json, spec: Spec) -> int:
    """vLLM prefers Mistral's own config to config.json."""
    of_config = _length(text_config(spec.model_config).get("max_position_embeddings"))
    positions = _length(params.get("max_position_embeddings")) or of_config or _MISTRAL_LENGTH
    return min(positions, _length(params.get("max_seq_len")) or positions)


def _generates(spec: Spec) -> bool:
    names = str(spec.model_config.get("architectures"))
    return any(ending in names for ending in ("ForCausalLM", "ForConditionalGeneration", "LMHeadModel"))


def _scaled(length: int, config: Json, model_type: str) -> int | None:
    factor = 1.0
    for rope in _rope_parameters(config):
        kind = rope.get("rope_type") or rope.get("type")
        if kind in ("su", "longrope") and (short := _length(config.get("original_max_position_embeddings"))):
            return short
        if kind not in _ALREADY_SCALED and isinstance(rope.get("factor"), int | float):
            factor = rope["factor"]
    # Gemma 3 states the scaled length, although its scaling is linear.
    return length if "gemma3" in model_type else _length(length * factor)


def _rope_parameters(config: Json) -> list[Json]:
    """One set, or one for each type of layer."""
    rope = _object(config.get("rope_scaling")) or _object(config.get("rope_parameters"))
    return [value for value in rope.values() if isinstance(value, dict)] or [rope]


def _object(value: Any) -> Json:
    return value if isinstance(value, dict) else {}


def _length(value: Any) -> int | None:
    return int(value) if type(value) in (int, float) and 1 <= value < _LONGEST_REAL_CONTEXT else None
