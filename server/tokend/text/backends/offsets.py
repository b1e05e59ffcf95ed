"""Where each token lies in its text, as `tokenizers` 0.23 reports it.

Backends give only ids. But the tokens of a Gemma-style or byte-level vocabulary spell their text, so
offsets are sums of lengths. Every call checks the spelling against the text, and refuses if they differ.
A token that holds part of a character spans the whole character.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokend.errors import InvalidInput
from tokend.text.backends.vocabulary import CHUNK_IDS, METASPACE, Vocabulary
from tokend.text.spec import Json, steps_of
from tokend.text.tasks import OffsetUnit

Indices = NDArray[np.integer[Any]]

_SLICE_BYTES = 1 << 20
_MAX_CHARACTER_BYTES = 4
_TRIMMED = "Ġ \t\n\v\f\r\x85\xa0\u1680\u2028\u2029\u202f\u205f\u3000" + "".join(
    map(chr, range(0x2000, 0x200B))
)
_MISMATCH = (
    "the tokens do not spell the text, because the tokenizer normalized it (with NFC, for "
    "example), dropped whitespace or met an unknown character"
)


class OffsetFinder:
    def __init__(self, vocabulary: Vocabulary, pipeline: Json) -> None:
        self._vocabulary = vocabulary
        self._trimmers = [step for step in steps_of(pipeline, "post_processor") if step.get("trim_offsets")]
        # Filled as ids turn up: all of Gemma's would take a second.
        self._bytes = np.empty(vocabulary.size, object)
        self._lengths = np.full(vocabulary.size, -1, np.int32)
        self._padding = np.zeros((vocabulary.size, 2), np.int32)
        self._is_added = np.zeros(vocabulary.size, np.bool_)
        self._is_added[list(vocabulary.added)] = True

    def find(self, text: bytes, packed_ids: memoryview, unit: OffsetUnit) -> Iterator[bytes]:
        """A packed start and end for each id of `text`, in chunks. Leave out the post-processor's ids."""
        if not self._vocabulary.is_lossless:
            raise _refusal("they exist only for Gemma-style and byte-level BPE tokenizers")
        cursor = _Cursor(text, self._vocabulary.has_metaspace, unit)
        all_ids = np.frombuffer(packed_ids, "<u4")
        for start in range(0, len(all_ids), CHUNK_IDS):
            ids = all_ids[start : start + CHUNK_IDS].astype(np.intp)
            self._fill_tables(ids)
            tokens, lengths = self._bytes[ids].tolist(), self._lengths[ids]
            if self._vocabulary.may_prepend:
                follows_added = start == 0 or bool(self._is_added[all_ids[start - 1]])
                self._remove_prepended_spaces(cursor, ids, follows_added, tokens, lengths)
            spans = cursor.advance(b"".join(tokens), lengths)
            for trimmer in self._trimmers:
                _trim(spans, self._padding[ids], keep_first_space=trimmer.get("add_prefix_space", True))
            yield cursor.in_units(spans).astype("<u4").tobytes()
        if cursor.position != len(cursor.text):
            raise _refusal(_MISMATCH)

    def _fill_tables(self, ids: Indices) -> None:
        for token_id in set(ids[self._lengths[ids] < 0].tolist()):
            data = self._bytes[token_id] = self._vocabulary.bytes_of(token_id)
            if self._trimmers:
                added = self._vocabulary.added.get(token_id)
                token = added.content if added else self._vocabulary.token(token_id)
                kept = len(token.lstrip(_TRIMMED)), len(token.rstrip(_TRIMMED))
                self._padding[token_id] = len(token) - kept[0], len(token) - kept[1]
            # Last, since it tells other threads that the rest is there.
            self._lengths[token_id] = len(data)

    def _remove_prepended_spaces(
        self, cursor: "_Cursor", ids: Indices, follows_added: bool, tokens: list[bytes], lengths: Indices
    ) -> None:
        """Some pipelines put a space before the text, and again after each added token."""
        is_added, always = self._is_added[ids], self._vocabulary.always_prepends
        if always and any(self._vocabulary.added[i].normalized for i in set(ids[is_added].tolist())):
            raise _refusal("the text has an added token that the tokenizer matches after normalizing")
        firsts = np.flatnonzero(~is_added & np.append(follows_added, is_added)[:-1])
        starts = (lengths.cumsum() - lengths)[firsts] + cursor.position
        removed = 0
        for index, start in zip(firsts.tolist(), starts.tolist(), strict=True):
            is_prepended = always or not cursor.text.startswith(b" ", start - removed)
            if is_prepended and tokens[index].startswith(b" "):
                tokens[index] = tokens[index][1:]
                lengths[index] -= 1
                removed += 1


