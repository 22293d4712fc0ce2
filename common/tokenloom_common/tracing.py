"""OpenTelemetry spans. Until `configure_tracing` finds an endpoint, nothing is imported or recorded."""

import os
import time
from collections.abc import Mapping, Sequence
from typing import Any

import structlog

from tokenloom_common.failures import StartupError
from tokenloom_common.settings import ServiceSettings

Attribute = str | int | float | bool | Sequence[str]
Attributes = Mapping[str, Attribute]
TRACE_HEADERS = ("traceparent", "tracestate")
# Shorter than the standard's default, since an exit waits this long for a collector that is down.
_EXPORT_SECONDS = 2
_TRACEPARENT_CHARS = 256

_tracer: Any = None
log = structlog.get_logger()


def configure_tracing(service: str, settings: ServiceSettings) -> None:
    """Spans are sent in batches from a thread, and the last of them when the interpreter exits."""
    global _tracer
    if (exporter := _exporter(settings.otlp_endpoint)) is None:
        return
    from opentelemetry.sdk.resources import OTELResourceDetector, Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    # What the variables say comes last, so that OTEL_SERVICE_NAME wins.
    resource = Resource.create({"service.name": f"tokenloom-{service}"}).merge(
        OTELResourceDetector().detect()
    )
    provider = TracerProvider(resource=resource)
    provider.add_span_processor(BatchSpanProcessor(exporter))
    _tracer = provider.get_tracer("tokenloom")


def _exporter(endpoint: str | None) -> Any:
    """The flag's endpoint is always a gRPC port. Without it, the standard's variables say where and how."""
    if endpoint is not None and not endpoint.startswith(("http://", "https://")):
        raise StartupError(f"--otlp-endpoint must start with http:// or https://, not {endpoint!r}")
    wanted = os.environ.get("OTEL_TRACES_EXPORTER", "").lower()
    if endpoint is None and ("otlp" not in wanted if wanted else not _otlp_variable("ENDPOINT")):
        return None
    protocol = "grpc" if endpoint else _otlp_variable("PROTOCOL") or "grpc"
    timeout = None if _otlp_variable("TIMEOUT") else _EXPORT_SECONDS
    if protocol == "grpc":
        from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter

        return OTLPSpanExporter(endpoint, timeout=timeout)
    if protocol == "http/protobuf":
        from opentelemetry.exporter.otlp.proto.http import trace_exporter

        return trace_exporter.OTLPSpanExporter(timeout=timeout)
    log.warning("no traces are sent: the OTLP protocol must be grpc or http/protobuf", protocol=protocol)
    return None


def _otlp_variable(name: str) -> str | None:
    return os.environ.get(f"OTEL_EXPORTER_OTLP_TRACES_{name}") or os.environ.get(f"OTEL_EXPORTER_OTLP_{name}")


class TraceSpan:
    """A child of the W3C trace context `parent`, or a new trace. Times are time.monotonic()'s."""

    def __init__(self, parent: Mapping[str, str], name: str, start: float) -> None:
        # What this span's children name as their parent.
        self.traceparent = parent.get("traceparent", "")[:_TRACEPARENT_CHARS]
        self._span: Any = None
        if _tracer is None:
            return
        from opentelemetry import trace
        from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

        propagator, carrier = TraceContextTextMapPropagator(), dict(parent)
        self._span = _tracer.start_span(
            name, propagator.extract(carrier), trace.SpanKind.SERVER, start_time=_epoch_nanoseconds(start)
        )
        propagator.inject(carrier, trace.set_span_in_context(self._span))
        self.traceparent = carrier.get("traceparent", "")[:_TRACEPARENT_CHARS]

    @property
    def recording(self) -> bool:
        return self._span is not None and self._span.is_recording()

    def rename(self, name: str) -> None:
        self._span.update_name(name)

    def end(self, end: float, attributes: Attributes, failure: str = "") -> None:
        """`failure` is the reason for which the work failed, if it did."""
        if self._span is None:
            return
        from opentelemetry.trace import StatusCode

        self._span.set_attributes(attributes)
        if failure:
            self._span.set_attribute("error.type", failure)
            self._span.set_status(StatusCode.ERROR, failure)
        self._span.end(_epoch_nanoseconds(end))


def _epoch_nanoseconds(monotonic: float) -> int:
    return time.time_ns() + int((monotonic - time.monotonic()) * 1e9)
