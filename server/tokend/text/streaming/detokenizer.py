"""Opens sequences for one model."""

import functools
from collections import abc

from tokend.errors import InvalidInput
from tokend.text.model import Model
from tokend.text.streaming.chain import Chain, NotStreamable
from tokend.text.streaming.generation import Generation
from tokend.text.streaming.pieces import Pieces
from tokend.text.streaming.stops import StopStrings

# A frontend uses a few sets of stop strings over and over.
_stop_strings = functools.lru_cache(maxsize=32)(StopStrings)


class Detokenizer:
    def __init__(self, model: Model) -> None:
        self._refusal = ""
        try:
            chain = Chain(model.pipeline)
        except NotStreamable as reason:
            self._refusal = f"model {model.name} cannot be decoded as a stream: {reason}; use Decode instead"
        else:
            self._pieces = {skip: Pieces(model, chain, skip) for skip in (False, True)}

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
        pieces = self._pieces[skip_special_tokens]
        return Generation(pieces, _stop_strings(tuple(stop_strings)), frozenset(stop_ids), checkpoint)
