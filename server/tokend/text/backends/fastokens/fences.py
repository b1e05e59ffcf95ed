"""The characters on which fastokens and the library differ. A piece with one of them goes to the library."""

import re

Ranges = list[tuple[int, int]]

# (?i:'s) matches "'ſ", which the scanners of fastokens miss.
LONG_S: Ranges = [(0x17F, 0x17F)]
# Unassigned code points in DeepSeek's range of kana.
UNASSIGNED_KANA: Ranges = [(0x3040, 0x3040), (0x3097, 0x3098)]
# Marks and compositions since Unicode 9, where the NFC tables of fastokens end. Rare scripts are taken whole.
NEW_IN_NFC: Ranges = [
    *((code, code) for code in (0x7FD, 0x9FE, 0xC3C, 0xEBA, 0x1715, 0xA82C)),
    *[(0x897, 0x89F), (0x8CA, 0x8D3), (0xD3B, 0xD3C), (0x1ABF, 0x1AFF), (0x1DF6, 0x1DFA)],
    *[(0x10000, 0x16FFF), (0x1E000, 0x1E7FF)],
]


class Fence:
    def __init__(self, family: str, is_normalizing: bool) -> None:
        ranges = LONG_S + UNASSIGNED_KANA * (family == "DeepSeek V3") + NEW_IN_NFC * is_normalizing
        self._search = re.compile(character_class(ranges)).search
        self._lead_bytes = {chr(code).encode()[0] for ends in ranges for code in ends}

    def stops(self, piece: bytes, text: str) -> bool:
        """`text` is the piece, decoded. Seeking a byte is far quicker than the regex, so that comes first."""
        return any(map(piece.__contains__, self._lead_bytes)) and self._search(text) is not None


def character_class(ranges: Ranges) -> str:
    return f"[{''.join(f'{chr(first)}-{chr(last)}' for first, last in ranges)}]"
