"""Checks the token that a caller offers."""

import hashlib
import hmac
from collections.abc import Sequence


class BearerToken:
    def __init__(self, tokens: Sequence[str]) -> None:
        self._digests = [hashlib.sha256(token.encode()).digest() for token in tokens]

    def matches(self, authorization: bytes) -> bool:
        scheme, _, offered = authorization.partition(b" ")
        # Digests, so that the time reveals neither a token nor its length.
        digest = hashlib.sha256(offered.strip()).digest()
        return (
            any(hmac.compare_digest(digest, each) for each in self._digests) and scheme.lower() == b"bearer"
        )
