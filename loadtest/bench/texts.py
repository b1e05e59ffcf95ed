"""Cuts corpora into prompts, and never gives the same text twice."""

import functools
import hashlib
from array import array
from collections.abc import Iterable

from harness.corpora import INSTALL, read_documents

KB = 1024


@functools.cache
def _documents(name: str) -> list[bytes]:
    documents = [document.encode() for document in read_documents(name)]
    if not documents:
        raise SystemExit(f"the {name} corpus is missing; run: {INSTALL}")
    return documents


class Fresh:
    """Reads through a corpus once. Use one for each server process, which has then seen none of it."""

    def __init__(self, content: bytes | None = None) -> None:
        self._content = content or b"".join(_documents("prose"))
        self._position = 0

    def left(self, size: int) -> int:
        return (len(self._content) - self._position) // size

    def take(self, size: int, count: int) -> list[str]:
        if count > self.left(size):
            raise SystemExit("the corpus is too small for this benchmark; install all of python3-doc")
        start, self._position = self._position, self._position + size * count
        return [
            self._content[at : at + size].decode(errors="ignore") for at in range(start, self._position, size)
        ]


def halves(name: str, size: int) -> tuple[list[str], list[str]]:
    """Two halves of a corpus as prompts. Each language of the multilingual one is halved for itself."""
    documents = _documents(name)
    parts = documents if name == "multilingual" else [b"".join(documents)]
    first = Fresh(b"".join(part[: len(part) // 2] for part in parts))
    second = Fresh(b"".join(part[len(part) // 2 :] for part in parts))
    return first.take(size, first.left(size)), second.take(size, second.left(size))


def as_chat(text: str) -> list[dict[str, str]]:
    """In turns of 2 KB or so, the first and the last from the user."""
    count = len(text) // (2 * KB) | 1
    size = -(-len(text) // count)
    return [
        {"role": ("user", "assistant")[turn % 2], "content": text[turn * size : (turn + 1) * size]}
        for turn in range(count)
    ]


def digest(encodings: Iterable[Iterable[int]]) -> str:
    """For checking that contenders agree, without sending their ids between processes."""
    total = hashlib.sha256()
    for ids in encodings:
        total.update(ids if isinstance(ids, memoryview) else array("I", ids))
        total.update(b"|")
    return total.hexdigest()