class _Cursor:
    """Moves through a text a chunk of tokens at a time, counting its characters and the caller's units."""

    def __init__(self, original: bytes, has_metaspace: bool, unit: OffsetUnit) -> None:
        self._original, self._unit = original, unit
        # Spaces and metaspaces share tokens. Making both spaces moves bytes, but not characters.
        self.text = _with_spaces(original) if has_metaspace else original
        self.position = 0
        # Where the character at `position` starts: in the bytes of `text`, in characters and in units.
        self._byte = self._character = self._units = 0
        # The last chunk's first character, and the unit at which each of its characters starts.
        # With one unit for each character, the first stands for all.
        self._first = 0
        self._starts: Indices | int = 0

    def advance(self, data: bytes, lengths: Indices) -> Indices:
        """The spans, in characters, of the next tokens, whose text is `data`."""
        if not self.text.startswith(data, self.position):
            raise _refusal(_MISMATCH)
        ends = lengths.cumsum() + (self.position - self._byte)
        spans = np.empty((len(ends), 2), np.int64)
        spans[:, 0] = ends - lengths
        # A prepended space that is a token of its own spans the character after it.
        spans[:, 1] = np.maximum(ends, spans[:, 0] + 1)
        self.position += len(data)
        window = self.text[self._byte : self.position + _MAX_CHARACTER_BYTES]
        self._first, self._starts = self._character, self._unit_starts(window)
        passed = passed_bytes = self.position - self._byte
        if not window.isascii():
            # The added byte stands for the end of the text.
            begun = _begins_character(window + b"\0").cumsum(dtype=np.int32)
            spans[:, 0] = begun[spans[:, 0]] - 1
            spans[:, 1] = begun[spans[:, 1] - 1]
            passed = int(begun[passed_bytes]) - 1
            passed_bytes = int(begun.searchsorted(begun[passed_bytes]))
        self._byte += passed_bytes
        self._character += passed
        self._units = self._units + passed if isinstance(self._starts, int) else int(self._starts[passed])
        spans += self._first
        return spans

    def in_units(self, spans: Indices) -> Indices:
        """Converts the spans that `advance` last gave."""
        if isinstance(self._starts, int):
            return spans + (self._starts - self._first)
        return self._starts[spans - self._first]

    def _unit_starts(self, window: bytes) -> Indices | int:
        if self._unit == "bytes" and len(self.text) < len(self._original):
            window = self._original[self._units : self._units + len(window) * len(METASPACE)]
        if self._unit == "chars" or window.isascii():
            return self._units
        starts = np.flatnonzero(_begins_character(window + b"\0"))
        if self._unit == "utf16":
            # A character of four bytes is a surrogate pair.
            is_pair = np.frombuffer(window, np.uint8)[starts[:-1]] >= 0xF0
            starts = np.append(0, (is_pair + 1).cumsum())
        return starts + self._units


def _with_spaces(text: bytes) -> bytes:
    """In slices, since each call holds the GIL. A text with no metaspace is not copied."""
    cuts = [0]
    while cuts[-1] < len(text):
        end = cuts[-1] + _SLICE_BYTES
        across = text.find(METASPACE, end - 2, end + 2)
        cuts.append(end if across < 0 else across + len(METASPACE))
    if not any(text.find(METASPACE, start, end) >= 0 for start, end in pairwise(cuts)):
        return text
    return b"".join([text[start:end].replace(METASPACE, b" ") for start, end in pairwise(cuts)])


def _begins_character(text: bytes) -> NDArray[np.bool_]:
    # As signed bytes, UTF-8's continuation bytes are the ones below -64.
    return np.frombuffer(text, np.int8) >= -64


def _trim(spans: Indices, padding: Indices, keep_first_space: bool) -> None:
    """The post-processor's `trim_offsets`: spans leave out the spaces at either end of their token."""
    starts, ends, leading, trailing = spans[:, 0], spans[:, 1], padding[:, 0], padding[:, 1]
    if keep_first_space:
        leading = np.where((starts == 0) & (leading == 1), 0, leading)
    starts[:] = np.minimum(starts + leading, ends)
    ends[:] = np.where(ends >= trailing, np.maximum(ends - trailing, starts), ends)


def _refusal(reason: str) -> InvalidInput:
    return InvalidInput(f"offsets would not be exact: {reason}; ask again without offsets")
