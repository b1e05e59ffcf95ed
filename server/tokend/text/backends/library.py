"""The general backend: Hugging Face `tokenizers`, which also checks the kernel at load."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import tokenizers

from tokend.errors import InvalidInput, StartupError
from tokend.text.backends.interface import invalid_utf8, unknown_id, view_ids
from tokend.text.backends.library_memory import memory_per_byte, memory_per_id
from tokend.text.spec import CONFIG, TOKEN_FLAGS, TOKENIZER, AddedToken, Spec, is_byte_level


class LibraryBackend:
    name = "library"
    cost_per_byte = 16.0
    # It keeps a cache of words for each thread that encodes.
    cache_bytes = 36 << 20

    def __init__(self, spec: Spec) -> None:
        # The library's thread pool stays off. It gives other ids for `single_word` tokens in a long text,
        # it does not survive a fork, and both lanes would queue for it.
        tokenizers.set_max_threads(1)
        self._compiled, self.algorithm = _compile(spec)
        self.added_tokens = tuple(
            AddedToken(token_id, token.content, **{flag: getattr(token, flag) for flag in TOKEN_FLAGS})
            for token_id, token in self._compiled.added_tokens.items()
        )
        self._known = _known_ids(self._compiled)
        self.vocab_size = len(self._known) - 1
        self.base_vocab_size = self._compiled.get_vocab_size(with_added_tokens=False)
        spellings = filter(None, map(self._compiled.id_to_token, range(self.vocab_size)))
        # In bytes of text. A byte-level vocabulary spells each byte as one character.
        sizes = map(len, spellings if is_byte_level(spec.pipeline) else map(str.encode, spellings))
        self.longest_token = max([*sizes, *(len(token.content.encode()) for token in self.added_tokens), 0])
        self._memory_per_byte = memory_per_byte(spec.pipeline, self.algorithm)
        self._memory_per_id = memory_per_id(spec.pipeline, self.longest_token)

    def memory_to_encode(self, size: int) -> int:
        return self._memory_per_byte * size

    def memory_to_decode(self, id_count: int) -> int:
        return self._memory_per_id * id_count

    def encode(
        self,
        texts: Sequence[bytes],
        *,
        add_special_tokens: bool,
        split_special_tokens: bool,
        threads: int = 1,
    ) -> list[bytes | InvalidInput]:
        try:
            encodings = self._compiled.encode_batch(
                [text.decode() for text in texts],
                add_special_tokens=add_special_tokens,
                encode_special_tokens=split_special_tokens,
            )
        except Exception as error:  # The library raises bare Exception as well.
            if len(texts) == 1:
                return [_encode_error(error)]
            flags = {"add_special_tokens": add_special_tokens, "split_special_tokens": split_special_tokens}
            return [self.encode([text], threads=1, **flags)[0] for text in texts]
        return [np.from_dlpack(encoding.ids_dlpack).astype("<u4").tobytes() for encoding in encodings]

    def decode(self, sequences: Sequence[bytes], *, skip_special_tokens: bool) -> list[bytes | InvalidInput]:
        return [self._decode_one(ids, skip_special_tokens) for ids in sequences]

    def token(self, token_id: int) -> str | None:
        return self._compiled.id_to_token(token_id)

    def token_id(self, token: str) -> int | None:
        return self._compiled.token_to_id(token)

    @cached_property
    def ids_around_text(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """What the post-processor adds. It has four formats, so this asks rather than reads it."""

        def encode(text: str, add: bool) -> tuple[int, ...]:
            [ids] = self.encode([text.encode()], add_special_tokens=add, split_special_tokens=False)
            return tuple(view_ids(ids)) if isinstance(ids, bytes) else ()

        specials = encode("", True)
        for token_id in reversed(range(self.vocab_size)):
            text = self.token(token_id) or ""
            if (bare := encode(text, False)) and not set(bare) & set(specials):
                start = encode(text, True).index(bare[0])
                return specials[:start], specials[start:]
        return specials, ()

    def _decode_one(self, packed: bytes, skip_special_tokens: bool) -> bytes | InvalidInput:
        # Not an array, whose items the library takes far longer to read.
        ids: Any = view_ids(packed)
        # The library would drop unknown ids without a word.
        known = self._known.take(np.frombuffer(packed, "<u4"), mode="clip")
        if not known.all():
            position = int(known.argmin())
            return unknown_id(ids[position], position, self.vocab_size)
        try:
            return self._compiled.decode(ids, skip_special_tokens).encode()
        except BaseException as error:  # A trailing Strip panics on a text that is too short for it.
            if type(error).__name__ != "PanicException":
                raise
            return InvalidInput(f"tokenizers fails on these ids; check the decoder in {TOKENIZER}")


def _compile(spec: Spec) -> tuple[tokenizers.CompiledTokenizer, str]:
    """Also gives the type of the model, such as "BPE", which older files leave out."""
    try:
        tokenizer = tokenizers.Tokenizer.from_str(spec.files[TOKENIZER].decode())
        # Only a request truncates, and nothing pads.
        tokenizer.truncation = tokenizer.padding = None
        tokenizer.add_tokens(_tokens_only_in_config(spec))
        return tokenizer.compile(), type(tokenizer.model).__name__
    except (StartupError, KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # A panic in the library is no Exception.
        reason = " ".join(str(error).split())[:200]
        advice = (
            "set model.dropout to null, since it is only for training"
            if spec.pipeline["model"].get("dropout")
            else "if it is damaged, download or export it again"
        )
        raise StartupError(f"tokenizers cannot load {TOKENIZER} ({reason}); {advice}") from None


def _tokens_only_in_config(spec: Spec) -> list[tokenizers.AddedToken]:
    """`transformers` adds these when it loads a model, so the model was trained with them."""
    try:
        listed = sorted(
            (spec.config.get("added_tokens_decoder") or {}).items(), key=lambda item: int(item[0])
        )
        return [
            tokenizers.AddedToken(
                token["content"], **{flag: token[flag] for flag in TOKEN_FLAGS if flag in token}
            )
            for _, token in listed
            if token["content"] not in spec.added_contents
        ]
    except (AttributeError, KeyError, TypeError, ValueError):
        raise StartupError(
            f"added_tokens_decoder in {CONFIG} is not a map from ids to tokens; download or save it again"
        ) from None


def _known_ids(compiled: tokenizers.CompiledTokenizer) -> np.ndarray[Any, np.dtype[np.bool_]]:
    """Whether each id exists, since some vocabularies have gaps. One more False stands for all beyond."""
    count = compiled.get_vocab_size()
    # Most have none, which is three times quicker to confirm than listing the vocabulary.
    if None not in map(compiled.id_to_token, range(count)):
        return np.arange(count + 1) < count
    ids = np.fromiter(compiled.get_vocab().values(), np.int64)
    highest = int(ids.max(initial=-1))
    if highest >= 1 << 24:
        raise StartupError(f"{TOKENIZER} has the id {highest}, which no real model uses; export it again")
    known = np.zeros(highest + 2, np.bool_)
    known[ids] = True
    return known


def _encode_error(error: Exception) -> InvalidInput:
    if isinstance(error, UnicodeDecodeError):
        return invalid_utf8(error.start)
    return InvalidInput(f"this model's tokenizer cannot encode the text: {error}")
