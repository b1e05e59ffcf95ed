"""What a backend does: text to ids and back, a batch at a time.

Text is UTF-8 `bytes`. Ids are `bytes` too, of little-endian uint32, which is also their form on the
wire; they never become Python ints on a hot path. A bad item gives an error in its place and does
not harm the rest of its batch. Backends release the GIL and may be called from several threads.
"""

import json
from array import array
from collections.abc import Iterable, Sequence
from typing import Protocol

from tokend.errors import InvalidInput

ID_BYTES = 4


class Unsupported(Exception):
    """A backend cannot serve this tokenizer exactly. The message says why."""


class Backend(Protocol):
    @property
    def name(self) -> str:
        """As `--engine` spells it. It is for people to read: code asks for a cost instead."""

    @property
    def vocab_size(self) -> int:
        """One more than the highest id, added tokens included."""

    @property
    def cost_per_byte(self) -> float:
        """The time that its hardest text takes, as a multiple of the kernel's."""

    @property
    def cache_bytes(self) -> int:
        """How much its caches can grow in one worker."""

    def memory_to_encode(self, size: int) -> int:
        """Peak bytes for the worst text of this size, the ids included. `make engine-memory` checks it."""

    def memory_to_decode(self, id_count: int) -> int:
        """Peak bytes for the worst ids, the text included."""

    def encode(
        self,
        texts: Sequence[bytes],
        *,
        add_special_tokens: bool,
        split_special_tokens: bool,
        threads: int = 1,
    ) -> list[bytes | InvalidInput]:
        """`threads` is how many cores the call may use, the caller's included."""

    def decode(
        self, sequences: Sequence[bytes], *, skip_special_tokens: bool
    ) -> list[bytes | InvalidInput]: ...

    def token(self, token_id: int) -> str | None:
        """The vocabulary's spelling of an id, or None if there is no such id."""


def pack_ids(ids: Iterable[int]) -> bytes:
    return array("I", ids).tobytes()


def view_ids(ids: bytes) -> memoryview:
    return memoryview(ids).cast("I")


def not_implemented(what: str, value: object) -> Unsupported:
    shown = json.dumps(value, ensure_ascii=False, separators=(",", ":"))
    return Unsupported(f"it does not implement {what} {shown[:80]}{'...' * (len(shown) > 80)}")


def invalid_utf8(position: int) -> InvalidInput:
    return InvalidInput(f"the text is not valid UTF-8 at byte {position}; send it encoded as UTF-8")


def unknown_id(token_id: int, position: int, vocab_size: int) -> InvalidInput:
    return InvalidInput(
        f"id {token_id} at position {position} is not in the vocabulary (ids 0 to {vocab_size - 1}); "
        "check that the ids come from this model"
    )
