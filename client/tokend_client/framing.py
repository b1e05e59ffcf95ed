"""Writes and reads long fields without protobuf, which would copy each several times. The server uses it too.

Serialized fields, end to end, are a message. So these can be joined with what protobuf serializes.
"""

import functools

from tokend_client.proto.wire_pb2 import ChatMessage, EncodeChatRequest

_DELIMITED = 2


def field_header(number: int, length: int) -> bytes:
    """What precedes the value of a length-delimited field numbered up to 15."""
    header = [number << 3 | _DELIMITED]
    while length > 0x7F:
        header.append(length & 0x7F | 0x80)
        length >>= 7
    return bytes([*header, length])


def split_first_field(data: bytes | memoryview, number: int) -> tuple[memoryview, memoryview] | None:
    """The value of the first field and the fields after it, if it has this number and 16 KB to 2 MB.

    Then its header is four bytes, so that ids inside it are aligned, and can be used where they lie.
    """
    if len(data) < 1 << 14 or data[0] != number << 3 | _DELIMITED or min(data[1:3]) < 0x80 or data[3] >= 0x80:
        return None
    end = 4 + (data[1] & 0x7F | (data[2] & 0x7F) << 7 | data[3] << 14)
    return memoryview(data)[4:end], memoryview(data)[end:]


@functools.lru_cache(maxsize=4096)
def plain_message_header(role: str, content_bytes: int) -> bytes:
    """All that precedes a message's content in an EncodeChatRequest."""
    start = ChatMessage(role=role).SerializeToString()
    start += field_header(ChatMessage.CONTENT_FIELD_NUMBER, content_bytes)
    return field_header(EncodeChatRequest.MESSAGES_FIELD_NUMBER, len(start) + content_bytes) + start
