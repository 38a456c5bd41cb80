"""OpenTelemetry: the program's own provider, or else one made from the `OTEL_*` variables, or else nothing.

With neither, nothing of OpenTelemetry is imported, and `tracer()` is None.
"""

import atexit
import logging
import os
import sys
import threading
from collections.abc import Mapping
from functools import cache, lru_cache
from typing import TYPE_CHECKING, Any, Literal

from fanfold_foundation.logs import current_ids
from fanfold_schemas.ids import Ids

if TYPE_CHECKING:
    from opentelemetry.context import Context
    from opentelemetry.sdk.resources import Resource
    from opentelemetry.trace import Span, SpanContext, Tracer, TracerProvider

log = logging.getLogger("fanfold.telemetry")

Signal = Literal["traces", "metrics"]
Attributes = dict[str, str | bool | int | float]

FLUSH_SECONDS = 3.0
"""How long a process that is ending waits for the collector."""
_QUEUED_SPANS = 32_768
"""One dispatch can make more spans than the SDK's default of 2,048, and it drops the rest."""

_service = "fanfold"
_making = threading.Lock()


def exporters(signal: Signal) -> list[Any]:
    """Those that the variables ask for. One that cannot be made is reported, and never stops the work."""
    found = []
    for name in _exporter_names(signal):
        from importlib.metadata import entry_points

        if name == "otlp":
            protocol = _otlp_setting(signal, "PROTOCOL") or "http/protobuf"
            name = {"http/protobuf": "otlp_proto_http", "grpc": "otlp_proto_grpc"}.get(protocol, protocol)
        points = entry_points(group=f"opentelemetry_{signal}_exporter", name=name)
        try:
            found.append(points[name].load()())
        except Exception as error:
            log.error(
                "No %s are sent by the exporter %r: %s. Install its package, or set OTEL_%s_EXPORTER=otlp and "
                "OTEL_EXPORTER_OTLP_PROTOCOL=http/protobuf.",
                signal,
                name,
                f"its settings raise {type(error).__name__}" if points else "it is not installed",
                signal.upper(),
            )
    return found


def _exporter_names(signal: Signal) -> list[str]:
    if os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true":
        return []
    named = os.environ.get(f"OTEL_{signal.upper()}_EXPORTER") or ("otlp" if _otlp_setting(signal, "ENDPOINT") else "")
    return [name for name in named.lower().replace(",", " ").split() if name != "none"]


def _otlp_setting(signal: Signal, name: str) -> str:
    own = os.environ.get(f"OTEL_EXPORTER_OTLP_{signal.upper()}_{name}")
    return (own or os.environ.get(f"OTEL_EXPORTER_OTLP_{name}", "")).strip()


def resource() -> "Resource":
    from opentelemetry.sdk.resources import OTELResourceDetector, Resource

    # The variables are read again last, so that a service name in them wins.
    return Resource.create({"service.name": _service, "process.pid": os.getpid()}).merge(
        OTELResourceDetector().detect()
    )


@cache
def _provider_from_environment() -> "TracerProvider | None":
    if not (wanted := exporters("traces")):
        return None
    from opentelemetry.sdk import trace as sdk
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    class AddIds(sdk.SpanProcessor):
        """For the spans that a handler, or a library under it, makes."""

        def on_start(self, span: sdk.Span, parent_context: "Context | None" = None) -> None:
            if (ids := current_ids.get()) and "fanfold.run_id" not in (span.attributes or ()):
                span.set_attributes(id_attributes(ids))

    provider = sdk.TracerProvider(resource=resource(), shutdown_on_exit=False)
    provider.add_span_processor(AddIds())
    queued = None if os.environ.get("OTEL_BSP_MAX_QUEUE_SIZE") else _QUEUED_SPANS
    for exporter in wanted:
        provider.add_span_processor(BatchSpanProcessor(exporter, max_queue_size=queued))
    atexit.register(flush)
    return provider


