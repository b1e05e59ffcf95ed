"""vLLM's hash of an image, by which its caches and a router know it."""

import struct
from collections.abc import Iterator
from typing import Any

from blake3 import blake3

from tokend.text.image_family import OTHER_MEDIA_KWARGS
from tokend.text.spec import Json

_NONE, _LIST, _MAP, _LEAF = b"\0", b"\1", b"\2", b"\3"
_CONVERSION = {"image_mode": "RGB", "rgba_background_color": [255, 255, 255]}
_length = struct.Struct("<Q").pack


def hash_of_file(file: bytes, is_plain_rgb: bool, model: str, kwargs: Json) -> str:
    content = file if is_plain_rgb else {"io_config": _CONVERSION, "data": file}
    return _digest([_LEAF, *_entry("image", content)], model, _image_kwargs(kwargs))


def hash_of_uuid(uuid: str, model: str, kwargs: Json) -> str:
    kwargs = _image_kwargs(kwargs)
    return _digest([*_value(uuid)], model, kwargs) if kwargs else f"uuid:{uuid}"


def _image_kwargs(kwargs: Json) -> Json:
    return {name: value for name, value in kwargs.items() if name not in OTHER_MEDIA_KWARGS}


def _digest(image: list[bytes], model: str, kwargs: Json) -> str:
    pieces = [*_framed(b"image"), *image]
    if kwargs:
        pieces += _entry("mm_processor_kwargs", kwargs)
    digest = blake3()
    for piece in (*pieces, *_entry("model_id", model)):
        digest.update(piece)
    return f"content:{digest.hexdigest()}"


def _entry(key: str, value: Any) -> Iterator[bytes]:
    yield from _framed(key.encode())
    yield from _value(value)


def _value(value: Any) -> Iterator[bytes]:
    if value is None:
        yield _NONE
    elif isinstance(value, list):
        yield _LIST + _length(len(value))
        for item in value:
            yield from _value(item)
    elif isinstance(value, dict):
        yield _MAP + _length(len(value))
        for key, item in value.items():
            yield from _entry(key, item)
    else:
        yield _LEAF
        yield from _framed(_leaf(value))


def _leaf(value: bytes | str | float) -> bytes:
    if isinstance(value, bytes):
        return value
    if isinstance(value, str):
        return value.encode()
    return struct.pack("?" if isinstance(value, bool) else "<q" if isinstance(value, int) else "<d", value)


def _framed(data: bytes) -> tuple[bytes, bytes]:
    return _length(len(data)), data
