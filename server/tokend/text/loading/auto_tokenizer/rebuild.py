"""Writes the tokenizer that `AutoTokenizer` would build as a tokenizer.json."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count

import msgspec
from packaging.version import Version

from tokend.text.loading.auto_tokenizer.classes import CLASSES, MODEL_DEFAULTS
from tokend.text.loading.auto_tokenizer.tokens import flags_of, read_tokens
from tokend.text.spec import CONFIG, MODEL_CONFIG, STEP_KEYS, TOKENIZER, AddedToken, Json, Spec, steps_of

_SECTIONS = ("normalizer", "pre_tokenizer", "decoder")
_MISTRAL_TYPES = ("", "ministral", "mistral", "mistral3", "pixtral", "voxtral")
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_MISTRAL_REGEX = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


class NotReproduced(Exception):
    """tokend cannot tell what `transformers` makes of these files. The message says why."""


@dataclass(frozen=True)
class Rebuilt:
    spec: Spec
    special_tokens: dict[str, str]
    # The added tokens of the files as written, and whether the rebuild has the same and the same pipeline.
    written_tokens: tuple[AddedToken, ...]
    is_as_written: bool
    has_mistral_regex: bool


def rebuild(spec: Spec, class_name: str) -> Rebuilt:
    if class_name not in CLASSES:
        raise NotReproduced(f"transformers loads it with {class_name}, which tokend does not reproduce")
    try:
        tokens = read_tokens(spec, class_name)
        vocab = _vocabulary(spec)
        added, written = _numbered(tokens.added, vocab), _numbered(_written_flags(spec), vocab)
        pipeline = _pipeline(spec, class_name, tokens.by_role, {token.content: token.id for token in added})
        size = len(vocab) + sum(token.content not in vocab for token in added)
        if has_mistral_regex := _asks_for_mistral_regex(spec, size) and bool(pipeline.get("pre_tokenizer")):
            pipeline["pre_tokenizer"] = _with_mistral_regex(pipeline["pre_tokenizer"])
    except (AttributeError, KeyError, TypeError, ValueError):
        raise NotReproduced(f"{TOKENIZER} or a config beside it is malformed") from None
    model = (
        pipeline["model"]
        | {"vocab": spec.vocab}
        | ({"merges": spec.merges} if _model_type(spec) == "BPE" else {})
    )
    file = msgspec.json.encode(pipeline | {"added_tokens": added, "model": model})
    is_as_written = (added, pipeline) == (written, spec.pipeline)
    return Rebuilt(
        Spec.parse(spec.files | {TOKENIZER: file}), tokens.by_role, written, is_as_written, has_mistral_regex
    )


def _pipeline(spec: Spec, class_name: str, by_role: dict[str, str], ids: dict[str, int]) -> Json:
    tokenizer_class, pipeline = CLASSES[class_name], dict(spec.pipeline)
    if tokenizer_class.build:
        precompiled = [step for step in steps_of(pipeline, "normalizer") if step.get("type") == "Precompiled"]
        components = tokenizer_class.build(spec.config | by_role | {"precompiled": precompiled[:1]})
        if components.model["type"] != (actual := _model_type(spec)):
            raise NotReproduced(f"transformers loads it with {class_name}, which is not for a {actual} model")
        pipeline |= {section: _sequence(getattr(components, section), section) for section in _SECTIONS}
        pipeline["model"] = MODEL_DEFAULTS[actual] | components.model
    if tokenizer_class.around:
        before, after = ([by_role.get(role, "") for role in side] for side in tokenizer_class.around)
        if not ids.keys() >= {*before, *after}:
            raise NotReproduced(f"{CONFIG} leaves out a special token that {class_name} needs")
        pipeline["post_processor"] = _template(before, after, ids)
    return pipeline


def _vocabulary(spec: Spec) -> dict[str, int]:
    vocab = msgspec.json.decode(spec.vocab)
    return {piece: at for at, (piece, _) in enumerate(vocab)} if isinstance(vocab, list) else dict(vocab)


def _written_flags(spec: Spec) -> dict[str, Json]:
    """Those of tokenizer.json, and then those that only the config lists."""
    listed = sorted((spec.config.get("added_tokens_decoder") or {}).items(), key=lambda item: int(item[0]))
    flags: dict[str, Json] = {}
    for token in (*spec.added_tokens, *(token for _, token in listed)):
        flags.setdefault(token["content"], flags_of(token))
    return flags


def _numbered(flags: dict[str, Json], vocab: dict[str, int]) -> tuple[AddedToken, ...]:
    """As in `tokenizers`: a token's id in the vocabulary, or else the next after it."""
    next_id = count(len(vocab))
    tokens = [
        AddedToken(vocab[text] if text in vocab else next(next_id), text, **flags[text]) for text in flags
    ]
    return tuple(sorted(tokens, key=lambda token: token.id))


def _asks_for_mistral_regex(spec: Spec, vocab_size: int) -> bool:
    """The switch counts only for a large vocabulary of Mistral's that an older `transformers` saved."""
    is_mistral = MODEL_CONFIG in spec.files and spec.model_type in _MISTRAL_TYPES
    if not (spec.config.get("fix_mistral_regex") and vocab_size > 100_000 and is_mistral):
        return False
    return Version(spec.model_config.get("transformers_version") or "4") < Version("5")


def _with_mistral_regex(pre_tokenizer: Json) -> Json:
    split = {"type": "Split", "pattern": {"Regex": _MISTRAL_REGEX}, "behavior": "Isolated", "invert": False}
    rest = pre_tokenizer["pretokenizers"][1:] if pre_tokenizer["type"] == "Sequence" else [pre_tokenizer]
    if pre_tokenizer["type"] == "Metaspace":
        rest = [{"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": False}]
    return {"type": "Sequence", "pretokenizers": [split, *rest]}


def _model_type(spec: Spec) -> str:
    """Older files do not state it."""
    model = spec.pipeline["model"]
    if "type" in model:
        return str(model["type"])
    return "Unigram" if "unk_id" in model else "WordPiece" if "max_input_chars_per_word" in model else "BPE"


def _sequence(steps: list[Json], section: str) -> Json | None:
    if len(steps) > 1:
        return {"type": "Sequence", STEP_KEYS[section]: steps}
    return steps[0] if steps else None


def _template(before: Sequence[str], after: Sequence[str], ids: dict[str, int]) -> Json:
    def special(tokens: Sequence[str]) -> list[Json]:
        return [{"SpecialToken": {"id": token, "type_id": 0}} for token in tokens]

    single = [*special(before), {"Sequence": {"id": "A", "type_id": 0}}, *special(after)]
    return {
        "type": "TemplateProcessing",
        "single": single,
        # The format requires it, but tokend encodes no pairs.
        "pair": [*single, {"Sequence": {"id": "B", "type_id": 1}}],
        "special_tokens": {
            token: {"id": token, "ids": [ids[token]], "tokens": [token]} for token in (*before, *after)
        },
    }
