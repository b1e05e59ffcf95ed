"""The caller's current OpenTelemetry context, as W3C Trace Context headers."""

import sys

from tokend_client.channels import Headers


def trace_headers() -> Headers:
    """Nothing is imported: a program that has not loaded OpenTelemetry has no current span."""
    # Another thread may be halfway through importing it.
    current_span = getattr(sys.modules.get("opentelemetry.trace"), "get_current_span", None)
    if current_span is None or not (context := current_span().get_span_context()).is_valid:
        return ()
    parent = ("traceparent", f"00-{context.trace_id:032x}-{context.span_id:016x}-{context.trace_flags:02x}")
    return (parent, ("tracestate", context.trace_state.to_header())) if context.trace_state else (parent,)
