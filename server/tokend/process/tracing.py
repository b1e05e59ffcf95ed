"""Exports spans through the OpenTelemetry SDK, if the standard OTEL_* variables ask for it.

A platform may set those for every process that it runs, so settings that tokend cannot follow give a
warning, and do not stop the server.
"""

import functools
import importlib
import logging
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import SpanExporter

    from tokend.telemetry.tracer import Tracer

logger = logging.getLogger(__name__)

_EXPORTER_MODULES = {
    "http/protobuf": "opentelemetry.exporter.otlp.proto.http.trace_exporter",
    "grpc": "opentelemetry.exporter.otlp.proto.grpc.trace_exporter",
}
# A collector that is down must not hold up a drain.
_FLUSH_SECONDS = 1.5


@functools.cache
def load_exporter() -> "Callable[[], SpanExporter] | None":
    """None if traces are off. Called before the first fork, so that the workers share the SDK's modules."""
    exporters = {name.strip() for name in _setting("OTEL_TRACES_EXPORTER").split(",")} - {""}
    if _setting("OTEL_SDK_DISABLED") == "true" or "none" in exporters:
        return None
    if not (exporters or _otlp_setting("ENDPOINT")):
        return None
    protocol = _otlp_setting("PROTOCOL") or "http/protobuf"
    if exporters and "otlp" not in exporters:
        logger.warning("traces are off: tokend exports only OTLP; set OTEL_TRACES_EXPORTER=otlp")
        return None
    if protocol not in _EXPORTER_MODULES:
        logger.warning("traces are off: set OTEL_EXPORTER_OTLP_PROTOCOL to http/protobuf or grpc")
        return None
    try:
        exporter: Callable[[], SpanExporter] = importlib.import_module(
            _EXPORTER_MODULES[protocol]
        ).OTLPSpanExporter
    except ImportError:
        logger.warning("traces are off: the OpenTelemetry SDK is not installed; install 'tokend[traces]'")
        return None
    try:
        importlib.import_module("opentelemetry.propagate")
    except ValueError:
        logger.warning("traces are off: OTEL_PROPAGATORS names an unknown one; install its package")
        return None
    # These tell of lost spans. The API's loggers stay quiet, since they quote callers' headers.
    for name in ("opentelemetry.sdk", "opentelemetry.exporter"):
        logging.getLogger(name).setLevel(max(logging.WARNING, logger.getEffectiveLevel()))
    logger.info("traces are on", extra={"protocol": protocol})
    return exporter


@contextmanager
def worker_tracer(worker: int) -> "Iterator[Tracer | None]":
    """For a worker's own process, as the exporter has a thread and connections. Flushes at the end."""
    provider = None
    if exporter := load_exporter():
        try:
            provider = _provider(exporter())
        except Exception as error:  # The SDK has no one type for a bad setting.
            logger.warning("traces are off: %s; check the OTEL_* variables", error)
    if provider is None:
        yield None
        return

    from tokend.telemetry.tracer import Tracer

    try:
        yield Tracer(provider, worker)
    finally:
        # The provider's shutdown takes no timeout.
        (flush := threading.Thread(target=provider.shutdown, daemon=True)).start()
        flush.join(_FLUSH_SECONDS)
        if flush.is_alive():
            logger.warning("the last spans were not exported in time; check the collector")


def _provider(exporter: "SpanExporter") -> "TracerProvider":
    from opentelemetry.sdk.resources import SERVICE_NAME, OTELResourceDetector, Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    name = OTELResourceDetector().detect().attributes.get(SERVICE_NAME, "tokend")
    provider = TracerProvider(resource=Resource.create({SERVICE_NAME: name}), shutdown_on_exit=False)
    provider.add_span_processor(BatchSpanProcessor(exporter))
    return provider


def _otlp_setting(name: str) -> str:
    return _setting(f"OTEL_EXPORTER_OTLP_TRACES_{name}") or _setting(f"OTEL_EXPORTER_OTLP_{name}")


def _setting(variable: str) -> str:
    return os.environ.get(variable, "").strip().lower()
