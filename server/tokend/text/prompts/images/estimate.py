"""What a request's images will cost, judged from its JSON before that is parsed."""

import re
from typing import NamedTuple

from msgspec import Raw

from tokend.errors import InvalidInput

# A data URL, or the `data` of Anthropic's source with a format's signature. In a text, a quote is escaped.
_INLINE = re.compile(rb'(?<!\\)"data(?::image|"\s{0,9}:\s{0,9}"(?:\\?/9j|iVBOR|UklGR|R0lGO))')
_MOST_STRINGS = 4096
# As text, this much base64 would overflow the context of any of these models.
_MOST_STRAY_BYTES = 512 << 10
# The string, its copies on the way to the decoder, and the file.
COST_PER_INLINE_BYTE = 4


class Estimate(NamedTuple):
    # Bytes of the request that look like images, and so will not be encoded.
    inline_bytes: int = 0
    # The most ids that the images can become.
    tokens: int = 0


NO_IMAGES = Estimate()


def scan(buffer: bytes | Raw) -> tuple[int, int]:
    """The bytes of base64, and at least the number of images. It skips the base64 with memchr."""
    json = bytes(buffer)
    # The search skips by the last letter, and "g" is rare.
    if b'"imag' not in json:
        return 0, 0
    inline = parts = position = 0
    for _ in range(_MOST_STRINGS):
        if (start := json.find(b'"data', position)) < 0:
            break
        parts += json.count(b'"image', position, start)
        position = start + 1
        if (opening := _INLINE.match(json, start)) and (end := json.find(b'"', opening.end())) > 0:
            inline, position = inline + end - opening.end(), end
    return inline, parts + json.count(b'"image', position)


def check_estimate(estimated_bytes: int, inline_bytes: int) -> None:
    """Otherwise a text could pass for an image, and be encoded with no memory set aside for it."""
    if estimated_bytes - inline_bytes > _MOST_STRAY_BYTES:
        raise InvalidInput(
            f"the chat has {estimated_bytes - inline_bytes} bytes of base64 images outside its image parts, "
            "which is too much to encode as text; put each in an image part of a user's message"
        )
