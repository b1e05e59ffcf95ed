"""One generation: its prompt, its steps, its stops, and the checkpoint that moves it to another process."""

from collections import abc
from typing import Annotated

import msgspec

from tokend.errors import InvalidInput
from tokend.text.streaming.stops import StopStrings
from tokend.text.streaming.token_decoder import FULL_CONTEXT, TokenDecoder, context_in

# A checkpoint holds at most a token for each stage and one stop string, so real ones are far smaller.
MAX_CHECKPOINT_BYTES = 1 << 16

_NO_FAST_PATH: dict[int, str] = {}


class _Checkpoint(msgspec.Struct, array_like=True, forbid_unknown_fields=True):
    state: tuple[object, ...]
    # The text held back for a stop string: see StopStrings.node_of.
    node: Annotated[int, msgspec.Meta(ge=0)]
    stop: str | int | None
    unknown_ids: Annotated[int, msgspec.Meta(ge=0, le=1 << 62)]
    context: Annotated[int, msgspec.Meta(ge=0, le=FULL_CONTEXT)]
    prompted: bool
    ended: bool
    # The first release's checkpoints end before it, and are taken on trust.
    vocabulary: bytes | None = None


_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(_Checkpoint).decode


class Generation:
    """Made by `Detokenizer.open`. One thread at a time may use it."""

    __slots__ = (
        "_context", "_decoder", "_ended", "_fast_path", "_has_stops", "_held", "_prompted", "_state",
        "_stop_ids", "_stop_strings", "stop", "unknown_ids",
    )  # fmt: skip

    def __init__(
        self,
        decoders: abc.Sequence[TokenDecoder],
        stop_strings: StopStrings,
        stop_ids: frozenset[int],
        checkpoint: bytes,
    ) -> None:
        self._decoder = decoders[0]
        self._stop_strings = stop_strings
        self._stop_ids = stop_ids
        self._has_stops = bool(stop_strings.strings or stop_ids)
        saved = (
            self._parse(checkpoint, decoders)
            if checkpoint
            else _Checkpoint(self._decoder.chain.initial, 0, None, 0, 0, prompted=False, ended=False)
        )
        # The stop string or stop id that ended the sequence.
        self.stop = saved.stop
        # Generated ids that are outside the vocabulary. The prompt's are not counted: most go unread.
        self.unknown_ids = saved.unknown_ids
        self._state = saved.state
        self._held = stop_strings.held_at(saved.node) or ""
        self._context = saved.context
        self._prompted = saved.prompted
        self._ended = saved.ended
        self._update_fast_path()

    @property
    def has_context(self) -> bool:
        """Whether the prompt ids given so far are enough, so that no earlier id could change what follows."""
        return self._context == FULL_CONTEXT

    def is_context_enough(self, ids: abc.Sequence[int]) -> bool:
        """Whether a prompt that ends with `ids` can do without all that comes before them."""
        return context_in(self._decoder.read_tail(self._decoder.chain.initial, ids)[1]) == FULL_CONTEXT

    def prefill(self, ids: abc.Sequence[int], echo: bool) -> str:
        """Takes the next ids of the prompt. With `echo` it returns their text, as if there were no BOS."""
        if not len(ids):
            return ""
        if echo and not self._prompted and ids[0] in self._decoder.bos_ids:
            ids = ids[1:]
        self._prompted = True
        self._state, text = (self._decoder.read if echo else self._decoder.read_tail)(self._state, ids)
        self._context = min(self._context + context_in(text), FULL_CONTEXT)
        self._update_fast_path()
        return text if echo else ""

    def step(self, ids: abc.Iterable[int]) -> str:
        texts = []
        for token_id in ids:
            text = self._fast_path.get(token_id)
            if text is None or (
                self._has_stops and (token_id in self._stop_ids or self._stop_strings.may_start(text))
            ):
                text = self._advance(token_id)
            texts.append(text)
        return "".join(texts)

    def finish(self) -> str:
        """Ends the sequence and returns what was held back, which can still complete a stop string."""
        if self._ended:
            return ""
        text = self._release(self._decoder.chain.flush(self._state)) + self._held
        self._held, self._ended, self._fast_path = "", True, _NO_FAST_PATH
        return text

    def checkpoint(self) -> bytes:
        return _encode(
            _Checkpoint(
                self._state,
                self._stop_strings.node_of(self._held),
                self.stop,
                self.unknown_ids,
                self._context,
                self._prompted,
                self._ended,
                self._decoder.vocabulary_digest,
            )
        )

    def _advance(self, token_id: int) -> str:
        if self._ended:
            return ""
        if token_id in self._stop_ids:
            rest = self.finish()
            self.stop = self.stop or int(token_id)
            return rest
        self._state, text = self._decoder.advance(self._state, token_id)
        if text is None:
            self.unknown_ids += 1
            return ""
        if self._has_stops:
            text = self._release(text)
        self._update_fast_path()
        return text

    def _release(self, text: str) -> str:
        self._held, text, self.stop = self._stop_strings.scan(self._held, text)
        self._ended = self.stop is not None
        return text

    def _update_fast_path(self) -> None:
        """With nothing held, most ids change no state, and their text is one lookup away."""
        is_steady = self._state == self._decoder.chain.steady and not (self._held or self._ended)
        self._fast_path = self._decoder.steady if is_steady else _NO_FAST_PATH

    def _parse(self, checkpoint: bytes, decoders: abc.Sequence[TokenDecoder]) -> _Checkpoint:
        """Also picks the decoder that the sequence began with."""
        try:
            saved = _decode(checkpoint) if len(checkpoint) <= MAX_CHECKPOINT_BYTES else None
        except (ValueError, TypeError, RecursionError):
            saved = None
        # The first release took the files as written, which is the last decoder.
        digest = (saved and saved.vocabulary) or decoders[-1].vocabulary_digest
        decoder = next((each for each in decoders if each.vocabulary_digest == digest), None)
        if decoder is None:
            raise InvalidInput(
                "the checkpoint comes from another vocabulary, as when a server has reloaded other "
                "tokenizer files; decode this sequence on a server that has the files it began with"
            )
        self._decoder = decoder
        if (
            saved is None
            or not self._decoder.chain.accepts(saved.state)
            or self._stop_strings.held_at(saved.node) is None
            or not (saved.stop is None or saved.ended)
            or saved.stop not in (None, *self._stop_strings.strings, *self._stop_ids)
        ):
            raise InvalidInput(
                "the checkpoint is damaged, or comes from another model or other options; "
                "send it back unchanged, with the options that the sequence was opened with"
            )
        return saved


def step_each(sequences: list[Generation], ids: abc.Sequence[int]) -> tuple[list[str], list[int]]:
    """Gives each sequence one id. Returns the texts, and the indices whose checkpoints may have changed."""
    texts: list[str] = []
    changed = []
    for sequence, token_id in zip(sequences, ids, strict=True):
        text = sequence._fast_path.get(token_id)
        if text is None or (
            sequence._has_stops and (token_id in sequence._stop_ids or sequence._stop_strings.may_start(text))
        ):
            before = sequence._state, sequence._held, sequence._ended, sequence.unknown_ids
            text = sequence._advance(token_id)
            if before != (sequence._state, sequence._held, sequence._ended, sequence.unknown_ids):
                changed.append(len(texts))
        texts.append(text)
    return texts, changed
