"""The metrics, the log line and the span that a request leaves."""

import logging
from collections.abc import Callable, Mapping
from time import monotonic
from typing import Protocol

from tokend.errors import Status
from tokend.telemetry.metrics import Metrics
from tokend.telemetry.series import Series

logger = logging.getLogger("tokend.requests")

# An overloaded server must not spend its time on saying so.
_FAILURES_LOGGED_PER_SECOND = 20
REQUEST_ID_CHARS = 128


Attributes = dict[str, str | int | float | bool]


class EndedCall(Protocol):
    method: str
    model: str
    size: int
    started: float
    headers: Mapping[bytes, bytes]

    @property
    def request_id(self) -> str: ...

    def header(self, name: bytes) -> str: ...


class CallLog:
    def __init__(
        self,
        metrics: Metrics,
        worker: int,
        log_every_request: bool,
        trace: Callable[[EndedCall, Status], None] | None = None,
    ) -> None:
        self._log_every_request, self._trace = log_every_request, trace
        self._reports_successes = log_every_request or trace is not None
        self._metrics, self._worker = metrics, worker
        self._series: dict[tuple[str, str, int], tuple[Series, Series]] = {}
        self._second = self._failures = 0

    def record(self, call: EndedCall, status: Status) -> None:
        now = monotonic()
        key = (call.method, call.model, status.grpc_code)
        count, latency = self._series.get(key) or self._add_series(call, status)
        count.add()
        latency.observe(now - call.started)
        if self._reports_successes or status.grpc_code:
            self._report(call, status, now)

    def _report(self, call: EndedCall, status: Status, now: float) -> None:
        if self._trace is not None:
            self._trace(call, status)
        if self._log_every_request or (status.grpc_code and self._may_log_failure(now)):
            _log(call, status, now)

    def _add_series(self, call: EndedCall, status: Status) -> tuple[Series, Series]:
        series = self._series[call.method, call.model, status.grpc_code] = (
            self._metrics.requests.series(self._worker, call.method, call.model, status.name),
            self._metrics.latency.series(self._worker, call.method, call.model),
        )
        return series

    def _may_log_failure(self, now: float) -> bool:
        if int(now) != self._second:
            self._second, self._failures = int(now), 0
        self._failures += 1
        return self._failures <= _FAILURES_LOGGED_PER_SECOND


def _log(call: EndedCall, status: Status, now: float) -> None:
    """Never with the error's message, which may quote the caller's text."""
    tracing = {"request_id": call.request_id, "traceparent": call.header(b"traceparent")}
    fields = {
        "method": call.method,
        "model": call.model,
        "status": status.name,
        "bytes": call.size,
        "ms": round((now - call.started) * 1000, 3),
        **{name: value[:REQUEST_ID_CHARS] for name, value in tracing.items() if value},
    }
    logger.log(
        logging.INFO if status in (Status.OK, Status.CANCELLED) else logging.WARNING, "request", extra=fields
    )
