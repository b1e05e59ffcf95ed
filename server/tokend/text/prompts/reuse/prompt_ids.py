"""A prompt's ids, and their JSON, of which a beginning that an earlier prompt shares is not encoded again.

A tokenizer first cuts its input at added tokens, and nothing that follows looks across a cut. So a text can
be cut just before an added token, provided that every occurrence of that token's text is matched whatever
surrounds it. The later segment then begins with the token, which also keeps right the pipelines that treat
the start of the input specially.
"""

import re
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import pairwise
from operator import attrgetter
from typing import Any, NamedTuple

from tokend.errors import checked
from tokend.text.backends.ids_json import ids_to_json
from tokend.text.backends.interface import pack_ids
from tokend.text.model import Model
from tokend.text.prompts.escaping.controls import longest_of
from tokend.text.prompts.reuse.memo import Memo, equal_length
from tokend.text.spec import AddedToken

# Cuts are this far apart, but for those at the very end, where the next prompt will most likely differ.
SEGMENT_BYTES, END_BYTES, _SEGMENT_PIECES = 16 << 10, 256, 128
# Templates that assemble a token from parts do not show it in their text.
_UNWRITTEN_TOKENS = 16
_CUT_BYTES, _PIECE_BYTES = 224, 64


class _Cut(NamedTuple):
    # In the text or the pieces: where it is, and how much another prompt must share for it to hold there.
    place: int
    needs: int
    # The bytes before it, of the ids and of their JSON.
    ids: int = 0
    json: int = 0


class _Earlier(NamedTuple):
    source: Any = b""
    ids: bytes = b""
    json: bytes = b""
    cuts: Sequence[_Cut] = (_Cut(0, 0),)


class PromptIds:
    """Both methods give the ids and, if the memo keeps them and it is wanted, their JSON."""

    def __init__(self, model: Model) -> None:
        self._model, self._encode = model, model.backend.encode
        self._boundaries = cache(self._find_boundaries)

    def of_text(
        self, text: bytes, own_text: str, memo: Memo, wants_json: bool, threads: int
    ) -> tuple[bytes, bytes]:
        """`own_text` is what the renderer can write."""
        earlier: _Earlier = memo.state(("text", wants_json)) or _Earlier()
        kept = earlier.cuts[: _shared_cuts(earlier, text)]
        cuts = [kept[-1], *_cuts_after(kept[-1].needs, text, self._boundaries(own_text))]
        texts = [text[start:end] for start, end in pairwise([*(cut.place for cut in cuts), len(text)])]
        results = self._encode(texts, add_special_tokens=False, split_special_tokens=False, threads=threads)
        new = _joined(text, earlier, kept[:-1], cuts, list(map(checked, results)), wants_json)
        memo.keep(("text", wants_json), state=new, size=_size(new), text=text)
        return new.ids, new.json

    def of_pieces(
        self, pieces: list[int | bytes], size: int, memo: Memo, wants_json: bool, threads: int
    ) -> tuple[bytes, bytes]:
        """`size` is the bytes of their text."""
        earlier: _Earlier = memo.state(("pieces", wants_json)) or _Earlier()
        shared = equal_length(earlier.source, pieces)
        kept = earlier.cuts[: bisect_right(earlier.cuts, shared, key=attrgetter("needs"))]
        start, end = kept[-1].place, len(pieces)
        distinct = set(pieces[start:])
        texts = [piece for piece in distinct if isinstance(piece, bytes)]
        results = self._encode(texts, add_special_tokens=False, split_special_tokens=True, threads=threads)
        ids: dict[int | bytes, bytes] = {each: pack_ids([each]) for each in distinct if isinstance(each, int)}
        ids.update(zip(texts, map(checked, results), strict=True))
        if not memo.messages:
            return b"".join(map(ids.__getitem__, pieces)), b""
        places = sorted({start, *range(start, end, _SEGMENT_PIECES), max(start, end - 2)})
        segments = [b"".join(map(ids.__getitem__, pieces[a:b])) for a, b in pairwise([*places, end])]
        cuts = [kept[-1], *(_Cut(place, place) for place in places[1:])]
        new = _joined(pieces, earlier, kept[:-1], cuts, segments, wants_json)
        memo.keep(("pieces", wants_json), state=new, size=size + _PIECE_BYTES * end + _size(new))
        return new.ids, new.json

    def _find_boundaries(self, own_text: str) -> re.Pattern[bytes]:
        added = self._model.added_tokens
        tokens = [token for token in added if token.content in own_text]
        tokens += [token for token in added if token.special][:_UNWRITTEN_TOKENS]
        texts = [token.content.encode() for token in tokens]
        # A model's config can have every special token taken for plain text.
        alone = self._encode(texts, add_special_tokens=False, split_special_tokens=False)
        safe = [
            token.content
            for token, ids in zip(tokens, alone, strict=True)
            if ids == pack_ids([token.id]) and is_boundary(token, added)
        ]
        return re.compile(longest_of(safe).encode())


