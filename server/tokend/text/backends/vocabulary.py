"""What a model's tokens stand for in the text, whichever way tokenizer.json says it."""

import functools
import re
from collections.abc import Sequence

from tokend.text.backends.byte_level import token_to_bytes
from tokend.text.backends.interface import Backend, view_ids
from tokend.text.spec import AddedToken, Json, steps_of

METASPACE = "▁".encode()
# Work on ids holds the GIL, and for offsets takes some 200 bytes each, so it is done this many at a time.
CHUNK_IDS = 8192

_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")


class Vocabulary:
    def __init__(self, backend: Backend, pipeline: Json, added_tokens: Sequence[AddedToken]) -> None:
        steps = [*steps_of(pipeline, "normalizer"), *steps_of(pipeline, "pre_tokenizer")]
        kinds = {step.get("type") for step in steps}
        model = pipeline["model"]
        self.size = backend.vocab_size
        self.added = {token.id: token for token in added_tokens}
        self.has_metaspace = any("▁" in (step.get("content"), step.get("replacement")) for step in steps)
        self._is_byte_level = "ByteLevel" in kinds
        self._has_byte_fallback = bool(model.get("byte_fallback"))
        # Old files name no type.
        is_bpe = model["type"] == "BPE" if "type" in model else "dropout" in model
        # Whether `bytes_of` gives a text's tokens back as that text, normalization aside.
        self.is_lossless = (
            is_bpe
            and not (model.get("continuing_subword_prefix") or model.get("end_of_word_suffix"))
            and self._is_byte_level != self.has_metaspace
        )
        # Whether a space goes before the text and after each added token: always, or where there is none.
        self.always_prepends = "Prepend" in kinds
        self.may_prepend = self.always_prepends or any(map(_prepends_if_absent, steps))
        # One string for each id, however often a text has it. The vocabulary bounds the cache.
        self.token = functools.cache(lambda token_id: backend.token(token_id) or "")

    def tokens(self, ids: bytes) -> list[str]:
        view, tokens = view_ids(ids), list[str]()
        for start in range(0, len(view), CHUNK_IDS):
            tokens += map(self.token, view[start : start + CHUNK_IDS])
        return tokens

    def bytes_of(self, token_id: int) -> bytes:
        """The text of a token, with a space for each metaspace. It may hold part of a character."""
        if added := self.added.get(token_id):
            data = added.content.encode()
        elif self._is_byte_level:
            data = token_to_bytes(self.token(token_id))
        elif self._has_byte_fallback and (byte := _BYTE_TOKEN.fullmatch(self.token(token_id))):
            data = bytes.fromhex(byte[1])
        else:
            data = self.token(token_id).encode()
        return data.replace(METASPACE, b" ") if self.has_metaspace else data


def _prepends_if_absent(step: Json) -> bool:
    if step.get("type") == "Metaspace":
        return bool(step.get("prepend_scheme") != "never")
    return bool(step.get("add_prefix_space"))
