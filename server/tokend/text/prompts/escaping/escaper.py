"""Content escaping: only the renderer's own control tokens get their ids. The text does not change.

Backends cannot be told to overlook a token that is not special. So the prompt is cut in the middle of
each marker that came from the caller, and the pieces are encoded apart. The ids are then checked, since
a normalizer or the vocabulary itself could still make a control token out of other text.
"""

import re
from collections.abc import Iterator

import numpy as np

from tokend.errors import InvalidInput, checked
from tokend.text.model import Model
from tokend.text.prompts.escaping.controls import control_tokens, longest_of

# Starts and ends in bytes, in order.
Spans = list[tuple[int, int]]

# Each piece costs far more than its few bytes of text.
MAX_MARKERS = 100_000
# A search holds the GIL, so it covers this much at a time.
WINDOW_BYTES = 64 << 10


class Escaper:
    def __init__(self, model: Model, own_text: str) -> None:
        """`own_text` is all that the renderer itself can write."""
        self.controls = controls = {token.content: token.id for token in control_tokens(model, own_text)}
        self._backend = model.backend
        self._ids = {text.encode(): token_id for text, token_id in controls.items()}
        self._cuts = {text.encode(): _cut_in(text, controls) for text in controls}
        self._longest = max(map(len, self._ids), default=0)
        # One pattern for each first character: `re` scans for a literal far faster than for a set.
        self._markers = [
            re.compile(longest_of(text for text in controls if text[0] == first).encode())
            for first in sorted({text[0] for text in controls})
        ]
        self._is_control = np.zeros(model.backend.vocab_size, np.bool_)
        self._is_control[list(controls.values())] = True
        # Any character outside the vocabulary gives this one.
        unknown = model.pipeline["model"].get("unk_token") or model.special_tokens.get("unk_token")
        if unknown in controls and unknown not in own_text:
            self._is_control[controls[unknown]] = False
        # A piece is encoded after this text, so that no pipeline takes it for a start and adds a space.
        self._context = b"\0" if any(token.content == "\n" for token in model.added_tokens) else b"\n"
        self._context_ids = self._ids_of(self._context)
        if not self._context_ids:
            self._context = b""
        halves = self._ids_of(b"a") + self._ids_of(self._context + b">")[len(self._context_ids) :]
        cut, whole = model.decode([halves, self._ids_of(b"a>")], skip_special_tokens=False)
        self._cuts_keep_text = cut == whole

    def encode(self, prompt: bytes, own: Spans, split_special_tokens: bool, threads: int) -> bytes:
        """`own` are the control tokens that the renderer wrote."""
        cuts = self.cuts(prompt, own)
        pieces = [prompt[start:end] for start, end in zip([0, *cuts], [*cuts, len(prompt)], strict=True)]
        pieces[1:] = [self._context + piece for piece in pieces[1:]]
        results = self._backend.encode(
            pieces, add_special_tokens=False, split_special_tokens=split_special_tokens, threads=threads
        )
        first, *rest = map(checked, results)
        if not all(self._cuts_keep_text and ids.startswith(self._context_ids) for ids in rest):
            raise InvalidInput(
                "content cannot be escaped, because this tokenizer cannot encode one of its markers in "
                "two parts; remove the control tokens from the content"
            )
        joined = b"".join([first, *(ids[len(self._context_ids) :] for ids in rest)])
        ids = np.frombuffer(joined, "<u4")
        allowed = (self._ids[prompt[start:end]] for start, end in own)
        for token_id in ids[self._is_control.take(ids)].tolist():
            if token_id not in allowed:
                raise InvalidInput(
                    f"content cannot be escaped, because this tokenizer makes the control token "
                    f"{self._backend.token(token_id)!r} out of text that only resembles it; remove that text"
                )
        return joined

    def _ids_of(self, text: bytes) -> bytes:
        [ids] = self._backend.encode([text], add_special_tokens=False, split_special_tokens=False)
        return ids if isinstance(ids, bytes) else b""

    def cuts(self, prompt: bytes, own: Spans) -> list[int]:
        return sorted({cut for markers in self._markers for cut in self._find_cuts(markers, prompt, own)})

    def _find_cuts(self, markers: re.Pattern[bytes], prompt: bytes, spans: Spans) -> list[int]:
        cuts: list[int] = []
        own = iter(spans)
        beyond = (len(prompt), len(prompt) + 1)
        own_start, own_end = next(own, beyond)
        for marker in self._matches(markers, prompt):
            start, end = marker.span()
            while own_end <= start:
                own_start, own_end = next(own, beyond)
            if start < own_start:
                cuts.append(min(start + self._cuts[marker[0]], own_start))
            elif end > own_end:
                cuts.append(own_end)
            if len(cuts) > MAX_MARKERS:
                raise InvalidInput(f"the chat has over {MAX_MARKERS} control tokens to escape; send fewer")
        return cuts

    def _matches(self, markers: re.Pattern[bytes], prompt: bytes) -> Iterator[re.Match[bytes]]:
        for position in range(0, len(prompt), WINDOW_BYTES):
            end = position + WINDOW_BYTES
            while (marker := markers.search(prompt, position, end + self._longest)) and marker.start() < end:
                yield marker
                # Markers may overlap, so each search resumes just after the start of the last.
                position = marker.start() + 1


def _cut_in(marker: str, controls: dict[str, int]) -> int:
    """A byte position inside the marker, and inside any shorter one with which it begins.

    After the last letter if possible: tokenizers break there anyway, so the ids are the natural ones.
    """
    shortest = next(marker[:end] for end in range(1, len(marker) + 1) if marker[:end] in controls)
    inside = range(len(shortest) - 1, 0, -1)
    cut = next((end for end in inside if shortest[end - 1].isalnum() and not shortest[end].isalnum()), 1)
    return len(shortest[:cut].encode())
