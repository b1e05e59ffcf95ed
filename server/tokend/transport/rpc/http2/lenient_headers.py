"""Mends request headers that gRPC's own servers accept, and on which libnghttp2 resets the stream.

grpc-java on a unix socket puts the path in :authority, and metadata may have a space at either end. The
binding has no option for either. HPACK is stateful, so all of a connection's header blocks are rewritten or
none are, and in Python that costs more than a short call: the connection's first call decides.
"""

import re
import struct

import hpack

from tokend.transport.acceptor import MAX_HEADER_BYTES

_PREFACE_BYTES, _FRAME_BYTES, _FRAMES_PER_BLOCK = 24, 16384, 5
# The length and type in one word, the flags, and the stream.
_FRAME = struct.Struct(">IBI")
_HEADERS, _CONTINUATION = 1, 9
_END_STREAM, _END_HEADERS, _PADDED, _PRIORITY = 0x1, 0x4, 0x8, 0x20
_AUTHORITY = re.compile(rb"[\w.~!$&'()*+,;=:@%\[\]-]+")


class BrokenFrames(Exception):
    """The connection cannot go on."""


class LenientHeaders:
    def __init__(self) -> None:
        # None until the first call. Once it is False, `feed` has given back all that it held.
        self.is_needed: bool | None = None
        self._decoder = hpack.Decoder(MAX_HEADER_BYTES)
        self._pending = bytearray()
        # How many more bytes pass as they are.
        self._passing = _PREFACE_BYTES

    def feed(self, data: bytes) -> bytes:
        """What libnghttp2 should get. A header block is held back until it is whole."""
        pending, parts = self._pending, []
        pending += data
        while pending and self.is_needed is not False:
            if self._passing:
                parts.append(passed := pending[: self._passing])
                self._passing -= len(passed)
                del pending[: len(passed)]
            elif len(pending) < _FRAME.size:
                break
            elif pending[3] != _HEADERS:
                self._passing = _FRAME.size + (_FRAME.unpack_from(pending)[0] >> 8)
            elif whole := self._whole_block():
                block, end = whole
                if rewritten := self._rewrite(block):
                    parts.append(rewritten)
                    del pending[:end]
            else:
                break
        if self.is_needed is False:
            parts.append(pending)
        return b"".join(parts)

    def _whole_block(self) -> tuple[bytes, int] | None:
        """The header block that starts `_pending`, and where its last frame ends."""
        pending, block, end = self._pending, b"", 0
        for _ in range(_FRAMES_PER_BLOCK):
            if len(pending) < end + _FRAME.size:
                return None
            word, flags, _ = _FRAME.unpack_from(pending, end)
            start, is_first = end + _FRAME.size, not end
            end = start + (word >> 8)
            if word >> 8 > _FRAME_BYTES or not (is_first or word & 0xFF == _CONTINUATION):
                raise BrokenFrames
            if len(pending) < end:
                return None
            fragment = pending[start:end]
            if is_first and flags & _PADDED and fragment:
                fragment = fragment[1 : len(fragment) - fragment[0]]
            block += fragment[5:] if is_first and flags & _PRIORITY else fragment
            if flags & _END_HEADERS:
                return block, end
        raise BrokenFrames

    def _rewrite(self, block: bytes) -> bytearray | None:
        try:
            fields = [(field[0], field[1]) for field in self._decoder.decode(block, raw=True)]
        except hpack.HPACKError:
            raise BrokenFrames from None
        mended = [(name, _mend(name, value)) for name, value in fields]
        self.is_needed = self.is_needed or mended != fields
        if not self.is_needed:
            return None
        block = hpack.Encoder().encode([(name, value, True) for name, value in mended], huffman=False)
        _, flags, stream = _FRAME.unpack_from(self._pending)
        frames, kind, flags = bytearray(), _HEADERS, flags & _END_STREAM
        for start in range(0, len(block) or 1, _FRAME_BYTES):
            fragment = block[start : start + _FRAME_BYTES]
            flags |= _END_HEADERS if start + _FRAME_BYTES >= len(block) else 0
            frames += _FRAME.pack(len(fragment) << 8 | kind, flags, stream) + fragment
            kind, flags = _CONTINUATION, 0
        return frames


def _mend(name: bytes, value: bytes) -> bytes:
    if name == b":authority" and not _AUTHORITY.fullmatch(value):
        return b"localhost"  # Nothing reads it.
    return value.strip(b" \t")
