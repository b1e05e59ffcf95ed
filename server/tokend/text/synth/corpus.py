"""The text that prompts are made of."""

import random
import re
import unicodedata
from collections.abc import Iterator
from importlib import resources
from pathlib import Path

from tokend.errors import StartupError
from tokend.text.backends.interface import view_ids
from tokend.text.model import Model
from tokend.text.synth.formats import encode_without_specials

MAX_CORPUS_BYTES = 1 << 28
MIN_CORPUS_TOKENS = 64

# A few sentences or, failing that, a few hundred characters.
_PASSAGE = re.compile(r".{200,600}?(?:[.!?]\s|[。！？\n])|.{1,600}\S{0,40}\s?", re.DOTALL)
_SAMPLED_PASSAGES = 2000


def read_corpus(path: Path | None = None) -> str:
    """The text of a file, or of the built-in corpus."""
    if path is None:
        return resources.files(__package__).joinpath("corpus.txt").read_text("utf-8")
    try:
        with path.open("rb") as file:
            data = file.read(MAX_CORPUS_BYTES + 1)
    except OSError as error:
        raise StartupError(f"cannot read the corpus {path} ({error.strerror}); give a text file") from None
    if len(data) > MAX_CORPUS_BYTES:
        raise StartupError(f"the corpus {path} is over {MAX_CORPUS_BYTES >> 20} MiB; give a part of it")
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise StartupError(
            f"the corpus {path} is not UTF-8 text at line {line}; save it as plain UTF-8"
        ) from None
    if "\0" in text:
        raise StartupError(f"the corpus {path} has NUL bytes, so it is not text; save it as plain UTF-8")
    return text


class Corpus:
    def __init__(self, model: Model, text: str) -> None:
        self._passages = _PASSAGE.findall(_tidy(_without_specials(model, text)))
        if not self._passages:
            raise StartupError("the corpus is empty; give --corpus a file with a page or more of text")
        # A sample stands for a large corpus, so that starting takes no longer.
        self.sample = "".join(self._passages[:: 1 + len(self._passages) // _SAMPLED_PASSAGES])
        [packed] = encode_without_specials(model, [self.sample])
        ids = view_ids(packed)
        if len(ids) < MIN_CORPUS_TOKENS:
            raise StartupError(
                f"the corpus is too small: it has {len(ids)} tokens and needs {MIN_CORPUS_TOKENS}; "
                "give --corpus a page or more of text in a language that the tokenizer knows"
            )
        self.token_ids = sorted(set(ids))
        self.characters_per_token = len(self.sample) / len(ids)

    def passages(self, rng: random.Random) -> Iterator[str]:
        """Endless text."""
        while True:
            yield rng.choice(self._passages)


def _without_specials(model: Model, text: str) -> str:
    """A corpus that quotes the end-of-turn token must not end a turn."""
    for token in model.added_tokens:
        if token.special and token.content in text:
            text = text.replace(token.content, " ")
    return text


def _tidy(text: str) -> str:
    """How a file was saved must not change the prompts. Indentation stays, for the sake of code."""
    text = unicodedata.normalize("NFC", text)
    lines = (line.rstrip() for line in text.splitlines())
    return "".join(line + "\n" for line in lines if line)
