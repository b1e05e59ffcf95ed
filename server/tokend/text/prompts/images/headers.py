"""What Pillow would make of a file, from its header alone. Errors are the end of a sentence."""

import contextlib
import io
import struct
import warnings
from typing import NamedTuple

from PIL import Image, ImageOps

from tokend.errors import InvalidInput

# Pillow warns of each flaw in a caller's metadata, which would fill the log.
warnings.filterwarnings("ignore", module=r"PIL\.")

_FORMATS = ("JPEG", "PNG", "WEBP", "GIF")
# Each takes a step of Python, and can be as small as a byte. Real files have tens, or thousands in a PNG.
_MAX_BLOCKS = 1 << 14
_PNG, _GIF = b"\x89PNG\r\n\x1a\n", b"GIF8"
_CHUNK = struct.Struct(">I4s")
# An empty IDAT chunk, where Pillow stops reading.
_NO_PIXELS = b"\0\0\0\0IDAT\x35\xaf\x06\x1e"
_ORIENTATION_KEYS = ("exif", "Raw profile type exif", "xmp", "XML:com.adobe.xmp")
# By type, or by keyword for those of text.
_KEPT_CHUNKS = {b"IHDR", b"PLTE", b"tRNS", b"eXIf", b"transparency", *map(str.encode, _ORIENTATION_KEYS)}


class Header(NamedTuple):
    # Once the image is upright.
    width: int
    height: int
    # Whether it is RGB with no transparency, which vLLM need not convert.
    is_plain_rgb: bool


def read_header(file: bytes) -> Header:
    try:
        short = (
            _png_header(file) if file.startswith(_PNG) else _gif_header(file) if file[:4] == _GIF else file
        )
        image = Image.open(reader := _BoundedReader(short), formats=_FORMATS)
    except InvalidInput:
        raise
    except Image.DecompressionBombError:
        raise InvalidInput("has more pixels than Pillow, and so vLLM, will open; scale it down") from None
    except Exception:  # Pillow raises many kinds.
        raise InvalidInput("is damaged, or is not a PNG, JPEG, WebP or GIF file; save it as one") from None
    if image.format in ("JPEG", "MPO") and file.rfind(b"\xff\xd9", reader.tell()) < 0:
        raise _cut_short()
    width, height = image.size[::-1] if _is_sideways(image) else image.size
    return Header(width, height, image.mode == "RGB" and "transparency" not in image.info)


def _is_sideways(image: Image.Image) -> bool:
    """Pillow turns two pixels with the same metadata. Where it fails, vLLM leaves the image as it is."""
    if any(key in image.info for key in _ORIENTATION_KEYS):
        probe = Image.new("L", (2, 1))
        probe.info = image.info
        with contextlib.suppress(Exception):
            return ImageOps.exif_transpose(probe).width == 1
    return False


class _BoundedReader(io.BytesIO):
    _reads = 0

    def read(self, size: int | None = -1, /) -> bytes:
        self._reads += 1
        if self._reads > _MAX_BLOCKS:
            raise _too_many_blocks()
        return super().read(size)


def _png_header(file: bytes) -> bytes:
    """The chunks that matter. Some may follow the pixels, which Pillow would decode to get there."""
    kept: dict[bytes, bytes] = {}
    start, seen = len(_PNG), set[bytes]()
    for _ in range(_MAX_BLOCKS):
        length, kind = _CHUNK.unpack_from(file, start) if start + _CHUNK.size <= len(file) else (0, b"IEND")
        if kind == b"IEND" or (kind == b"fcTL" and b"IDAT" in seen):
            if b"IDAT" not in seen:
                raise _cut_short()
            return b"".join([_PNG, *kept.values(), _NO_PIXELS])
        body = start + _CHUNK.size
        end = body + length + 4
        if body + length > len(file):
            raise _cut_short()
        name = file[body : body + 32].partition(b"\0")[0] if kind in (b"tEXt", b"zTXt", b"iTXt") else kind
        if name in _KEPT_CHUNKS:
            kept[name] = file[start:end]
        seen.add(kind)
        start = end
    raise _too_many_blocks()


def _gif_header(file: bytes) -> bytes:
    """Without its extensions: one of them has Pillow fill a buffer as large as the image."""
    palette_end = position = 13 + (3 << (file[10] & 7) + 1 if file[10] & 0x80 else 0)
    in_extension = False
    for _ in range(_MAX_BLOCKS):
        byte = file[position]
        if in_extension:
            position, in_extension = position + 1 + byte, byte > 0
        elif byte == ord("!"):
            position, in_extension = position + 2, True
        elif byte == ord(","):
            return file[:palette_end] + file[position : position + 1024]
        else:
            position += 1
    raise _too_many_blocks()


def _cut_short() -> InvalidInput:
    return InvalidInput("is cut short; send the whole file")


def _too_many_blocks() -> InvalidInput:
    return InvalidInput(f"is made of more than {_MAX_BLOCKS} blocks; save it again")
