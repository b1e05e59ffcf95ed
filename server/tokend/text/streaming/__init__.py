"""Ids to text as they are generated.

Where the bytes are valid UTF-8, a sequence's pieces join to exactly what Decode gives. Where they are
not, the bytes that belong to no character become U+FFFD and every whole character stands. How the ids
are split into steps never matters.

`stages` are the library's decoders, a token at a time; `chain` strings them together; `stops` finds stop
strings; `sequence` is one generation's state.
"""

from tokend.text.streaming.detokenizer import Detokenizer
from tokend.text.streaming.sequence import Sequence, step_each

__all__ = ["Detokenizer", "Sequence", "step_each"]
