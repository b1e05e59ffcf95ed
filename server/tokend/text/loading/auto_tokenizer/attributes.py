"""The attributes of a `transformers` tokenizer object, for clients that stand in for one."""

import contextlib

from tokend.text.loading.auto_tokenizer.class_choice import GENERIC
from tokend.text.loading.auto_tokenizer.tokens import read_tokens
from tokend.text.spec import Json, Spec, steps_of

# The config can set each of these, and a class the first two.
_DEFAULTS: Json = {
    "padding_side": "right",
    "model_input_names": ["input_ids", "attention_mask"],
    "truncation_side": "right",
    "model_max_length": None,
    "split_special_tokens": False,
    "sanitize_control_tokens": False,
    "clean_up_tokenization_spaces": False,
    "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output": False,
    "response_template": None,
}
_BY_CLASS: dict[str, Json] = {
    **{
        f"{name}Tokenizer": {"model_input_names": ["input_ids", "token_type_ids", "attention_mask"]}
        for name in ("Bert", "ConvBert")
    },
    "DebertaTokenizer": {"model_input_names": ["input_ids", "attention_mask", "token_type_ids"]},
    **{
        f"{name}Tokenizer": {"padding_side": "left"}
        for name in ("Cohere", "Ergo", "Gemma", "Llama", "Siglip2")
    },
}


def read_attributes(spec: Spec, class_name: str | None) -> Json:
    """With no class, those of `PreTrainedTokenizerFast`."""
    class_name = class_name or GENERIC
    attributes = _DEFAULTS | _BY_CLASS.get(class_name, {})
    for section in ("padding", "truncation"):
        if direction := (spec.pipeline.get(section) or {}).get("direction"):
            attributes[f"{section}_side"] = direction.lower()
    attributes |= {name: spec.config[name] for name in _DEFAULTS if spec.config.get(name) is not None}
    # Malformed tokens get this far only with --no-like-transformers.
    with contextlib.suppress(AttributeError, KeyError, TypeError, ValueError):
        tokens = read_tokens(spec, class_name)
        attributes |= {"special_tokens_map": tokens.by_role, "extra_special_tokens": tokens.extra}
    model = spec.pipeline["model"]
    pieces = [piece for step in steps_of(spec.pipeline, "post_processor") for piece in step.get("single", ())]
    return attributes | {
        "is_bpe": model["type"] == "BPE" if "type" in model else "dropout" in model,
        "has_token_types": any(part.get("type_id") for piece in pieces for part in piece.values()),
    }
