"""The text that each id adds, shared by all the sequences of a model."""

from collections.abc import Iterable, Sequence

from tokend.text.backends.byte_level import bytes_to_token
from tokend.text.backends.interface import pack_ids
from tokend.text.model import Model
from tokend.text.spec import AddedToken
from tokend.text.streaming.chain import Chain, State
from tokend.text.streaming.stages import REPLACEMENT

# Ids taken from the middle of a text may open with the last three bytes of a character. They read as three
# U+FFFD at most, so a fourth one, or any other character, shows that the start no longer matters.
FULL_CONTEXT = 4


class TokenDecoder:
    def __init__(
        self,
        model: Model,
        added_tokens: Sequence[AddedToken],
        chain: Chain,
        skip_special_tokens: bool,
        vocabulary_digest: bytes,
    ) -> None:
        self.chain, self.vocabulary_digest = chain, vocabulary_digest
        self.bos_ids = {*model.prefix_ids[:1], model.special_ids.get("bos_token")}
        # The text of the ids that leave the chain in its steady state. It fills as ids are met, so the
        # vocabulary bounds it.
        self.steady: dict[int, str] = {}
        self._backend = model.backend
        self._added = {token.id for token in added_tokens if chain.is_byte_level}
        self._skipped = {token.id for token in added_tokens if token.special and skip_special_tokens}

    def advance(self, state: State, token_id: int) -> tuple[State, str | None]:
        """The next state and the new text, which is None for an id outside the vocabulary."""
        is_steady = state == self.chain.steady
        if is_steady and (text := self.steady.get(token_id)) is not None:
            return state, text
        token = self._token(token_id)
        if token is None:
            return state, None
        after, text = (state, "") if token_id in self._skipped else self.chain.feed(state, token)
        if is_steady and after == state:
            self.steady[token_id] = text
        return after, text

    def read(self, state: State, ids: Iterable[int]) -> tuple[State, str]:
        texts = []
        for token_id in ids:
            state, text = self.advance(state, token_id)
            if text:
                texts.append(text)
        return state, "".join(texts)

    def read_tail(self, state: State, ids: Sequence[int]) -> tuple[State, str]:
        """The state that `read` gives, from only the tail of `ids` that decides it, and that tail's text."""
        size = 8
        while size < len(ids):
            after, text = self.read(self.chain.initial, ids[-size:])
            if context_in(text) == FULL_CONTEXT:
                return after, text
            size *= 8
        return self.read(state, ids)

    def _token(self, token_id: int) -> str | None:
        token = self._backend.token(token_id) if 0 <= token_id < self._backend.vocab_size else None
        if token and token_id in self._added:
            # A byte-level model takes an added token literally, unless its vocabulary has the token too.
            [alone] = self._backend.decode([pack_ids([token_id])], skip_special_tokens=False)
            return bytes_to_token(alone) if alone == token.encode() else token
        return token


def context_in(text: str) -> int:
    return len(text) if len(text) < FULL_CONTEXT and not text.strip(REPLACEMENT) else FULL_CONTEXT
