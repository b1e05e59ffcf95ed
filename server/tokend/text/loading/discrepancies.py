"""Warnings of where an engine may give other ids, or other text, than tokend does for the same files."""

from collections.abc import Collection, Iterator

from tokend.text.loading.auto_tokenizer import Rebuild
from tokend.text.model import Model
from tokend.text.spec import CONFIG, MODEL_CONFIGS, TOKENIZER, Spec, is_byte_level, steps_of

# `verify` looks for this in a model's warnings.
OTHER_RENDERER = "vLLM renders this model with its own code"


def find_discrepancies(model: Model, spec: Spec, file_names: Collection[str]) -> Iterator[str]:
    if mode := model.tokenizer_mode:
        yield (
            f"{OTHER_RENDERER} (--tokenizer-mode {mode}), where tokend applies the chat template, so the ids "
            "may differ; check them with tokend verify"
        )
    if absent := [name for name in MODEL_CONFIGS if name in file_names and name not in spec.files]:
        yield (
            f"the Hub cache lacks {', '.join(absent)}, so rendered requests may differ from an engine's; "
            "start once without HF_HUB_OFFLINE"
        )
    yield from _ignored_switches(model, spec)
    decoders = [step.get("type") for step in steps_of(model.pipeline, "decoder")]
    if is_byte_level(model.pipeline) and (skipped := [k for k in decoders if k not in ("ByteLevel", "Fuse")]):
        yield f"tokenizers 1.0 skips the decoders {skipped} of a byte-level model; apply them yourself"


def transformers_differences(model: Model, rebuild: Rebuild) -> Iterator[str]:
    if differences := list(rebuild.differences(model)):
        yield (
            f"transformers, which engines use, changes {', '.join(differences)} when it loads this model; "
            "--like-transformers does the same"
        )


def not_reproduced(reason: str) -> str:
    return (
        f"the ids follow {TOKENIZER}, with or without --like-transformers, and may differ from an engine's: "
        f"{reason}; check them with tokend verify"
    )


def _ignored_switches(model: Model, spec: Spec) -> Iterator[str]:
    for role, added in (("bos_token", model.prefix_ids), ("eos_token", model.suffix_ids)):
        wanted = spec.config.get(f"add_{role}")
        is_added = model.special_ids[role] in added if role in model.special_ids else bool(added)
        if isinstance(wanted, bool) and wanted != is_added:
            yield (
                f"add_{role} is {str(wanted).lower()} in {CONFIG}, but the post-processor in {TOKENIZER} "
                f"{'adds' if is_added else 'does not add'} it; {TOKENIZER} decides"
            )
