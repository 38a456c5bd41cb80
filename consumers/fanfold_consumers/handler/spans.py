"""The span of a step. It holds no inputs, outputs or error messages."""

import re
from typing import TYPE_CHECKING

from fanfold_consumers.step.services import Services
from fanfold_foundation import telemetry
from fanfold_foundation.telemetry import id_attributes, messaging_attributes
from fanfold_schemas.envelopes import Result, RunFacts, Work
from fanfold_schemas.ids import Ids
from fanfold_topics.names import Names

if TYPE_CHECKING:
    from opentelemetry.trace import Span

_EXCEPTION_TYPE = re.compile(r"[\w.]{1,100}(?=:|\n|$)")
_NOT_FAILURES = ("succeeded", "returned", "stopped")


def begin_step(services: Services, consumer: str, ids: Ids, work: Work, facts: RunFacts, replay: bool) -> "Span | None":
    """In the worker's own process, so that the span ends even if an isolated handler's process is killed."""
    if (tracer := telemetry.tracer()) is None:
        return None
    from opentelemetry.trace import SpanKind

    names, steps = Names(services.settings.namespace), work["steps"]
    about = {
        **id_attributes(ids._replace(run_id=facts.get("cause", ids.run_id))),
        **messaging_attributes("process", names.work(consumer)),
        "messaging.consumer.group.name": names.group(consumer),
        "gen_ai.workflow.name": work["workflow"],
        "fanfold.node": work["node"],
        "fanfold.generation": work["generation"],
        "fanfold.key": steps[0]["key"],
        "fanfold.items": len(steps),
        "fanfold.worker": services.worker_id,
        "fanfold.replay": replay,
    }
    name = f"process {work['workflow']}.{work['node']}"
    return tracer.start_span(name, telemetry.under(ids.traceparent), SpanKind.CONSUMER, about)


def end_step(span: "Span", result: Result | None) -> None:
    """Without a result, the step was no longer current."""
    if span.is_recording():
        outcomes = result["outcomes"] if result else []
        if failed := next((outcome for outcome in outcomes if outcome["kind"] not in _NOT_FAILURES), None):
            raised = _EXCEPTION_TYPE.match(failed["error"]) if failed["kind"] == "error" else None
            telemetry.mark_failed(span, raised[0] if raised else failed["kind"])
        span.set_attribute("fanfold.outcome", (failed or outcomes[0])["kind"] if outcomes else "superseded")
    span.end()


def make_current(span: "Span | None", ids: Ids) -> None:
    """For the rest of this context. In an isolated process the span is the worker's, and known only by `ids`."""
    if span is not None or telemetry.tracer() is not None:
        from opentelemetry import context, trace

        context.attach(telemetry.under(ids.traceparent) if span is None else trace.set_span_in_context(span))
