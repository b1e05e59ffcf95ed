"""Opens sequences for one model."""

import hashlib
from collections import abc

import msgspec

from tokend.errors import InvalidInput
from tokend.text.model import Model
from tokend.text.streaming.chain import Chain, NotStreamable
from tokend.text.streaming.generation import Generation
from tokend.text.streaming.stops import NO_STOP_STRINGS, StopStrings
from tokend.text.streaming.token_decoder import TokenDecoder

# What Python spends on a sequence and its decoder state, and on a stop id in a set.
_SEQUENCE_BYTES = 768
_STOP_ID_BYTES = 160
_DIGEST_BYTES = 8


class Detokenizer:
    def __init__(self, model: Model) -> None:
        self._refusal = ""
        try:
            chain = Chain(model.pipeline)
        except NotStreamable as reason:
            self._refusal = f"model {model.name} cannot be decoded as a stream: {reason}; use Decode instead"
        else:
            digest = _vocabulary_digest(model, chain)
            self._decoders = {skip: TokenDecoder(model, chain, skip, digest) for skip in (False, True)}

    @staticmethod
    def memory_to_open(stop_strings: abc.Sequence[str] = (), stop_ids: abc.Sequence[int] = ()) -> int:
        """At most how many bytes a sequence with these stops takes for as long as it is open."""
        return _SEQUENCE_BYTES + StopStrings.memory_for(stop_strings) + _STOP_ID_BYTES * len(stop_ids)

    def open(
        self,
        *,
        skip_special_tokens: bool,
        stop_strings: abc.Sequence[str] = (),
        stop_ids: abc.Sequence[int] = (),
        checkpoint: bytes = b"",
    ) -> Generation:
        """A new sequence or, given a checkpoint and the same options, the continuation of one."""
        if self._refusal:
            raise InvalidInput(self._refusal)
        if not all(stop_strings):
            raise InvalidInput("a stop string is empty, so it would match before any text; leave it out")
        stops = StopStrings(stop_strings) if stop_strings else NO_STOP_STRINGS
        return Generation(self._decoders[skip_special_tokens], stops, frozenset(stop_ids), checkpoint)


def _vocabulary_digest(model: Model, chain: Chain) -> bytes:
    """Of all that decides an id's text. Not the fingerprint, since a new template must leave streams open."""
    tokens = list(map(model.backend.token, range(model.backend.vocab_size)))
    added = sorted((token.id, token.special) for token in model.added_tokens)
    parts = [tokens, added, chain.is_byte_level, model.pipeline.get("decoder")]
    return hashlib.sha256(msgspec.msgpack.encode(parts, order="sorted")).digest()[:_DIGEST_BYTES]
