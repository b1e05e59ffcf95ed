"""Ids to text as they are generated.

Where the bytes are valid UTF-8, a sequence's pieces join to exactly what Decode gives. Where they are
not, the bytes that belong to no character become U+FFFD and every whole character stands. How the ids
are split into steps never matters.

`stages` are the library's decoders, a token at a time; `chain` strings them together; `token_decoder`
runs it on ids; `stops` finds stop strings; `generation` is the state of one sequence.
"""

from tokend.text.streaming.detokenizer import Detokenizer
from tokend.text.streaming.generation import Generation, step_each

__all__ = ["Detokenizer", "Generation", "step_each"]
