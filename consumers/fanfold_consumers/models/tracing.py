"""The span of a model call. It holds no bodies and no headers."""

from opentelemetry import trace
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from fanfold_consumers.models.store import Facts


def report_span(facts: Facts) -> None:
    provider = trace.get_tracer_provider()
    if isinstance(provider, trace.ProxyTracerProvider):
        return
    attributes: dict[str, str | float | None] = {
        "fanfold.run_id": facts["cause"] or facts["run_id"],
        "fanfold.step_id": facts["step_id"],
        "fanfold.cached": facts["cached"],
        "fanfold.cost": facts["cost"],
        "gen_ai.workflow.name": facts["workflow"],
        "gen_ai.response.model": facts["model"],
        "gen_ai.usage.input_tokens": facts["input_tokens"],
        "gen_ai.usage.output_tokens": facts["output_tokens"],
        "http.response.status_code": facts["status"],
        "url.full": facts["url"] or None,
    }
    span = provider.get_tracer("fanfold").start_span(
        f"model {facts['model']}".strip(),
        TraceContextTextMapPropagator().extract({"traceparent": facts["traceparent"]}),
        trace.SpanKind.CLIENT,
        {name: value for name, value in attributes.items() if value is not None},
        start_time=int(facts["started_at"] * 1e9),
    )
    if facts["error"]:
        span.set_status(trace.StatusCode.ERROR, facts["error"])
    span.end(int((facts["started_at"] + facts["seconds"]) * 1e9))
