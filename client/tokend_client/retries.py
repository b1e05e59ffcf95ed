"""Which failures are tried again, and after how long."""

import random

from tokend_client import errors
from tokend_client.errors import FingerprintMismatch, TokendError, Unavailable
from tokend_client.protocol import Resend

RETRIED = (Unavailable, FingerprintMismatch)
# Other connections are probably fine, so the first retries do not wait. The last delay repeats.
_DELAYS = (0, 0, 0.01, 0.03, 0.1, 0.2, 0.4, 0.8, 1.0)
# A stream that breaks this often in a row may have been refused, with the reason lost on the way.
PROBE_AFTER_FAILURES = 3


def delay(error: TokendError, failures: int, max_retries: int, time_left: float) -> float:
    """Seconds until the next try. Raises if there should be none."""
    if isinstance(error, Resend):
        if time_left <= 0:
            raise errors.timed_out() from None
        return 0.0
    if failures > max_retries or not isinstance(error, RETRIED):
        raise error from None
    if isinstance(error, FingerprintMismatch):
        return 0.0  # The next replica may have the right files, but waiting will not change these.
    seconds = _DELAYS[min(failures, len(_DELAYS)) - 1] * random.uniform(0.8, 1.2)
    if seconds >= time_left:
        raise error from None
    return seconds
