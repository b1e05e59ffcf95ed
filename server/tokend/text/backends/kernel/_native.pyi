from collections.abc import Callable, Sequence

from tokend.errors import InvalidInput
from tokend.text.backends.kernel.config import Config

# 0 for portable code, 1 for AVX2 and 2 for AVX-512. Any `simd` up to this one runs here.
BEST_SIMD: int

def ids_to_json(ids: bytes | memoryview, simd: int = ...) -> bytes: ...

class Unsupported(Exception): ...

class Kernel:
    def __init__(
        self,
        config: Config,
        *,
        cache_bytes: int = ...,
        merge_window: int = ...,
        chunk_bytes: int = ...,
        simd: int = ...,
    ) -> None: ...
    @property
    def vocab_size(self) -> int: ...
    def encode(
        self,
        texts: Sequence[bytes],
        add_special_tokens: bool,
        split_special_tokens: bool,
        threads: int,
        invalid_utf8: Callable[[int], InvalidInput],
        /,
    ) -> list[bytes | InvalidInput]: ...
    def decode(
        self,
        sequences: Sequence[bytes],
        skip_special_tokens: bool,
        unknown_id: Callable[[int, int, int], InvalidInput],
        /,
    ) -> list[bytes | InvalidInput]: ...
    def token(self, token_id: int, /) -> str | None: ...
    def drop_caches(self) -> None: ...
