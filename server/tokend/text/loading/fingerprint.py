"""The hash that a client can pin. Callers keep it, so for the same files and settings it never changes."""

import hashlib
from collections.abc import Mapping, Sequence

from tokend.text.spec import MODEL_CONFIGS

_DIGITS = 32


def fingerprint(files: Mapping[str, bytes], settings: Sequence[str]) -> str:
    """`settings` holds the value of each flag that changes a result, where it is not the default."""
    configs = {name: content for name, content in files.items() if name in MODEL_CONFIGS}
    result = _hash_files({name: content for name, content in files.items() if name not in configs})
    for value in [*settings, _hash_files(configs)] if configs else settings:
        result = hashlib.sha256(f"{result}\0{value}".encode()).hexdigest()[:_DIGITS]
    return result


def _hash_files(files: Mapping[str, bytes]) -> str:
    digest = hashlib.sha256()
    for name, content in sorted(files.items()):
        digest.update(f"{name}\0{len(content)}\0".encode())
        digest.update(content)
    return digest.hexdigest()[:_DIGITS]
