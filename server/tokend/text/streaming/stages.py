"""The decoders of `tokenizers`, restated to take one token at a time.

A stage keeps no state of its own: each sequence hands in a small value and gets the next one back.
"""

import codecs
import functools
import json
import re
from collections.abc import Callable
from typing import Any

import tokenizers

from tokend.text.backends.byte_level import token_to_bytes
from tokend.text.spec import Json

REPLACEMENT = "\ufffd"

_CLEAN_UPS = (
    (" .", "."), (" ?", "?"), (" !", "!"), (" ,", ","), (" ' ", "'"), (" n't", "n't"), (" 'm", "'m"),
    (" do not", " don't"), (" 's", "'s"), (" 've", "'ve"), (" 're", "'re"),
)  # fmt: skip
# The library parses the two digits as a number, so it takes a plus sign too.
_BYTE_TOKEN = re.compile(r"<0x([+0-9A-Fa-f][0-9A-Fa-f])>")
_SURROGATES_TO_REPLACEMENT = dict.fromkeys(range(0xDC80, 0xDD00), REPLACEMENT)


class Stage:
    # The state before the first token, and the one in which ordinary text leaves the stage.
    initial: Any = None
    steady: Any = None

    def feed(self, state: Any, token: str) -> tuple[Any, str | None]:
        """The next state, and what to pass on. None drops the token, which is not the same as ""."""
        raise NotImplementedError

    def flush(self, state: Any) -> str:
        return ""

    def accepts(self, state: object) -> bool:
        """Whether a state from a checkpoint is one that this stage can go on from."""
        return type(state) is type(self.initial)


class Rewrite(Stage):
    def __init__(self, rewrite: Callable[[str], str]) -> None:
        self._rewrite = rewrite

    def feed(self, state: None, token: str) -> tuple[None, str]:
        return None, self._rewrite(token)


class FirstDiffers(Stage):
    """The state is whether a token has come."""

    initial, steady = False, True

    def __init__(self, first: Callable[[str], str], later: Callable[[str], str]) -> None:
        self._first, self._later = first, later

    def feed(self, state: bool, token: str) -> tuple[bool, str]:
        return True, self._later(token) if state else self._first(token)


class WordSuffix(Stage):
    """A suffix is a space unless its token is the last, so the state is the token from its suffix on."""

    initial = ""

    def __init__(self, suffix: str) -> None:
        self.steady = self._suffix = suffix

    def feed(self, state: str, token: str) -> tuple[str, str]:
        word, suffix, rest = token.partition(self._suffix)
        return suffix + rest, state.replace(self._suffix, " ") + word

    def flush(self, state: str) -> str:
        return state.replace(self._suffix, "")


class Ctc(Stage):
    """The state is the previous token, so it is never steady."""

    initial = ""

    def __init__(self, pad: str, delimiter: str, cleanup: bool) -> None:
        self._pad, self._delimiter, self._cleanup = pad, delimiter, cleanup

    def feed(self, state: str, token: str) -> tuple[str, str | None]:
        if token == state:
            return token, None
        text = token.replace(self._pad, "")
        if self._cleanup:
            text = clean_up(text).replace(self._delimiter, " ")
        return token, text or None


class StripStart(Stage):
    """Strips the start of the whole text. The state is how many characters may still go."""

    steady = 0

    def __init__(self, content: str, count: int) -> None:
        self._content, self.initial = content, count

    def feed(self, state: int, token: str) -> tuple[int, str]:
        text = strip(token, self._content, state, 0)
        return (0 if text else state - len(token)), text

    def accepts(self, state: object) -> bool:
        return type(state) is int and 0 <= state <= self.initial


class _Utf8(Stage):
    """The state is the start of an unfinished character."""

    initial = steady = b""

    def accepts(self, state: object) -> bool:
        return type(state) is bytes and _whole_characters(state, "replace") == (state, "")


class ByteLevel(_Utf8):
    def feed(self, state: bytes, token: str) -> tuple[bytes, str]:
        return _whole_characters(state + token_to_bytes(token), "replace")

    def flush(self, state: bytes) -> str:
        return state.decode(errors="replace")


class ByteFallback(_Utf8):
    """One bad byte makes Decode blank its whole run of byte tokens. A stream cannot take back what it has
    sent, so here only the bad bytes are lost: one U+FFFD each, as in Decode."""

    def feed(self, state: bytes, token: str) -> tuple[bytes, str]:
        if not (byte := _BYTE_TOKEN.fullmatch(token)):
            return b"", self.flush(state) + token
        state, text = _whole_characters(state + bytes([int(byte[1], 16)]), "surrogateescape")
        return state, text.translate(_SURROGATES_TO_REPLACEMENT)

    def flush(self, state: bytes) -> str:
        return REPLACEMENT * len(state)


def _whole_characters(data: bytes, errors: str) -> tuple[bytes, str]:
    text, used = codecs.utf_8_decode(data, errors, False)
    return data[used:], text


def clean_up(token: str) -> str:
    for spaced, joined in _CLEAN_UPS:
        token = token.replace(spaced, joined)
    return token


def strip(token: str, content: str, start: int, stop: int) -> str:
    token = token[:start].lstrip(content) + token[start:]
    kept = max(len(token) - stop, 0)
    return token[:kept] + token[kept:].rstrip(content)


def through_library(decoder: Json) -> Callable[[str], str]:
    """Has the library decode a lone token, since its regexes are not Python's. The vocabulary bounds the
    cache."""

    @functools.cache
    def decode(token: str) -> str:
        model = {"type": "WordLevel", "vocab": {token: 0}, "unk_token": token}
        spec = json.dumps({"version": "1.0", "model": model, "decoder": decoder})
        return tokenizers.Tokenizer.from_str(spec).compile().decode([0], False)

    return decode
