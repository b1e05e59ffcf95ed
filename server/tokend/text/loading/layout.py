"""Which of a model's files decide its ids."""

from collections.abc import Collection
from fnmatch import fnmatch
from pathlib import PurePosixPath

from tokend.text.spec import (
    ADDED_TOKENS,
    CONFIG,
    MISTRAL_PARAMS,
    MODEL_CONFIG,
    MODEL_CONFIGS,
    SPECIAL_TOKENS,
    TEKKEN,
    TOKENIZER,
)

CONVERT = "convert it with transformers: AutoTokenizer.from_pretrained(SOURCE).save_pretrained(FOLDER)"

_TEMPLATES = ("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja")
_MISTRAL_WEIGHTS = "consolidated*.safetensors"


def choose_tokenizer(names: Collection[str]) -> str:
    """Of a folder or a repository with these files."""
    is_certain = TOKENIZER not in names or _has(names, _MISTRAL_WEIGHTS)
    return TEKKEN if TEKKEN in names and is_certain and may_be_mistral_format(names) else TOKENIZER


def side_patterns(tokenizer: str) -> tuple[str, ...]:
    """The files that are read along with the tokenizer of this name."""
    if tokenizer == TEKKEN:
        return (MODEL_CONFIG, MISTRAL_PARAMS)
    return (CONFIG, ADDED_TOKENS, SPECIAL_TOKENS, *_TEMPLATES, *MODEL_CONFIGS)


def may_be_mistral_format(names: Collection[str]) -> bool:
    """vLLM wants Mistral's own weights too. A folder with no weights may be a copy of one with them."""
    return _has(names, TEKKEN, "tokenizer.model.v*") and (
        _has(names, _MISTRAL_WEIGHTS) or not _has(names, "*.safetensors", "*.bin")
    )


def _has(names: Collection[str], *patterns: str) -> bool:
    return any(fnmatch(PurePosixPath(name).name, pattern) for name in names for pattern in patterns)
