"""gRPC's headers, trailers and length-prefixed messages."""

import re
import struct
from collections import deque
from urllib.parse import quote

from tokend.errors import InvalidInput, RequestError

Fields = tuple[tuple[bytes, bytes], ...]

# Whether the message is compressed, and its length.
PREFIX = struct.Struct(">BI")
CONTENT_TYPE = b"application/grpc"
ENCODINGS = (b"identity", b"gzip", b"deflate")
# gRPC asks for the encodings only in answer to a compressed message, and each header costs both ends.
BRIEF_RESPONSE: Fields = ((b":status", b"200"), (b"content-type", CONTENT_TYPE))
RESPONSE: Fields = (*BRIEF_RESPONSE, (b"grpc-accept-encoding", b",".join(ENCODINGS)))
OK: Fields = ((b"grpc-status", b"0"),)

_TIMEOUT = re.compile(rb"([0-9]{1,8})([HMSmun])")
_SECONDS = {b"H": 3600.0, b"M": 60.0, b"S": 1.0, b"m": 1e-3, b"u": 1e-6, b"n": 1e-9}
_PRINTABLE = bytes(range(0x20, 0x7F)).replace(b"%", b"")


def seconds_of(timeout: bytes) -> float:
    if not (parts := _TIMEOUT.fullmatch(timeout)):
        raise InvalidInput("grpc-timeout is malformed; send up to 8 digits and a unit, such as 500m")
    return int(parts[1]) * _SECONDS[parts[2]]


def trailers_of(error: RequestError) -> Fields:
    # HTTP/2 forbids a space at either end of a value.
    message = quote(error.detail.strip(" "), safe=_PRINTABLE).encode()
    return (b"grpc-status", b"%d" % error.status.grpc_code), (b"grpc-message", message)


def only_trailers(error: RequestError, http_status: bytes) -> Fields:
    return (b":status", http_status), *RESPONSE[1:], *trailers_of(error)


class Chunks:
    """Bytes that have arrived in frames, taken out in pieces of any size."""

    __slots__ = ("_chunks", "size")

    def __init__(self) -> None:
        self._chunks: deque[bytes | memoryview] = deque()
        self.size = 0

    def add(self, data: bytes) -> None:
        if len(data) < 256 and self._chunks and len(self._chunks[-1]) < 4096:
            # Or a peer could spend a Python object of ours on every byte of its window.
            self._chunks[-1] = bytes(self._chunks[-1]) + data
        else:
            self._chunks.append(data)
        self.size += len(data)

    def take(self, size: int) -> bytes:
        """`size` is at most what is there."""
        self.size -= size
        parts = []
        while size:
            chunk = self._chunks.popleft()
            if len(chunk) > size:
                self._chunks.appendleft(memoryview(chunk)[size:])
                chunk = memoryview(chunk)[:size]
            parts.append(chunk)
            size -= len(chunk)
        return b"".join(parts)
