"""GPT-2's byte-level alphabet: printable bytes are written as themselves, and the rest from U+0100 up."""

_UNPRINTABLE = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
_LETTERS = [chr(0x100 + _UNPRINTABLE.index(byte) if byte in _UNPRINTABLE else byte) for byte in range(0x100)]
_BYTES = {letter: byte for byte, letter in enumerate(_LETTERS)}


def bytes_to_token(data: bytes) -> str:
    return "".join([_LETTERS[byte] for byte in data])


def token_to_bytes(token: str) -> bytes:
    """As in the ByteLevel decoder, a token with a letter from outside the alphabet stands for itself."""
    try:
        return bytes([_BYTES[letter] for letter in token])
    except KeyError:
        return token.encode()
