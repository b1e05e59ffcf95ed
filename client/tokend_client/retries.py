"""Which failures are tried again, and after how long.

When a worker dies, every call that it had loses its connection, and the one that killed it looks like the
others. So these calls go again one at a time, each to a worker that has just answered. One that loses its
connection again is either the cause or unlucky. It gets a last try, at a random moment and if possible on
that same worker's replacement, so that a request that kills workers spreads no further.
"""

import random

from tokend_client import errors
from tokend_client.errors import ConnectionLost, FingerprintMismatch, TokendError, Unavailable
from tokend_client.protocol import Resend

RETRIED = (Unavailable, FingerprintMismatch)
# Other connections are probably fine, so the first retries do not wait. The last delay repeats.
_DELAYS = (0, 0, 0.01, 0.03, 0.1, 0.2, 0.4, 0.8, 1.0)
# A stream that breaks this often in a row may have been refused, with the reason lost on the way.
PROBE_AFTER_FAILURES = 3
MAX_LOSSES = 3
# The range of the wait before the last try, so that two clients' last tries do not meet.
_LAST_TRY_DELAY = (0.2, 1.2)


class Tries:
    """One call's failures so far."""

    def __init__(self, max_retries: int) -> None:
        self._max_retries = max_retries
        self.failures = self.losses = 0
        # The server's id and the worker's number, if the latest try is known to have gone there.
        self.worker: tuple[str, int] | None = None

    @property
    def is_last(self) -> bool:
        return self.losses == MAX_LOSSES - 1

    def count(self, error: TokendError) -> None:
        self.failures += not isinstance(error, Resend)
        self.losses += isinstance(error, ConnectionLost)

    def delay(self, error: TokendError, time_left: float) -> float:
        """Seconds until the next try. Raises if there should be none."""
        if self.losses >= MAX_LOSSES:
            raise TokendError(
                f"a worker died or hung up each of the {MAX_LOSSES} times that it had this request, which "
                "may be the cause; do not send it again, and see the server's log"
            ) from error
        if isinstance(error, Resend):
            if time_left <= 0:
                raise errors.timed_out() from None
            return 0.0
        if self.failures > self._max_retries or not isinstance(error, RETRIED):
            raise error from None
        if isinstance(error, FingerprintMismatch):
            return 0.0  # The next replica may have the right files, but waiting will not change these.
        seconds = _DELAYS[min(self.failures, len(_DELAYS)) - 1] * random.uniform(0.8, 1.2)
        if seconds >= time_left:
            raise error from None
        if self.is_last and isinstance(error, ConnectionLost):
            return random.uniform(*_LAST_TRY_DELAY) * min(1.0, time_left / 4)
        return seconds
