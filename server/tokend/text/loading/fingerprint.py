"""The hashes that a client can pin. A server accepts either of a model's two."""

import hashlib
from collections.abc import Mapping, Sequence

from tokend.text.spec import MODEL_CONFIGS

_DIGITS = 32


def fingerprints(files: Mapping[str, bytes], settings: Sequence[str]) -> tuple[str, str]:
    """The hash of everything that can change an id, and the same without the model configs.

    Older servers know only the second, so its value must never change. `settings` holds the value of each
    flag that changes ids, where it is not the default.
    """
    tokenizer_files = {name: content for name, content in files.items() if name not in MODEL_CONFIGS}
    narrow = _extend(_hash_files(tokenizer_files), settings)
    configs = {name: content for name, content in files.items() if name in MODEL_CONFIGS}
    return _extend(narrow, [_hash_files(configs)] if configs else []), narrow


def _hash_files(files: Mapping[str, bytes]) -> str:
    digest = hashlib.sha256()
    for name, content in sorted(files.items()):
        digest.update(f"{name}\0{len(content)}\0".encode())
        digest.update(content)
    return digest.hexdigest()[:_DIGITS]


def _extend(fingerprint: str, values: Sequence[str]) -> str:
    for value in values:
        fingerprint = hashlib.sha256(f"{fingerprint}\0{value}".encode()).hexdigest()[:_DIGITS]
    return fingerprint
