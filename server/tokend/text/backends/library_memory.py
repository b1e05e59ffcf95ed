"""The peak memory of `tokenizers`, from what `make engine-memory` measures on each kind of pipeline."""

import math

from tokend.text.spec import Json, is_byte_level, steps_of

# For each byte of text. The worst text is one long word, which the model holds whole, symbol by symbol.
_BY_MODEL = {"BPE": 72, "Unigram": 115, "WordPiece": 40, "WordLevel": 40}
# Some characters grow when normalized, and the model then works on the longer text.
_BY_NORMALIZER = {"NFC": 2.2, "NFD": 2.5, "NFKC": 9, "NFKD": 9, "Precompiled": 3.1, "Lowercase": 1.5}


def memory_per_byte(pipeline: Json, model_type: str) -> int:
    growth = [_BY_NORMALIZER.get(step.get("type", ""), 1) for step in steps_of(pipeline, "normalizer")]
    return math.ceil(_BY_MODEL[model_type] * max(growth, default=1))


def memory_per_id(pipeline: Json, longest_token: int) -> int:
    """The text exists four times over, once as a `str` that may take four bytes for each character."""
    # Decoders other than the byte-level one also make a string of each token.
    return (50 if is_byte_level(pipeline) else 200) + 9 * longest_token
