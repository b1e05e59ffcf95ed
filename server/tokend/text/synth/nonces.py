"""Nonces: the words at the start of a prompt that make it miss an engine's prefix cache.

They are the corpus's own tokens, so they are in its language. A prompt's number is written with them as
digits, the fastest first: neighbours differ from their first token, and more prompts take more words.
"""

import random
from dataclasses import dataclass
from statistics import median_low

from tokend.errors import StartupError
from tokend.text.backends.interface import ID_BYTES, pack_ids
from tokend.text.model import Model
from tokend.text.synth.corpus import Corpus
from tokend.text.synth.formats import PromptFormat, encode_without_specials

MIN_WORDS = 16


@dataclass(frozen=True)
class Digits:
    texts: list[str]
    # The most tokens that one of them takes.
    tokens: int


class Nonces:
    def __init__(self, first: Digits, later: Digits, count: int) -> None:
        self._places = [first]
        capacity = len(first.texts)
        while capacity < count:
            self._places.append(later)
            capacity *= len(later.texts)
        self.tokens = sum(place.tokens for place in self._places)

    def __getitem__(self, number: int) -> str:
        words, shift = [], 0
        for place in self._places:
            number, digit = divmod(number, len(place.texts))
            # Without the shift, thousands of prompts in a row would have the same second word.
            shift += digit
            words.append(place.texts[shift % len(place.texts)])
        return "".join(words)


def corpus_words(model: Model, corpus: Corpus, rng: random.Random) -> list[str]:
    """The corpus's tokens that are words, each spelled so that it encodes to itself, in a random order."""
    words: dict[str, str] = {}
    packed = [pack_ids([token_id]) for token_id in corpus.token_ids]
    for token, text in zip(packed, model.decode(packed, skip_special_tokens=True), strict=True):
        word = text.decode().strip() if isinstance(text, bytes) else ""
        if word.isalnum():
            for spelling, ids in zip(
                (word, " " + word), encode_without_specials(model, [word, " " + word]), strict=True
            ):
                if ids == token:
                    words.setdefault(word, spelling)
    if len(words) < MIN_WORDS:
        words = _letters(model, corpus) | words
    if len(words) < MIN_WORDS:
        raise StartupError(
            f"the corpus is too small: it has {len(words)} different words or letters that the tokenizer "
            f"knows and needs {MIN_WORDS}; give --corpus more varied text"
        )
    return rng.sample(list(words.values()), len(words))


def opening_digits(prompt_format: PromptFormat, words: list[str]) -> Digits:
    by_ids = {prompt_format.start_ids(word): word for word in words}
    return _shorter_half({word: len(ids) for ids, word in by_ids.items()})


def following_digits(model: Model, words: list[str]) -> Digits:
    """The words as they come after other text."""
    spaced = [" " + word.strip() for word in words]
    anchor, *joined = encode_without_specials(model, [words[0] + word for word in ["", *spaced]])
    return _shorter_half(
        {word: (len(ids) - len(anchor)) // ID_BYTES for word, ids in zip(spaced, joined, strict=True)}
    )


def _letters(model: Model, corpus: Corpus) -> dict[str, str]:
    """For a script that the tokenizer spells in bytes, so that no token is a word."""
    letters = sorted(filter(str.isalnum, set(corpus.sample)))
    decoded = model.decode(encode_without_specials(model, letters), skip_special_tokens=True)
    return {
        letter: letter
        for letter, text in zip(letters, decoded, strict=True)
        if isinstance(text, bytes) and text.decode().strip() == letter
    }


def _shorter_half(lengths: dict[str, int]) -> Digits:
    """Usually that is nearly all of them, at one token each."""
    limit = median_low(lengths.values())
    return Digits([text for text, length in lengths.items() if length <= limit], limit)
