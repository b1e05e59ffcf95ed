"""`split_special_tokens` in a tokenizer's config: no text becomes a special token, not even a chat's."""

from collections.abc import Sequence
from typing import Any, cast

from tokend.errors import InvalidInput
from tokend.text.backends.interface import Backend


class _AlwaysSplitting:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    def __getattr__(self, name: str) -> Any:
        return getattr(self._backend, name)

    def encode(self, texts: Sequence[bytes], **options: Any) -> list[bytes | InvalidInput]:
        return self._backend.encode(texts, **options | {"split_special_tokens": True})


def always_splitting(backend: Backend) -> Backend:
    return cast(Backend, _AlwaysSplitting(backend))
