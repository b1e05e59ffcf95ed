"""What an engine takes from a model's folder besides the tokenizer. None of it is in tokend's fingerprint."""

import hashlib
from fnmatch import fnmatchcase
from pathlib import Path

from tokend.errors import StartupError

GENERATION_CONFIG = "generation_config.json"
# vLLM's render fingerprint names each of these, with null for one that is absent.
_ALWAYS_LISTED = (
    "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "vocab.json",
    "merges.txt", "vocab.txt", "tokenizer.model", "spiece.model", "sentencepiece.bpe.model", "spm.model",
    "tekken.json", "tiktoken.model", "chat_template.jinja", "chat_template.json", "config.json",
    "params.json", "preprocessor_config.json", "video_preprocessor_config.json", "processor_config.json",
)  # fmt: skip
_HASHED = (
    *_ALWAYS_LISTED,
    "tokenizer.model.v[0-9]",
    "tokenizer.model.v[0-9][0-9]",
    "?*.tiktoken",
    "?*.jinja",
    "additional_chat_templates/*.jinja",
)
_PATTERNS = (*_HASHED, GENERATION_CONFIG)

FileHashes = dict[str, str | None]


def is_engine_file(name: str) -> bool:
    return any(fnmatchcase(name, each) and name.count("/") == each.count("/") for each in _PATTERNS)


def engine_files(folder: Path) -> list[Path]:
    return sorted({path for pattern in _PATTERNS for path in folder.glob(pattern) if path.is_file()})


def hash_files(tokenizer: Path) -> FileHashes:
    """Of the bytes as they are stored. `tokenizer` counts as tokenizer.json, whatever it is called."""
    folder = tokenizer.parent
    paths = {path.relative_to(folder).as_posix(): path for path in engine_files(folder)}
    paths.pop(GENERATION_CONFIG, None)
    if tokenizer.name not in paths:
        paths["tokenizer.json"] = tokenizer
    return dict.fromkeys(_ALWAYS_LISTED) | {name: _sha256(path) for name, path in paths.items()}


def _sha256(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}; check its permissions") from None
