"""An image part's size and hash. Nothing is fetched. Only this file and those it imports need the extra."""

from typing import NamedTuple

import pybase64

from tokend.errors import InvalidInput, OverLimit
from tokend.text.prompts.images.hashes import hash_of_file, hash_of_uuid
from tokend.text.prompts.images.headers import read_header
from tokend.text.prompts.images.parts import is_data_url
from tokend.text.prompts.request_limits import RequestLimits
from tokend.text.refusals import NeedsEngine
from tokend.text.spec import Json

_LONGEST_UUID = 1024


class Image(NamedTuple):
    width: int
    height: int
    hash: str
    # Of its base64, if the request holds the file.
    inline_bytes: int


def read_image(part: Json, model: str, kwargs: Json, limits: RequestLimits) -> Image:
    """`model` and `kwargs` go into the hash. Errors are the end of a sentence."""
    url, uuid = part.get("image_url"), part.get("uuid")
    url = url.get("url") if isinstance(url, dict) else url
    if uuid is not None and not (isinstance(uuid, str) and len(uuid) <= _LONGEST_UUID):
        raise InvalidInput(f"has a uuid that is not a string of at most {_LONGEST_UUID} characters")
    if isinstance(url, str) and is_data_url(url):
        header = read_header(file := _decode(url, limits))
        if uuid is None:
            digest = hash_of_file(file, header.is_plain_rgb, model, kwargs)
        else:
            digest = hash_of_uuid(uuid, model, kwargs)
        image = Image(header.width, header.height, digest, len(url))
    else:
        width, height = part.get("width"), part.get("height")
        if not (type(width) is type(height) is int and width > 0 and height > 0 and uuid is not None):
            raise NeedsEngine(
                "is not in the request, and tokend fetches no URL and reads no path; send it as base64, "
                'such as "image_url": {"url": "data:image/png;base64,..."}, or give the part a "width" and '
                'a "height" in pixels, and a "uuid" for its hash'
            )
        image = Image(width, height, hash_of_uuid(uuid, model, kwargs), 0)
    if image.width * image.height > limits.max_image_pixels:
        raise OverLimit("has a number of pixels that", limits.max_image_pixels, "--max-image-pixels")
    return image


def _decode(url: str, limits: RequestLimits) -> bytes:
    comma = url.find(",")
    if comma < 0 or not url.endswith(";base64", 0, comma):
        raise InvalidInput("has a data URL that is not base64; write it as data:image/png;base64,...")
    if (size := (len(url) - comma - 1) * 3 // 4 - url.count("=", -2)) > limits.max_image_bytes:
        raise OverLimit(f"has {size} bytes, which", limits.max_image_bytes, "--max-image-bytes")
    try:
        # Validating is the fast way, and is also what vLLM does.
        return pybase64.b64decode(url[comma + 1 :], validate=True)
    except ValueError:
        raise InvalidInput("is not valid base64; send it padded, with no line breaks") from None
