"""A span for each sampled request. It is imported only when traces are on.

The span is made when the request ends, and dated back, so that a request in progress holds nothing of
OpenTelemetry's. It has sizes and times, and never text or an error's message, which may quote text.
"""

from functools import partial
from time import monotonic, time_ns

from opentelemetry import trace
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from tokend.errors import Status
from tokend.scheduling.call import Call
from tokend.telemetry.call_log import REQUEST_ID_CHARS
from tokend.telemetry.spans import Attributes, TracedBatcher, TracedJob

_SERVICE = "tokend.v1.Tokenizer"
_CONTEXT_HEADERS = ("traceparent", "tracestate")
_MAX_CONTEXT_BYTES = 1024
# Clients send these all the time and for no one caller, so they start no trace unless they fail.
_BACKGROUND = {"DecodeStream", "GetInfo"}
_extract = TraceContextTextMapPropagator().extract


class Tracer:
    def __init__(self, provider: trace.TracerProvider, worker: int) -> None:
        self._tracer, self._worker = provider.get_tracer("tokend"), worker
        self._jobs: dict[Call, TracedJob] = {}
        self.batcher_type = partial(TracedBatcher, self._jobs)

    def record(self, call: Call, status: Status) -> None:
        now, seconds = time_ns(), monotonic() - call.started
        job = self._jobs.pop(call, None)
        headers = {
            name: value.decode("latin-1")
            for name in _CONTEXT_HEADERS
            if (value := call.headers.get(name.encode())) and len(value) <= _MAX_CONTEXT_BYTES
        }
        if not headers and call.method in _BACKGROUND and status is Status.OK:
            return
        is_http = call.method.startswith("/")
        span = self._tracer.start_span(
            call.method if is_http else f"{_SERVICE}/{call.method}",
            _extract(headers),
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
