"""A model's context length: what the tokenizer's config states, or what vLLM derives from config.json."""

from typing import Any

from tokend.text.spec import Json, Spec

# `transformers` writes 1e30 for "no limit".
_LONGEST_REAL_CONTEXT = 1 << 31
_LENGTH_KEYS = (
    "max_position_embeddings",
    "n_positions",
    "max_seq_len",
    "seq_length",
    "max_target_positions",
    "max_sequence_length",
    "max_seq_length",
    "seq_len",
)
# With these kinds of RoPE scaling, the config states the scaled length.
_ALREADY_SCALED = ("su", "longrope", "llama3", "yarn", "deepseek_yarn", "deepseek_llama_scaling")


def context_length(spec: Spec) -> int | None:
    return _length(spec.config.get("model_max_length")) or _from_model_config(spec)


def _from_model_config(spec: Spec) -> int | None:
    config = _object(spec.model_config.get("text_config")) or spec.model_config
    stated = filter(None, (_length(config.get(key)) for key in _LENGTH_KEYS))
    length = _length(config.get("model_max_length")) or min(stated, default=None)
    if length is None:
        return None
    factor = 1.0
    for rope in _rope_parameters(config):
        kind = rope.get("rope_type") or rope.get("type")
        if kind in ("su", "longrope") and (short := _length(config.get("original_max_position_embeddings"))):
            return short
        if kind not in _ALREADY_SCALED and isinstance(rope.get("factor"), int | float):
            factor = rope["factor"]
    # Gemma 3 states the scaled length, although its scaling is linear.
    return length if "gemma3" in spec.model_type else _length(length * factor)


def _rope_parameters(config: Json) -> list[Json]:
    """One set, or one for each type of layer."""
    rope = _object(config.get("rope_scaling")) or _object(config.get("rope_parameters"))
    return [value for value in rope.values() if isinstance(value, dict)] or [rope]


def _object(value: Any) -> Json:
    return value if isinstance(value, dict) else {}


def _length(value: Any) -> int | None:
    return int(value) if type(value) in (int, float) and 1 <= value < _LONGEST_REAL_CONTEXT else None
