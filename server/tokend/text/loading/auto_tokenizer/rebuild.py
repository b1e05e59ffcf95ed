"""Compares the tokenizer that `AutoTokenizer` would build with a loaded model, or writes it out as a Spec."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count

import msgspec

from tokend.text.loading.auto_tokenizer.choice import GENERIC
from tokend.text.loading.auto_tokenizer.classes import CLASSES, MODEL_DEFAULTS, Components
from tokend.text.loading.auto_tokenizer.tokens import Tokens, read_tokens
from tokend.text.model import Model
from tokend.text.spec import CONFIG, STEP_KEYS, TOKEN_FLAGS, TOKENIZER, Json, Spec, steps_of

_SECTIONS = ("normalizer", "pre_tokenizer", "decoder")
_EXAMPLES = 5


class Unsupported(Exception):
    """tokend cannot tell what `transformers` makes of these files. The message says why."""


@dataclass(frozen=True)
class Rebuild:
    spec: Spec
    # None for the class that keeps the pipeline of tokenizer.json.
    components: Components | None
    tokens: Tokens

    @classmethod
    def plan(cls, spec: Spec, class_name: str) -> "Rebuild":
        if class_name != GENERIC and class_name not in CLASSES:
            raise Unsupported(f"transformers loads it with {class_name}, which tokend does not reproduce")
        if spec.config.get("split_special_tokens"):
            raise Unsupported(f"{CONFIG} sets split_special_tokens, which in tokend only a request can set")
        try:
            if class_name == GENERIC:
                return cls(spec, None, read_tokens(spec, class_name, {}))
            tokens = read_tokens(spec, class_name, CLASSES[class_name].defaults)
            normalizers = steps_of(spec.pipeline, "normalizer")
            precompiled = [step for step in normalizers if step.get("type") == "Precompiled"][:1]
            config = spec.config | tokens.by_role | {"precompiled": precompiled}
            components = CLASSES[class_name].build(config)
        except (AttributeError, KeyError, TypeError, ValueError):
            raise Unsupported(f"the tokens in the files beside {TOKENIZER} are malformed") from None
        if components.model["type"] != (actual := _model_type(spec)):
            raise Unsupported(f"transformers loads it with {class_name}, which is not for a {actual} model")
        if components.around and not all(
            token in tokens.added for side in components.around for token in side
        ):
            raise Unsupported(f"{CONFIG} leaves out a special token that {class_name} needs")
        return cls(spec, components, tokens)

    def differences(self, model: Model) -> Iterator[str]:
        """What `apply` would change in a model that was loaded without it."""
        if components := self.components:
            for section in _SECTIONS:
                ours, theirs = steps_of(model.pipeline, section), getattr(components, section)
                if [_effect(step, section) for step in ours] != [_effect(step, section) for step in theirs]:
                    yield f"the {section.replace('_', '-')}"
            if _options(model.pipeline["model"], components) != _options(components.model, components):
                yield f"the options of the {components.model['type']} model"
            around = tuple(
                list(map(model.backend.token, ids)) for ids in (model.prefix_ids, model.suffix_ids)
            )
            if components.around not in (None, around):
                yield "the post-processor"
        flags = {
            token.content: {flag: getattr(token, flag) for flag in TOKEN_FLAGS}
            for token in model.added_tokens
        }
        if added := _differing(flags, self.tokens.added):
            yield f"the added tokens {added}"
        if roles := _differing(model.special_tokens, self.tokens.by_role):
            yield f"the special tokens {roles}"

    def apply(self) -> Spec:
        ids = self._added_token_ids()
        added = [{"id": ids[text], "content": text, **flags} for text, flags in self.tokens.added.items()]
        sections: Json = self.spec.pipeline | {"added_tokens": sorted(added, key=lambda token: token["id"])}
        if components := self.components:
            sections |= {section: _sequence(getattr(components, section), section) for section in _SECTIONS}
            sections["model"] = MODEL_DEFAULTS[components.model["type"]] | components.model
            if components.around:
                sections["post_processor"] = _template(*components.around, ids)
        sections["model"] = sections["model"] | {"vocab": self.spec.vocab}
        if _model_type(self.spec) == "BPE":
            sections["model"]["merges"] = self.spec.merges
        return Spec.parse(self.spec.files | {TOKENIZER: msgspec.json.encode(sections)})

    def _added_token_ids(self) -> dict[str, int]:
        """As in `tokenizers`: a token's id in the vocabulary, or else the next after it."""
        vocab = msgspec.json.decode(self.spec.vocab)
        next_id = count(len(vocab))
        if isinstance(vocab, list):
            vocab = {piece: token_id for token_id, (piece, _) in enumerate(vocab)}
        return {text: vocab[text] if text in vocab else next(next_id) for text in self.tokens.added}


def _model_type(spec: Spec) -> str:
    """Older files do not state it."""
    model = spec.pipeline["model"]
    if "type" in model:
        return str(model["type"])
    return "Unigram" if "unk_id" in model else "WordPiece" if "max_input_chars_per_word" in model else "BPE"


def _effect(step: Json, section: str) -> Json:
    """A step with its defaults filled in, and without what changes neither ids nor text."""
    match step.get("type"):
        case "ByteLevel" if section == "decoder":
            return {"type": "ByteLevel"}
        case "ByteLevel":
            return {"use_regex": True} | step | {"trim_offsets": None}
        case "Metaspace":
            scheme = step.get("prepend_scheme", "always") if step.get("add_prefix_space", True) else "never"
            return {
                "replacement": step.get("replacement"),
                "scheme": scheme,
                "split": step.get("split", True),
            }
    return step


def _options(model: Json, components: Components) -> Json:
    defaults = MODEL_DEFAULTS[components.model["type"]]
    options = {key: model.get(key, default) or None for key, default in defaults.items()}
    # With byte fallback, nothing is unknown.
    return options | ({"unk_token": None, "fuse_unk": None} if options.get("byte_fallback") else {})


def _differing(ours: Json, theirs: Json) -> list[str]:
    return [key for key in ours | theirs if ours.get(key) != theirs.get(key)][:_EXAMPLES]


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