def _programs_provider() -> "TracerProvider | None":
    # Nobody can have set one before the API was imported whole.
    if get := getattr(sys.modules.get("opentelemetry.trace"), "get_tracer_provider", None):
        provider: TracerProvider = get()
        if type(provider).__name__ != "ProxyTracerProvider":
            return provider
    return None


def _provider() -> "TracerProvider | None":
    if provider := _programs_provider():
        return provider
    if _provider_from_environment.cache_info().currsize:
        return _provider_from_environment()
    with _making:
        return _provider_from_environment()


@lru_cache(maxsize=1)
def _tracer_of(provider: "TracerProvider") -> "Tracer":
    return provider.get_tracer("fanfold")


def tracer() -> "Tracer | None":
    provider = _provider()
    return None if provider is None else _tracer_of(provider)


def configure_tracing(service: str) -> None:
    """For a process that is Fanfold's own. Call it once the app is loaded, because a provider that it sets stands."""
    global _service
    _service = service
    if _programs_provider() is None and (provider := _provider()):
        from opentelemetry import trace

        trace.set_tracer_provider(provider)


def flush() -> None:
    if force_flush := getattr(_programs_provider() or _made_provider(), "force_flush", None):
        # The SDK does not keep to a timeout when the collector is down.
        flusher = threading.Thread(target=force_flush, name="fanfold flush", daemon=True)
        try:
            flusher.start()
        except RuntimeError:  # Python 3.12 starts no thread at exit
            force_flush()
        else:
            flusher.join(FLUSH_SECONDS)


def _made_provider() -> "TracerProvider | None":
    return _provider_from_environment() if _provider_from_environment.cache_info().currsize else None


def id_attributes(ids: Ids) -> Attributes:
    return {"fanfold.run_id": ids.run_id, "fanfold.step_id": ids.step_id}


def messaging_attributes(operation: Literal["send", "process"], topic: str) -> Attributes:
    return {
        "messaging.system": "kafka",
        "messaging.operation.name": operation,
        "messaging.operation.type": operation,
        "messaging.destination.name": topic,
    }


def span_context(traceparent: str) -> "SpanContext":
    from opentelemetry.trace import INVALID_SPAN_CONTEXT, SpanContext, TraceFlags

    if len(traceparent) != 55:
        return INVALID_SPAN_CONTEXT
    _, trace_id, span_id, flags = traceparent.split("-")
    return SpanContext(int(trace_id, 16), int(span_id, 16), True, TraceFlags(int(flags, 16)))


def under(traceparent: str) -> "Context":
    """The context in which that span is the parent."""
    from opentelemetry import context, trace

    return trace.set_span_in_context(trace.NonRecordingSpan(span_context(traceparent)), context.Context())


def current_or(traceparent: str) -> "Context | None":
    """The parent for a new span: None, which means the current span, or else the span that `traceparent` names."""
    from opentelemetry import trace

    return None if trace.get_current_span().get_span_context().is_valid else under(traceparent)


def ids_within(span: "Span", ids: Ids) -> Ids:
    """The ids to pass on from inside `span`."""
    own = span.get_span_context()
    if not own.is_valid:  # tracing is switched off in the provider
        return ids
    return ids._replace(traceparent=f"00-{own.trace_id:032x}-{own.span_id:016x}-{own.trace_flags:02x}")


def mark_failed(span: "Span", error_type: str) -> None:
    """An error's message is left out, because it can quote a prompt, a document or a credential."""
    from opentelemetry.trace import StatusCode

    span.set_attribute("error.type", error_type)
    span.set_status(StatusCode.ERROR, error_type)


def traced_send(ids: Ids, cause: Ids | None, topic: str, attributes: Mapping[str, str]) -> Ids:
    """Make the span of a command that is being sent, under the caller's own. Returns the ids for its record."""
    if (current := tracer()) is None:
        return ids
    from opentelemetry.trace import SpanKind

    described = {**id_attributes(ids), **messaging_attributes("send", topic), **attributes}
    parent = current_or(cause.traceparent if cause else "")
    span = current.start_span(f"send {topic}", parent, SpanKind.PRODUCER, described)
    span.end()
    return ids_within(span, ids)
