"""Opens sequences for one model."""

import contextlib
import hashlib
from collections import abc

import msgspec

from tokend.errors import InvalidInput
from tokend.text.model import Model
from tokend.text.spec import AddedToken, Json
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
        # By skip_special_tokens. A new sequence takes the first.
        self._decoders: dict[bool, list[TokenDecoder]] = {False: [], True: []}
        spellings = list(map(model.backend.token, range(model.backend.vocab_size)))
        try:
            self._add(model, model.pipeline, model.added_tokens, spellings)
        except NotStreamable as reason:
            self._refusal = f"model {model.name} cannot be decoded as a stream: {reason}; use Decode instead"
        if model.as_written:
            # A sequence that began on a server that took the files as written ends as it would have there.
            pipeline, added_tokens = model.as_written
            written = _with_added(spellings[: model.attributes["vocab_size"]], added_tokens)
            with contextlib.suppress(NotStreamable):
                self._add(model, pipeline, added_tokens, written)

    def _add(
        self,
        model: Model,
        pipeline: Json,
        added_tokens: abc.Sequence[AddedToken],
        spellings: list[str | None],
    ) -> None:
        chain = Chain(pipeline)
        # Of all that decides an id's text. Not the fingerprint, since a new template must leave streams open.
        added = sorted((token.id, token.special) for token in added_tokens)
        parts = [spellings, added, chain.is_byte_level, pipeline.get("decoder")]
        digest = hashlib.sha256(msgspec.msgpack.encode(parts, order="sorted")).digest()[:_DIGEST_BYTES]
        for skip, decoders in self._decoders.items():
            decoders.append(TokenDecoder(model, added_tokens, chain, skip, digest))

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


def _with_added(spellings: list[str | None], added_tokens: abc.Sequence[AddedToken]) -> list[str | None]:
    spellings += [None] * (max((token.id for token in added_tokens), default=0) + 1 - len(spellings))
    for token in added_tokens:
        spellings[token.id] = token.content
    return spellings
