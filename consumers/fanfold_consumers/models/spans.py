"""The span of a model call. It holds no bodies, no headers and no error message."""

from urllib.parse import urlsplit

from fanfold_consumers.ports.model_log import CallFacts
from fanfold_foundation import telemetry

_OPERATIONS = {
    "/chat/completions": ("chat", "openai"),
    "/responses": ("chat", "openai"),
    "/completions": ("text_completion", "openai"),
    "/embeddings": ("embeddings", "openai"),
    "/messages": ("chat", "anthropic"),
    ":generateContent": ("generate_content", "gcp.gemini"),
    ":streamGenerateContent": ("generate_content", "gcp.gemini"),
    "/converse": ("chat", "aws.bedrock"),
    "/converse-stream": ("chat", "aws.bedrock"),
    "/v2/chat": ("chat", "cohere"),
}
"""By the end of the path. The provider is the one whose API is spoken; `server.address` says who answers."""


def report_span(facts: CallFacts) -> None:
    if (tracer := telemetry.tracer()) is None:
        return
    from opentelemetry.trace import SpanKind

    url, status = urlsplit(facts["url"]), facts.get("status")
    operation, provider = next((named for end, named in _OPERATIONS.items() if url.path.endswith(end)), (None, None))
    attributes: dict[str, str | float | None] = {
        "fanfold.run_id": facts.get("cause") or facts["run_id"],
        "fanfold.step_id": facts["step_id"],
        "fanfold.cached": "source" in facts,
        "fanfold.cost": facts.get("cost"),
        "gen_ai.operation.name": operation,
        "gen_ai.provider.name": provider,
        "gen_ai.workflow.name": facts["workflow"],
        "gen_ai.response.model": facts["model"],
        "gen_ai.usage.input_tokens": facts.get("input_tokens"),
        "gen_ai.usage.output_tokens": facts.get("output_tokens"),
        "http.response.status_code": status,
        "server.address": url.hostname,
    }
    span = tracer.start_span(
        f"{operation or 'model'} {facts['model']}".strip(),
        telemetry.current_or(facts["traceparent"]),
        SpanKind.CLIENT,
        {name: value for name, value in attributes.items() if value is not None},
        start_time=int(facts["started_at"] * 1e9),
    )
    if "error" in facts:
        telemetry.mark_failed(span, str(status) if status and status >= 400 else "incomplete")
    span.end(int((facts["started_at"] + facts["seconds"]) * 1e9))
