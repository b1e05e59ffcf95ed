"""What a model's files ask for that `tokenizers` does not do. The ids stay the library's; the log warns."""

from collections.abc import Iterator
from typing import Any

from tokend.text.model import Model
from tokend.text.sources import ADDED_TOKENS, CONFIG, TOKENIZER
from tokend.text.spec import TOKEN_FLAGS, Spec, is_byte_level, parse_object, steps_of

_SAVE_AGAIN = f"{TOKENIZER} decides, so load the model with transformers and save it again"
_EXAMPLES = 5


def find_discrepancies(model: Model, spec: Spec) -> Iterator[str]:
    yield from _unheeded_switches(model, spec)
    added = {token.content: token for token in model.added_tokens}
    if absent := [token for token in _named_tokens(model, spec) if token and token not in added]:
        yield (
            f"transformers would add {_some(absent)} from the files beside {TOKENIZER}, "
            f"which does not list them as added tokens; {_SAVE_AGAIN}"
        )
    if otherwise_flagged := [
        token["content"]
        for token in (spec.config.get("added_tokens_decoder") or {}).values()
        if (ours := added.get(token["content"]))
        and any(token[flag] != getattr(ours, flag) for flag in TOKEN_FLAGS if flag in token)
    ]:
        yield f"{CONFIG} gives {_some(otherwise_flagged)} other flags than {TOKENIZER} does; {_SAVE_AGAIN}"
    decoders = [step.get("type") for step in steps_of(model.pipeline, "decoder")]
    if is_byte_level(model.pipeline) and (skipped := [k for k in decoders if k not in ("ByteLevel", "Fuse")]):
        yield f"tokenizers 1.0 skips the decoders {_some(skipped)} of a byte-level model; apply them yourself"


def _unheeded_switches(model: Model, spec: Spec) -> Iterator[str]:
    for role, added in (("bos_token", model.prefix_ids), ("eos_token", model.suffix_ids)):
        wanted = spec.config.get(f"add_{role}")
        is_added = model.special_ids[role] in added if role in model.special_ids else bool(added)
        if isinstance(wanted, bool) and wanted != is_added:
            yield (
                f"add_{role} is {str(wanted).lower()} in {CONFIG}, but the post-processor in {TOKENIZER} "
                f"{'adds' if is_added else 'does not add'} it; {TOKENIZER} decides"
            )


def _named_tokens(model: Model, spec: Spec) -> Iterator[str]:
    yield from model.special_tokens.values()
    for key in ("additional_special_tokens", "extra_special_tokens"):
        if isinstance(listed := spec.config.get(key), list):
            yield from (str(token.get("content") if isinstance(token, dict) else token) for token in listed)
    if "added_tokens_decoder" not in spec.config and ADDED_TOKENS in spec.files:
        yield from parse_object(spec.files[ADDED_TOKENS], ADDED_TOKENS)


def _some(items: list[Any]) -> list[Any]:
    return list(dict.fromkeys(items))[:_EXAMPLES]
