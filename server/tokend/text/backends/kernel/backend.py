"""The kernel behind the Backend interface."""

from collections.abc import Sequence

from tokend.errors import InvalidInput
from tokend.text.backends.interface import Unsupported, invalid_utf8, unknown_id
from tokend.text.backends.kernel.config import Config


class KernelBackend:
    name = "kernel"
    cost_per_byte = 1.0
    # Three encoders are kept, each with its cache.
    cache_bytes = 30 << 20

    def __init__(self, config: Config, **parameters: int) -> None:
        """`parameters` change speed and memory, never a result: see Parameters in server/kernel/config.h."""
        try:
            from tokend.text.backends.kernel import _native
        except ImportError:
            raise Unsupported(
                "the kernel was not built; install a C++20 compiler, then install tokend again"
            ) from None
        try:
            self._kernel = _native.Kernel(config, **parameters)
        except _native.Unsupported as error:
            raise Unsupported(str(error)) from None
        self.vocab_size = self._kernel.vocab_size
        # A text with no cut in it is held as symbols and as tokens. NFC may first triple its length.
        self._memory_per_byte = 45 if config.nfc else 18
        # Where a token ends inside a character, the text is copied to put U+FFFD there.
        self._memory_per_id = (
            3 * config.longest_token + 64 if config.pattern else 2 * config.longest_token + 16
        )

    def memory_to_encode(self, size: int) -> int:
        return self._memory_per_byte * size

    def memory_to_decode(self, id_count: int) -> int:
        return self._memory_per_id * id_count

    def encode(
        self,
        texts: Sequence[bytes],
        *,
        add_special_tokens: bool,
        split_special_tokens: bool,
        threads: int = 1,
    ) -> list[bytes | InvalidInput]:
        return self._kernel.encode(texts, add_special_tokens, split_special_tokens, threads, invalid_utf8)

    def decode(self, sequences: Sequence[bytes], *, skip_special_tokens: bool) -> list[bytes | InvalidInput]:
        return self._kernel.decode(sequences, skip_special_tokens, unknown_id)

    def token(self, token_id: int) -> str | None:
        return self._kernel.token(token_id)

    def drop_caches(self) -> None:
        self._kernel.drop_caches()
