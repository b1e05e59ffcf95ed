from collections.abc import Callable, Sequence

from tokend.errors import InvalidInput
from tokend.text.backends.kernel.config import Config

class Unsupported(Exception): ...

class Kernel:
    def __init__(
        self,
        config: Config,
        *,
        cache_bytes: int = ...,
        merge_window: int = ...,
        chunk_bytes: int = ...,
        vectorised: int = ...,
    ) -> None: ...
    @property
    def vocab_size(self) -> int: ...
    @property
    def vectorised(self) -> bool: ...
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
