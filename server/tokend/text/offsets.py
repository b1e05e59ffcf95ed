"""Where each token lies in its text, as `tokenizers` 0.23 reports it.

Engines give only ids. But the tokens of a Gemma-style or byte-level vocabulary spell their text, so
offsets are sums of lengths. Every call checks the spelling against the text, and refuses if they differ.
A token that holds part of a character spans the whole character.
"""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokend.errors import InvalidInput
from tokend.text.engine import Engine
from tokend.text.spec import AddedToken, Json, steps_of
from tokend.text.tasks import OffsetUnit

Indices = NDArray[np.integer[Any]]

_SPACE_MARK = "▁".encode()
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
# Byte-level vocabularies write printable bytes as themselves, and the rest from U+0100 up.
_UNPRINTABLE = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
_TO_LATIN1 = {0x100 + index: byte for index, byte in enumerate(_UNPRINTABLE)}
_TRIMMED = "Ġ \t\n\v\f\r\x85\xa0\u1680\u2028\u2029\u202f\u205f\u3000" + "".join(
    map(chr, range(0x2000, 0x200B))
)


class OffsetFinder:
    def __init__(self, engine: Engine, pipeline: Json, added_tokens: Sequence[AddedToken]) -> None:
        self._engine = engine
        self._added = {token.id: token for token in added_tokens}
        steps = [*steps_of(pipeline, "normalizer"), *steps_of(pipeline, "pre_tokenizer")]
        kinds = {step.get("type") for step in steps}
        model = pipeline["model"]
        self._byte_level = "ByteLevel" in kinds
        self._byte_fallback = bool(model.get("byte_fallback"))
        marks_spaces = any("▁" in (step.get("content"), step.get("replacement")) for step in steps)
        # Old files name no type.
        is_bpe = model["type"] == "BPE" if "type" in model else "dropout" in model
        self._supported = (
            is_bpe
            and not (model.get("continuing_subword_prefix") or model.get("end_of_word_suffix"))
            and self._byte_level != marks_spaces
        )
        self._always_prepends = "Prepend" in kinds
        self._may_prepend = self._always_prepends or any(map(_prepends_if_absent, steps))
        self._trimmers = [step for step in steps_of(pipeline, "post_processor") if step.get("trim_offsets")]
        # Filled as ids turn up: spelling all of Gemma's would take a second.
        self._spellings = np.empty(engine.vocab_size, object)
        self._lengths = np.full(engine.vocab_size, -1, np.int32)
        self._padding = np.zeros((engine.vocab_size, 2), np.int32)
        self._is_added = np.zeros(engine.vocab_size, np.bool_)
        self._is_added[list(self._added)] = True

    def find(self, text: bytes, packed_ids: bytes, unit: OffsetUnit) -> bytes:
        """A start and an end for each id of `text`. The post-processor's ids must be left out."""
        if not self._supported:
            raise _refusal("they exist only for Gemma-style and byte-level BPE tokenizers")
        ids = np.frombuffer(packed_ids, "<u4").astype(np.intp)
        self._learn(ids)
        # Spaces and their marks share tokens. Making both spaces moves bytes, but not characters.
        plain = text if self._byte_level else text.replace(_SPACE_MARK, b" ")
        spellings, lengths = self._spellings[ids].tolist(), self._lengths[ids]
        if self._may_prepend:
            self._remove_prepended_spaces(plain, ids, spellings, lengths)
        if b"".join(spellings) != plain:
            raise _refusal(
                "the tokens do not spell the text, because the tokenizer normalized it (with NFC, for "
                "example), dropped whitespace or met an unknown character"
            )
        spans = np.empty((len(ids), 2), np.int64)
        ends = lengths.cumsum()
        spans[:, 0] = ends - lengths
        # A prepended space that is a token of its own spans the character after it.
        spans[:, 1] = np.maximum(ends, spans[:, 0] + 1)
        if not plain.isascii():
            characters_begun = _begins_character(plain).cumsum(dtype=np.int32)
            spans[:, 0] = characters_begun[spans[:, 0]] - 1
            spans[:, 1] = characters_begun[spans[:, 1] - 1]
        for trimmer in self._trimmers:
            _trim(spans, self._padding[ids], keep_first_space=trimmer.get("add_prefix_space", True))
        if unit == "bytes" and not text.isascii():
            spans = np.append(np.flatnonzero(_begins_character(text)), len(text))[spans]
        return spans.astype("<u4").tobytes()

    def _learn(self, ids: Indices) -> None:
        for token_id in set(ids[self._lengths[ids] < 0].tolist()):
            added = self._added.get(token_id)
            token = added.content if added else self._engine.token(token_id) or ""
            spelling = self._spellings[token_id] = self._spell(token, is_added=added is not None)
            if self._trimmers:
                kept = len(token.lstrip(_TRIMMED)), len(token.rstrip(_TRIMMED))
                self._padding[token_id] = len(token) - kept[0], len(token) - kept[1]
            # Last, since it tells other threads that the rest is there.
            self._lengths[token_id] = len(spelling)

    def _spell(self, token: str, is_added: bool) -> bytes:
        if self._byte_level:
            return token.encode() if is_added else token.translate(_TO_LATIN1).encode("latin-1", "ignore")
        if self._byte_fallback and not is_added and (byte := _BYTE_TOKEN.fullmatch(token)):
            return bytes.fromhex(byte[1])
        return token.encode().replace(_SPACE_MARK, b" ")

    def _remove_prepended_spaces(
        self, text: bytes, ids: Indices, spellings: list[bytes], lengths: Indices
    ) -> None:
        """Some pipelines put a space before the text, and again after each added token."""
        is_added = self._is_added[ids]
        if self._always_prepends and any(self._added[i].normalized for i in set(ids[is_added].tolist())):
            raise _refusal("the text has an added token that the tokenizer matches after normalizing")
        firsts = np.flatnonzero(~is_added & np.append(True, is_added)[:-1])
        starts = (lengths.cumsum() - lengths)[firsts]
        removed = 0
        for index, start in zip(firsts.tolist(), starts.tolist(), strict=True):
            is_prepended = self._always_prepends or not text.startswith(b" ", start - removed)
            if is_prepended and spellings[index].startswith(b" "):
                spellings[index] = spellings[index][1:]
                lengths[index] -= 1
                removed += 1


def _prepends_if_absent(step: Json) -> bool:
    if step.get("type") == "Metaspace":
        return bool(step.get("prepend_scheme") != "never")
    return bool(step.get("add_prefix_space"))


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
