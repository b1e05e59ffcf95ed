"""What Pillow would make of a file, from its header alone. Errors are the end of a sentence.

Pillow parses all that it meets, at any cost. So it is given only the blocks that matter. EXIF and XMP do
not: they can turn an image, but every family gives it the same ids either way up.
"""

import io
import re
import struct
import warnings
import zlib
from typing import NamedTuple

from PIL import Image

from tokend.errors import InvalidInput
from tokend.text.refusals import NeedsEngine

# Pillow warns of each flaw in a caller's metadata, which would fill the log.
warnings.filterwarnings("ignore", module=r"PIL\.")

_FORMATS = ("JPEG", "PNG", "WEBP", "GIF")
# Each takes a step of Python, and can be as small as a byte. Real files have tens, or thousands in a PNG.
_MAX_BLOCKS = 1 << 14
_PNG, _GIF, _JPEG = b"\x89PNG\r\n\x1a\n", b"GIF8", b"\xff\xd8\xff"

_CHUNK = struct.Struct(">I4s")
_CHUNK_TYPE = re.compile(rb"\w{4}")
# An empty IDAT chunk, where Pillow stops reading.
_NO_PIXELS = b"\0\0\0\0IDAT\x35\xaf\x06\x1e"
# By type, or by keyword for those of text. After the pixels, IHDR and PLTE have no effect.
_LATE_CHUNKS = {b"tRNS", b"transparency"}
_EARLY_CHUNKS = {b"IHDR", b"PLTE", *_LATE_CHUNKS}

_START_OF_SCAN = 0xDA
_METADATA_MARKERS = {*range(0xE0, 0xF0), 0xFE}
_MARKERS_WITH_LENGTH = {*range(0xC0, 0xD0), *range(0xDA, 0xE0), *_METADATA_MARKERS} - {0xC8}
# Real files have under 2 KiB of tables before their first scan.
_MAX_TABLE_BYTES = 16 << 10


class Header(NamedTuple):
    width: int
    height: int
    # Whether it is RGB with no transparency, which vLLM need not convert.
    is_plain_rgb: bool


def read_header(file: bytes) -> Header:
    is_known = file.startswith((_JPEG, _PNG, _GIF, b"RIFF"))
    try:
        if file.startswith(_JPEG):
            file = _jpeg_header(file)
        elif file.startswith(_PNG):
            file = _png_header(file)
        elif file.startswith(_GIF):
            file = _gif_header(file)
        elif file.startswith(b"RIFF"):
            _check_webp_chunks(file)
        image = Image.open(io.BytesIO(file), formats=_FORMATS)
    except InvalidInput:
        raise
    except Image.DecompressionBombError:
        raise InvalidInput("has more pixels than Pillow, and so vLLM, will open; scale it down") from None
    except Exception:  # Pillow raises many kinds.
        # vLLM opens other formats too.
        refusal = InvalidInput if is_known else NeedsEngine
        raise refusal("is damaged, or is not a PNG, JPEG, WebP or GIF file; save it as one") from None
    return Header(*image.size, image.mode == "RGB" and "transparency" not in image.info)


def _jpeg_header(file: bytes) -> bytes:
    """The segments up to the first scan, without the metadata."""
    tables, start = file[:2], 2
    for _ in range(_MAX_BLOCKS):
        if (start := file.find(b"\xff", start, -3)) < 0:
            raise _cut_short()
        marker, length = struct.unpack_from(">BH", file, start + 1)
        if marker not in _MARKERS_WITH_LENGTH:
            start += 1
            continue
        end = start + 2 + max(length, 2)
        if marker not in _METADATA_MARKERS:
            tables += file[start:end]
        if len(tables) > _MAX_TABLE_BYTES:
            raise InvalidInput(f"has over {_MAX_TABLE_BYTES} bytes of JPEG tables; save it again")
        start = end
        if marker == _START_OF_SCAN:
            if file.rfind(b"\xff\xd9", start) < 0:
                raise _cut_short()
            return tables
    raise _too_many_blocks()


def _png_header(file: bytes) -> bytes:
    """The chunks that matter. Some may follow the pixels, which Pillow would decode to get there.

    Once it has the pixels, Pillow checks no CRC, and takes what is not a chunk for the end of the file.
    """
    kept: dict[bytes, bytes] = {}
    start, seen = len(_PNG), set[bytes]()
    for _ in range(_MAX_BLOCKS):
        length, kind = _CHUNK.unpack_from(file, start) if start + _CHUNK.size <= len(file) else (0, b"IEND")
        is_late = b"IDAT" in seen
        is_next_frame = is_late and kind == b"fcTL" and b"acTL" in seen
        body = start + _CHUNK.size
        end = body + length
        is_junk = is_late and kind != b"IDAT" and (end > len(file) or not _CHUNK_TYPE.match(kind))
        if kind == b"IEND" or is_next_frame or is_junk:
            if not is_late:
                raise _cut_short()
            return b"".join([_PNG, *kept.values(), _NO_PIXELS])
        # If the file ends as it should, it is only the length that is wrong.
        if end > len(file) and not (kind == b"IDAT" and file[-8:-4] == b"IEND"):
            raise _cut_short()
        is_text = kind in (b"tEXt", b"zTXt", b"iTXt")
        name = file[body : min(end, body + 32)].partition(b"\0")[0] if is_text else kind
        if name in (_LATE_CHUNKS if is_late else _EARLY_CHUNKS):
            crc = zlib.crc32(file[start + 4 : end]).to_bytes(4, "big") if is_late else file[end : end + 4]
            kept[name] = file[start:end] + crc
        seen.add(kind)
        start = end + 4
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


def _check_webp_chunks(file: bytes) -> None:
    """libwebp lists them all in one call, which holds the GIL."""
    start, end = 12, min(len(file), 8 + int.from_bytes(file[4:8], "little"))
    for _ in range(_MAX_BLOCKS):
        if start + 8 > end:
            return
        kind, length = struct.unpack_from("<4sI", file, start)
        # A frame's own chunks follow its 16 bytes of header.
        start += 8 + (16 if kind == b"ANMF" else length + length % 2)
    raise _too_many_blocks()


def _cut_short() -> InvalidInput:
    return InvalidInput("is cut short; send the whole file")


def _too_many_blocks() -> InvalidInput:
    return InvalidInput(f"is made of more than {_MAX_BLOCKS} blocks; save it again")
