"""Cuts a long text into pieces that, encoded apart, give the ids of the whole.

In every pipeline that fastokens serves, a pre-token ends between a letter or digit and one of the separators
below, nothing before that place looks past it, and nothing after it looks back.
"""

import re
from collections.abc import Iterator, Sequence

from tokend.text.spec import AddedToken

# Letters of the main scripts. NFC leaves each a letter, whatever comes before it.
_LETTER_OR_DIGIT = "[0-9A-Za-zα-ωа-яא-תا-غक-नก-ฮぁ-ん一-龥가-힣]"
_SEPARATORS = ' \n,.:;"/+)、。，'
_WINDOW_BYTES = 128


class Cutter:
    def __init__(self, added_tokens: Sequence[AddedToken], piece_bytes: int) -> None:
        """`added_tokens` has each token in every spelling that is sought."""
        # An `rstrip` token takes the white space after it.
        joined = "\0".join(token.content + after * token.rstrip for token in added_tokens for after in " \n")
        free = [s for s in _SEPARATORS if not re.search(_LETTER_OR_DIGIT + re.escape(s), joined)]
        separator = f"[{re.escape(''.join(free))}]" if free else "(?!)"
        self._find_cut = re.compile(f"{_LETTER_OR_DIGIT}(?={separator})").search
        self.piece_bytes = piece_bytes

    def pieces(self, text: bytes) -> Iterator[bytes]:
        """A piece runs on until there is a cut. Only short windows are searched, as that holds the GIL."""
        start, at = 0, self.piece_bytes
        while at < len(text):
            window = text[at : at + _WINDOW_BYTES].decode(errors="surrogateescape")
            if cut := self._find_cut(window):
                end = at + len(window[: cut.end()].encode(errors="surrogateescape"))
                yield text[start:end]
                start, at = end, end + self.piece_bytes
            else:
                at += self.piece_bytes // 8 + 1
        yield text[start:]
