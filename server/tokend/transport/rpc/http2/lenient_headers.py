"""Mends request headers that gRPC's own servers accept, and on which libnghttp2 resets the stream.

grpc-java on a unix socket puts the path in :authority, and metadata may have a space at either end. The
binding has no option for either. HPACK is stateful, so all of a connection's header blocks are rewritten or
none are, and in Python that costs more than a short call: the connection's first call decides. A block of
more than one frame is never rewritten, since decoding it would hold the loop; gRPC allows none so large.
"""

import re
import struct

import hpack

from tokend.transport.acceptor import MAX_HEADER_BYTES

_PREFACE_BYTES, _FRAME_BYTES = 24, 16384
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
                self._passing = _frame_size(pending)
            elif not pending[4] & _END_HEADERS or _frame_size(pending) > _FRAME.size + _FRAME_BYTES:
                if self.is_needed:
                    raise BrokenFrames
                self.is_needed = False
            elif len(pending) < (end := _frame_size(pending)):
                break
            elif rewritten := self._rewrite(pending[:end]):
                parts.append(rewritten)
                del pending[:end]
        if self.is_needed is False:
            parts.append(pending)
        return b"".join(parts)

    def _rewrite(self, frame: bytearray) -> bytearray | None:
        (_, flags, stream), block = _FRAME.unpack_from(frame), bytes(frame[_FRAME.size :])
        if flags & _PADDED and block:
            block = block[1 : len(block) - block[0]]
        if flags & _PRIORITY:
            block = block[5:]
        try:
            fields = [(field[0], field[1]) for field in self._decoder.decode(block, raw=True)]
        except hpack.HPACKError:
            raise BrokenFrames from None
        mended = [(name, _mend(name, value)) for name, value in fields]
        self.is_needed = self.is_needed or mended != fields
        if not self.is_needed:
            return None
        block = hpack.Encoder().encode([(name, value, True) for name, value in mended], huffman=False)
        frames, kind, flags = bytearray(), _HEADERS, flags & _END_STREAM
        for start in range(0, len(block) or 1, _FRAME_BYTES):
            fragment = block[start : start + _FRAME_BYTES]
            flags |= _END_HEADERS if start + _FRAME_BYTES >= len(block) else 0
            frames += _FRAME.pack(len(fragment) << 8 | kind, flags, stream) + fragment
            kind, flags = _CONTINUATION, 0
        return frames


def _frame_size(start: bytearray) -> int:
    return _FRAME.size + int.from_bytes(start[:3])


def _mend(name: bytes, value: bytes) -> bytes:
    if name == b":authority" and not _AUTHORITY.fullmatch(value):
        return b"localhost"  # Nothing reads it.
    return value.strip(b" \t")
