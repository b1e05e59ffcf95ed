"""The parsed form of a model's files. It is large, and is dropped once the model has loaded."""

import json
from dataclasses import dataclass
from typing import Any

import msgspec

from tokend.errors import StartupError

Json = dict[str, Any]

TOKENIZER = "tokenizer.json"
TEKKEN = "tekken.json"
MISTRAL_PARAMS = "params.json"
CONFIG = "tokenizer_config.json"
ADDED_TOKENS = "added_tokens.json"
SPECIAL_TOKENS = "special_tokens_map.json"
MODEL_CONFIG = "config.json"
PREPROCESSOR_CONFIG = "preprocessor_config.json"
PROCESSOR_CONFIG = "processor_config.json"
MODEL_CONFIGS = (MODEL_CONFIG, PREPROCESSOR_CONFIG, PROCESSOR_CONFIG)

TOKEN_FLAGS = ("special", "normalized", "lstrip", "rstrip", "single_word")
# What a Sequence calls its steps, in each section.
STEP_KEYS = {
    "normalizer": "normalizers",
    "pre_tokenizer": "pretokenizers",
    "post_processor": "processors",
    "decoder": "decoders",
}


class AddedToken(msgspec.Struct, frozen=True, gc=False):
    id: int
    content: str
    special: bool = False
    normalized: bool = False
    lstrip: bool = False
    rstrip: bool = False
    single_word: bool = False


@dataclass(frozen=True)
class Tekken:
    """What Mistral's tekken.json says about chats."""

    version: str
    model_settings: Json | None


@dataclass(frozen=True)
class Spec:
    files: dict[str, bytes]
    # tokenizer.json without the vocabulary, the merges and the added tokens.
    pipeline: Json
    # Left as JSON text: as Python objects, Gemma's take a second and 250 MB.
    vocab: msgspec.Raw
    merges: msgspec.Raw
    added_tokens: list[Json]
    added_contents: frozenset[str]
    # tokenizer_config.json, config.json, preprocessor_config.json and processor_config.json; {} if absent.
    config: Json
    model_config: Json
    preprocessor_config: Json
    processor_config: Json

    @classmethod
    def parse(cls, files: dict[str, bytes]) -> "Spec":
        sections = parse_object(files[TOKENIZER], TOKENIZER, msgspec.Raw)
        if "model" not in sections:
            raise StartupError(f"{TOKENIZER} has no 'model' section; give the model's own {TOKENIZER}")
        model = parse_object(sections.pop("model"), f"the 'model' section of {TOKENIZER}", msgspec.Raw)
        vocab, merges = model.pop("vocab", msgspec.Raw(b"{}")), model.pop("merges", msgspec.Raw(b"[]"))
        pipeline: Json = _decode_values(sections) | {"model": _decode_values(model)}
        added = pipeline.pop("added_tokens", None) or []
        try:
            contents = frozenset(token["content"] for token in added)
        except (KeyError, TypeError):
            raise StartupError(
                f"added_tokens in {TOKENIZER} is not a list of tokens; export it again"
            ) from None
        names = (CONFIG, MODEL_CONFIG, PREPROCESSOR_CONFIG, PROCESSOR_CONFIG)
        configs = (_parse_config(files.get(name, b"{}"), name) for name in names)
        return cls(files, pipeline, vocab, merges, added, contents, *configs)

    @property
    def model_type(self) -> str:
        return str(self.model_config.get("model_type") or "")


def steps_of(pipeline: Json, section: str) -> list[Json]:
    """A section of the pipeline as a flat list."""

    def flatten(component: Json) -> list[Json]:
        if component.get("type") != "Sequence":
            return [component]
        return [step for inner in component[STEP_KEYS[section]] for step in flatten(inner)]

    return flatten(pipeline[section]) if pipeline.get(section) else []


def is_byte_level(pipeline: Json) -> bool:
    """The library keeps such a model's vocabulary as bytes, and joins them whatever the decoder says."""
    return bool(pipeline["model"].get("byte_level")) or any(
        step.get("type") == "ByteLevel" for step in steps_of(pipeline, "pre_tokenizer")
    )


def parse_object(content: bytes | msgspec.Raw, name: str, values: Any = Any) -> Json:
    try:
        return msgspec.json.decode(content, type=dict[str, values])
    except (ValueError, RecursionError) as error:
        raise _not_an_object(name, error) from None


def _parse_config(content: bytes, name: str) -> Json:
    """Python writes, and `transformers` reads, values such as Infinity that are not strictly JSON."""
    try:
        config = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise _not_an_object(name, error) from None
    if not isinstance(config, dict):
        raise _not_an_object(name, f"it holds a {type(config).__name__}")
    return config


def _not_an_object(name: str, reason: object) -> StartupError:
    return StartupError(f"{name} is not a valid JSON object ({reason}); download or save it again")


def _decode_values(raw: dict[str, msgspec.Raw]) -> Json:
    return parse_object(msgspec.json.encode(raw), TOKENIZER)