def is_boundary(token: AddedToken, added_tokens: Sequence[AddedToken]) -> bool:
    text = token.content
    # Such a first character ends a word, and a run of whitespace, just as the end of the input does.
    if token.normalized or len(text) < 2 or text[0] not in "<[":
        return False
    beginnings = tuple(text[:length] for length in range(1, len(text)))
    # Normalized tokens are sought later, between the others, so they cannot get in the way.
    for other in (other for other in added_tokens if not other.normalized):
        reaches_across = other.content[1:].endswith(beginnings) or text in other.content[1:]
        depends_on_left = other.content.startswith(text) and (other.lstrip or other.single_word)
        if reaches_across or depends_on_left:
            return False
    return True


def _shared_cuts(earlier: _Earlier, text: bytes) -> int:
    """How many of the earlier cuts hold in `text`. No byte that is found equal is compared again."""
    cuts, old = earlier.cuts, memoryview(earlier.source)
    low, high = 1, len(cuts)
    while low < high:
        middle, known = (low + high) // 2, cuts[low - 1].needs
        if text.startswith(old[known : cuts[middle].needs], known):
            low = middle + 1
        else:
            high = middle
    return low


def _cuts_after(position: int, text: bytes, boundaries: re.Pattern[bytes]) -> Iterator[_Cut]:
    ending = max(position, len(text) - END_BYTES)
    # A search holds the GIL, so each covers one segment.
    for start in range(position + SEGMENT_BYTES, ending, SEGMENT_BYTES):
        if found := boundaries.search(text, start, min(start + SEGMENT_BYTES, ending)):
            yield _Cut(*found.span())
    last = [_Cut(*found.span()) for found in boundaries.finditer(text, ending)]
    yield from last[:1] + last[1:][-1:]


def _joined(
    source: Any,
    earlier: _Earlier,
    kept: Sequence[_Cut],
    cuts: list[_Cut],
    segments: list[bytes],
    with_json: bool,
) -> _Earlier:
    """The earlier ids up to the first of `cuts`, and then the segment that starts at each."""
    ids_size, json_size, all_cuts = cuts[0].ids, cuts[0].json, list(kept)
    ids = b"".join([memoryview(earlier.ids)[:ids_size], *segments])
    # Between the brackets, each segment but the first brings its own comma.
    json: list[bytes | memoryview] = [b"[", memoryview(earlier.json)[1 : 1 + json_size]]
    for cut, segment in zip(cuts, segments, strict=True):
        all_cuts.append(_Cut(cut.place, cut.needs, ids_size, json_size))
        if with_json and segment:
            json += (comma := b"," if ids_size else b""), (numbers := memoryview(ids_to_json(segment))[1:-1])
            json_size += len(comma) + len(numbers)
        ids_size += len(segment)
    return _Earlier(source, ids, b"".join([*json, b"]"]) if with_json else b"", all_cuts)


def _size(earlier: _Earlier) -> int:
    return len(earlier.ids) + len(earlier.json) + _CUT_BYTES * len(earlier.cuts)
