"""Checks the token that a caller offers."""

import hashlib
import hmac
from collections.abc import Sequence

from tokend.errors import Unauthenticated
from tokend.scheduling.call import Call, Caller, Headers


class BearerToken:
    def __init__(self, tokens: Sequence[str]) -> None:
        self._digests = [hashlib.sha256(token.encode()).digest() for token in tokens]

    def admits(self, headers: Headers) -> bool:
        """Either header will do. Anthropic's clients send x-api-key, and a proxy may add the other."""
        scheme, _, bearer = headers.get(b"authorization", b"").partition(b" ")
        if scheme.lower() == b"bearer" and self._matches(bearer):
            return True
        return b"x-api-key" in headers and self._matches(headers[b"x-api-key"])

    def check(self, caller: Caller, method: str, headers: Headers) -> None:
        """Raises if the token is wrong, and counts that as a call."""
        if not self.admits(headers):
            with Call(caller, method, headers):
                raise Unauthenticated(
                    "the token is missing or wrong; send the header 'authorization: Bearer TOKEN'"
                )

    def _matches(self, offered: bytes) -> bool:
        # Digests, so that the time reveals neither a token nor its length.
        digest = hashlib.sha256(offered.strip()).digest()
        return any(hmac.compare_digest(digest, each) for each in self._digests)
