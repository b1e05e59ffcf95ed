"""fastokens behind the Engine interface. It only encodes, and the library takes whatever it should not."""

import importlib.metadata
import os
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice, pairwise
from typing import Any

import msgspec

from tokend.errors import InvalidInput
from tokend.text.backends.fastokens.cache_thread import CacheThread
from tokend.text.backends.fastokens.cuts import Cutter
from tokend.text.backends.fastokens.fences import Fence
from tokend.text.backends.fastokens.pipelines import family_of, is_normalizing, tokenizer_json
from tokend.text.backends.interface import ID_BYTES, Unsupported, pack_ids
from tokend.text.backends.library import LibraryBackend
from tokend.text.spec import Spec

# The fences were found for this version. Run `make agreement` before changing it.
_VERSION = "0.3.5"
# Its pool would spin, take cores that were not granted, and not survive a fork. The caches repeat ours.
_ENVIRONMENT = {"FASTOKENS_BPE_THREADS": "1", "FASTOKENS_INPUT_CACHE": "0", "FASTOKENS_SEGMENT_CACHE": "0"}
# A piece with no cut may be one word, which fastokens merges ten times slower than the library does.
_LONGEST_PIECE = 64 << 10
# How much is decoded, and copied out, under one hold of the GIL.
_ROUND_BYTES = 256 << 10

Ids = bytes | memoryview | InvalidInput


class FastokensEngine:
    name = "fastokens"
    cost_per_byte = 4.0

    def __init__(
        self,
        spec: Spec,
        library: LibraryBackend,
        *,
        piece_bytes: int = 16 << 10,
        least_batch_bytes: int = 4 << 10,
        ids_per_thread: int = 8 << 20,
    ) -> None:
        """The keywords change speed and memory, never a result."""
        self._tokenizer = _load(tokenizer_json(spec, library))
        self._library, self._least_batch_bytes = library, least_batch_bytes
        self.vocab_size, self.token, self.decode = library.vocab_size, library.token, library.decode
        self.memory_to_decode = library.memory_to_decode
        # Tables of 64 and 8 MiB, 32 MiB of long words, scratch space, and the ids of its misses.
        self.cache_bytes = library.cache_bytes + (120 << 20) + ids_per_thread * ID_BYTES
        self._prefix, self._suffix = map(pack_ids, library.ids_around_text)
        added = library.added_tokens
        normalized = [msgspec.structs.replace(token, content=library.token(token.id)) for token in added]
        self._cutter = Cutter([*added, *normalized], piece_bytes)
        self._fence = Fence(family_of(spec.pipeline), is_normalizing(spec.pipeline))
        self._thread = CacheThread(ids_per_thread)

    def memory_to_encode(self, size: int) -> int:
        """A text with no cut goes to the library whole."""
        return self._library.memory_to_encode(size)

    def encode(
        self,
        texts: Sequence[bytes],
        *,
        add_special_tokens: bool,
        split_special_tokens: bool,
        threads: int = 1,
    ) -> list[bytes | InvalidInput]:
        by_library = partial(
            self._library.encode,
            add_special_tokens=add_special_tokens,
            split_special_tokens=split_special_tokens,
        )
        # The library is done with a few words sooner than another thread could be woken.
        if sum(map(len, texts)) < self._least_batch_bytes:
            return by_library(texts)
        short = self._cutter.piece_bytes
        cut = [[text] if len(text) <= short else [*self._cutter.pieces(text)] for text in texts]
        encoded = (ids for pieces in _rounds(cut) for ids in self._encode_round(pieces, split_special_tokens))
        prefix, suffix = (self._prefix, self._suffix) if add_special_tokens else (b"", b"")
        results: list[bytes | InvalidInput] = []
        for text, pieces in zip(texts, cut, strict=True):
            parts: list[Any] = [prefix, *islice(encoded, len(pieces)), suffix]
            try:
                results.append(b"".join(parts))
            except TypeError:  # One is an error, whose position counts from the start of its piece.
                results += by_library([text])
        return results

    def drop_caches(self) -> None:
        self._thread.stop()

    def _encode_round(self, pieces: list[bytes], split_special_tokens: bool) -> list[Ids]:
        texts = list(map(self._unfenced_text, pieces))
        quick = [text for text in texts if text is not None]
        work = partial(self._tokenizer.encode_batch_flat, quick, False, split_special_tokens)
        by_library = partial(
            self._library.encode, add_special_tokens=False, split_special_tokens=split_special_tokens
        )
        if not quick or (flat := self._thread.run(work)) is None:
            return [*by_library(pieces)]
        ids, edges = memoryview(flat[0]).cast("I"), memoryview(flat[1]).cast("Q")
        results: list[Ids] = [ids[start:end] for start, end in pairwise(edges)]
        if len(quick) == len(pieces):
            return results
        from_fastokens = iter(results)
        from_library = iter(by_library([p for p, text in zip(pieces, texts, strict=True) if text is None]))
        return [next(from_library if text is None else from_fastokens) for text in texts]

    def _unfenced_text(self, piece: bytes) -> str | None:
        if len(piece) > _LONGEST_PIECE:
            return None
        try:
            text = piece.decode()
        except UnicodeDecodeError:
            return None
        return text if text.isascii() or not self._fence.stops(piece, text) else None


def _rounds(cut: list[list[bytes]]) -> Iterator[list[bytes]]:
    batch: list[bytes] = []
    size = 0
    for pieces in cut:
        for piece in pieces:
            if size >= _ROUND_BYTES:
                yield batch
                batch, size = [], 0
            batch.append(piece)
            size += len(piece)
    yield batch


def _load(tokenizer: str) -> Any:
    os.environ.update(_ENVIRONMENT)
    try:
        fastokens = importlib.import_module("fastokens")
    except ImportError:
        raise Unsupported(f"it is not installed; install fastokens=={_VERSION}") from None
    if (version := importlib.metadata.version("fastokens")) != _VERSION:
        raise Unsupported(f"version {version} is untested; install fastokens=={_VERSION}")
    try:
        return fastokens.Tokenizer.from_json_str(tokenizer)
    except ValueError as error:
        raise Unsupported(f"it cannot load the file ({str(error)[:100]})") from None
