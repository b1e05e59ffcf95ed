"""Seeded image files of every format, mode and orientation. Their pixels are plain, to keep them small."""

import base64
import io
import struct
from functools import cache
from random import Random
from typing import Any

from PIL import ExifTags, Image, PngImagePlugin

from conformance.cases.values import chance, weighted

MODES = {
    "JPEG": ("RGB", "RGB", "L", "CMYK"),
    "PNG": ("RGB", "RGB", "RGBA", "L", "LA", "P", "1", "I;16"),
    "WEBP": ("RGB", "RGBA"),
    "GIF": ("P", "L"),
    "MPO": ("RGB",),
}
# Compressors differ by version and CPU, and a recording holds hashes of the files. So PNGs are stored.
_LARGEST_PNG = 40_000
_XMP = '<x:xmpmeta xmlns:x="adobe:ns:meta/"><rdf:Description tiff:Orientation="{}"/></x:xmpmeta>'


@cache
def data_url(seed: int) -> str:
    kind, file = image_file(Random(f"image {seed}"))
    return f"data:image/{kind.lower()};base64,{base64.b64encode(file).decode()}"


def image_file(random: Random) -> tuple[str, bytes]:
    size = _size(random)
    weights = {"JPEG": 4, "GIF": 1.0}
    if size[0] * size[1] <= _LARGEST_PNG:
        weights |= {"PNG": 12, "WEBP": 4, "MPO": 0.5}
    kind = weighted(random, weights)
    mode = random.choice(MODES[kind])
    first, second = (_picture(random, mode, size) for _ in range(2))
    options: dict[str, Any] = {"compress_level": 0, "lossless": chance(random, 0.5), "method": 0}
    if kind == "MPO" or (kind != "JPEG" and size[0] * size[1] <= _LARGEST_PNG and chance(random, 0.15)):
        options |= {"save_all": True, "append_images": [second], "disposal": 2 if kind == "GIF" else 0}
    if kind in ("PNG", "GIF") and mode in ("RGB", "L", "P") and chance(random, 0.3):
        options["transparency"] = (1, 2, 3) if mode == "RGB" else 0
    if kind == "JPEG":
        options["progressive"] = chance(random, 0.2)
    if kind != "GIF" and chance(random, 0.5):
        options |= _orientation(random, kind)
    first.save(file := io.BytesIO(), kind, **options)
    is_late = kind == "PNG" and chance(random, 0.4)
    return kind, _with_metadata_last(file.getvalue()) if is_late else file.getvalue()


def _size(random: Random) -> tuple[int, int]:
    tiny, small = (
        (random.randint(1, 5), random.randint(1, 40)),
        (random.randint(20, 260), random.randint(20, 150)),
    )
    thin, medium = (
        (random.randint(300, 3500), random.randint(1, 60)),
        (random.randint(250, 1400), random.randint(250, 720)),
    )
    size = weighted(random, {tiny: 3, small: 8, thin: 3, medium: 5, (1280, 720): 0.3, (5000, 3700): 0.15})
    return size if chance(random, 0.5) else (size[1], size[0])


def _picture(random: Random, mode: str, size: tuple[int, int]) -> Image.Image:
    bands = Image.getmodebands(mode)
    return Image.new(mode, size, tuple(random.randbytes(bands)) if bands > 1 else random.randrange(256))


def _orientation(random: Random, kind: str) -> dict[str, Any]:
    orientation = random.choice([0, 1, 2, 3, 4, 5, 6, 6, 7, 8, 8, 9])
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation], exif[ExifTags.Base.Make] = orientation, "Camera"
    place = weighted(random, {"exif": 6, "xmp": 2, "text": 1, "broken": 1})
    if place == "broken":
        return {"exif": exif.tobytes()[: random.randrange(8, 40)]}
    if place == "exif":
        return {"exif": exif}
    if kind != "PNG":
        return {"xmp": _XMP.format(orientation).encode()}
    texts = PngImagePlugin.PngInfo()
    if place == "xmp":
        texts.add_itxt("XML:com.adobe.xmp", _XMP.format(orientation))
    else:
        texts.add_text("Raw profile type exif", f"\nexif\n{len(exif.tobytes()):8}\n{exif.tobytes().hex()}\n")
    return {"pnginfo": texts}


def _with_metadata_last(png: bytes) -> bytes:
    chunks, start = [], 8
    while start < len(png):
        chunks.append(png[start : (start := start + 12 + struct.unpack_from(">I", png, start)[0])])
    late = [chunk for chunk in chunks if chunk[4:8] in (b"eXIf", b"tEXt", b"iTXt")]
    return b"".join([png[:8], *(chunk for chunk in chunks[:-1] if chunk not in late), *late, chunks[-1]])
