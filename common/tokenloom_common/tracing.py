"""OpenTelemetry spans. Until `configure_tracing` finds an endpoint, nothing is imported or recorded."""

import time
from collections.abc import Mapping
from typing import Any

from tokenloom_common.failures import StartupError
from tokenloom_common.settings import ServiceSettings

Attributes = Mapping[str, str | int | float | bool]
_EXPORT_SECONDS = 2

_tracer: Any = None


def configure_tracing(service: str, settings: ServiceSettings) -> None:
    """Spans are sent in batches from a thread, and the last of them when the interpreter exits."""
    global _tracer
    endpoint = settings.otlp_endpoint
    if endpoint is None:
        return
    if not endpoint.startswith(("http://", "https://")):
        raise StartupError(f"--otlp-endpoint must start with http:// or https://, not {endpoint!r}")
    from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.resources import Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    provider = TracerProvider(resource=Resource.create({"service.name": f"tokenloom-{service}"}))
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(endpoint, timeout=_EXPORT_SECONDS)))
    _tracer = provider.get_tracer("tokenloom")


class TraceSpan:
    """A child of the W3C trace context `parent`, or a new trace. Times are time.monotonic()'s."""

    def __init__(self, parent: str, name: str, start: float) -> None:
        # What this span's children name as their parent.
        self.traceparent = parent
        self._span: Any = None
        if _tracer is None:
            return
        from opentelemetry import trace
        from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

        propagator, carrier = TraceContextTextMapPropagator(), {"traceparent": parent}
        self._span = _tracer.start_span(
            name, propagator.extract(carrier), trace.SpanKind.SERVER, start_time=_epoch_nanoseconds(start)
        )
        propagator.inject(carrier, trace.set_span_in_context(self._span))
        self.traceparent = carrier["traceparent"]

    def end(self, end: float, attributes: Attributes, failure: str = "") -> None:
        """`failure` is the reason for which the work failed, if it did."""
        if self._span is None:
            return
        from opentelemetry.trace import StatusCode

        self._span.set_attributes(attributes)
        if failure:
            self._span.set_status(StatusCode.ERROR, failure)
        self._span.end(_epoch_nanoseconds(end))


def _epoch_nanoseconds(monotonic: float) -> int:
    return time.time_ns() + int((monotonic - time.monotonic()) * 1e9)
