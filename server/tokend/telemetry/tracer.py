"""A span for each sampled request. It is imported only when traces are on.

The span is made when the request ends, and dated back, so that a request in progress holds nothing of
OpenTelemetry's. It has sizes and times, and never text or an error's message, which may quote text.
"""

from collections.abc import Mapping
from time import monotonic, time_ns
from typing import Protocol

from opentelemetry import propagate, trace
from opentelemetry.propagators.textmap import Getter

from tokend.errors import Status
from tokend.telemetry.call_log import REQUEST_ID_CHARS, Attributes, EndedCall

_SERVICE = "tokend.v1.Tokenizer"
_MAX_CONTEXT_BYTES = 1024
# Clients send these all the time and for no one caller, so they start no trace unless they fail.
_BACKGROUND = {"DecodeStream", "GetInfo"}


class Described(Protocol):
    def attributes(self) -> Attributes: ...


class _HeaderGetter(Getter[Mapping[bytes, bytes]]):
    def get(self, carrier: Mapping[bytes, bytes], key: str) -> list[str] | None:
        value = carrier.get(key.lower().encode())
        return [value.decode("latin-1")] if value and len(value) <= _MAX_CONTEXT_BYTES else None

    def keys(self, carrier: Mapping[bytes, bytes]) -> list[str]:
        return [name.decode("latin-1") for name in carrier]


class Tracer:
    def __init__(self, provider: trace.TracerProvider, worker: int) -> None:
        self._tracer, self._worker = provider.get_tracer("tokend"), worker
        self._getter = _HeaderGetter()
        # The job of each call in progress.
        self.jobs: dict[EndedCall, Described] = {}

    def record(self, call: EndedCall, status: Status) -> None:
        now, seconds = time_ns(), monotonic() - call.started
        job = self.jobs.pop(call, None)
        # With the propagators that OTEL_PROPAGATORS names.
        context = propagate.extract(call.headers, getter=self._getter)
        has_parent = trace.get_current_span(context).get_span_context().is_valid
        if not has_parent and call.method in _BACKGROUND and status is Status.OK:
            return
        is_http = call.method.startswith("/")
        span = self._tracer.start_span(
            call.method if is_http else f"{_SERVICE}/{call.method}",
            context,
            trace.SpanKind.SERVER,
            start_time=now - int(seconds * 1e9),
        )
        if not span.is_recording():
            return
        attributes: Attributes = {
            "tokend.method": call.method,
            "tokend.model": call.model,
            "tokend.status": status.name,
            "tokend.request_bytes": call.size,
            "tokend.worker": self._worker,
        }
        if request_id := call.request_id:
            attributes["tokend.request_id"] = request_id[:REQUEST_ID_CHARS]
        if job is not None:
            attributes |= job.attributes()
        span.set_attributes(attributes)
        if status not in (Status.OK, Status.CANCELLED):
            span.set_status(trace.StatusCode.ERROR, status.name)
        span.end(now)
