"""The bytes that a worker holds for its callers."""

from tokend.errors import Overloaded
from tokend.scheduling.series import Series


class Budget:
    def __init__(self, limit: int, gauge: Series) -> None:
        self.held = 0
        self._limit = limit
        self._gauge = gauge

    def reserve(self, size: int) -> None:
        """For what can still be refused."""
        if self.held + size > self._limit:
            raise Overloaded(
                f"the worker would hold more than {self._limit} bytes for its callers; "
                "retry later, add capacity, or raise the server's --max-inflight-bytes"
            )
        self.hold(size)

    def hold(self, size: int) -> None:
        """For what already exists, such as a reply."""
        self.held += size
        self._gauge.set(self.held)

    def release(self, size: int) -> None:
        self.hold(-size)
