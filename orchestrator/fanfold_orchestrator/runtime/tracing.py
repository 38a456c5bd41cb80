"""The orchestrator's spans. The rules derive each step's trace context, and its span is made here with those ids.

A run's trace holds its trigger, its tasks, and one span for each fan-out and wait. An item has a trace of its own,
linked to the run's. The sampler's verdict goes into the record's header, so that those downstream follow it.
"""

import copy
from collections.abc import Sequence
from contextvars import ContextVar
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from fanfold_foundation import telemetry
from fanfold_foundation.telemetry import Attributes, id_attributes, messaging_attributes, span_context, under
from fanfold_orchestrator.core.messages import CommandMessage, Message
from fanfold_orchestrator.core.model import Generation, Visit
from fanfold_orchestrator.core.unit_of_work import UnitOfWork
from fanfold_schemas.commands import ChildChanged, StartChild, decode_command
from fanfold_schemas.envelopes import WORK
from fanfold_schemas.ids import Ids, parse_step_id, step_traceparent
from fanfold_topics.records import Record

if TYPE_CHECKING:
    from opentelemetry.context import Context
    from opentelemetry.trace import SpanKind, Tracer

_wanted: ContextVar[str] = ContextVar("fanfold_wanted_traceparent")


def trace_received(message: Message, headers: Ids) -> Message:
    """A command from a sender that does not trace has ids but no span, so the root of its trace is made here."""
    if not isinstance(message, CommandMessage) or isinstance(message.command.body, ChildChanged):
        return message
    if spans := _spans():
        spans.received(message, is_root=not headers.traceparent or _was_minted(message.ids))
    return message


def trace_commit(unit: UnitOfWork) -> None:
    """Call it between the commit and the publishing, because it changes the records' headers."""
    if spans := _spans():
        spans.committed(unit)


def _was_minted(ids: Ids) -> bool:
    """For this very record, by `ids.complete`."""
    _, trace_id, span_id, _ = ids.traceparent.split("-")
    return span_id == trace_id[8:24] and ids.step_id == f"in-{trace_id[16:]}"


def _flagged(traceparent: str, sampled: bool) -> str:
    return f"{traceparent[:53]}{int(traceparent[53:], 16) & ~1 | sampled:02x}"


class _WantedIds:
    """An id generator for the SDK."""

    def generate_trace_id(self) -> int:
        return int(_wanted.get()[3:35], 16)

    def generate_span_id(self) -> int:
        return int(_wanted.get()[36:52], 16)

    def is_trace_id_random(self) -> bool:
        return False


class _Spans:
    def __init__(self, tracer: Any) -> None:
        from opentelemetry import trace
        from opentelemetry.sdk.trace.sampling import ALWAYS_ON

        self._api = trace
        self._tracer = tracer
        self._no_parent = under("")
        self._exact = copy.copy(tracer)
        self._exact.id_generator, self._exact.sampler = _WantedIds(), ALWAYS_ON

    def _sampled(self, traceparent: str, parent: "Context", name: str, kind: "SpanKind", about: Attributes) -> bool:
        verdict = self._tracer.sampler.should_sample(parent, int(traceparent[3:35], 16), name, kind, about)
        return bool(verdict.decision.is_sampled())

    def _emit(
        self, ids: Ids, parent: "Context", name: str, kind: "SpanKind", about: Attributes, linked: Sequence[str] = ()
    ) -> None:
        _wanted.set(ids.traceparent)
        links = [self._api.Link(span_context(traceparent)) for traceparent in linked]
        self._exact.start_span(name, parent, kind, about | id_attributes(ids), links).end()

    def received(self, message: CommandMessage, is_root: bool) -> None:
        ids, topic, kind = message.ids, message.origin.partition(":")[0], self._api.SpanKind.CONSUMER
        name = f"process {topic}"
        about = messaging_attributes("process", topic) | {"fanfold.command": message.command.body.kind}
        if not is_root:
            self._tracer.start_span(name, under(ids.traceparent), kind, about | id_attributes(ids)).end()
            return
        sampled = self._sampled(ids.traceparent, self._no_parent, name, kind, about)
        message.ids = ids._replace(traceparent=_flagged(ids.traceparent, sampled))
        if sampled:
            self._emit(ids, self._no_parent, name, kind, about)

    def committed(self, unit: UnitOfWork) -> None:
        visits = {visit.id: visit for visit in unit.changes.visits}
        described: dict[tuple[int, str], Attributes] = {}
        for records in (unit.work, unit.records):
            for record in records:
                step = parse_step_id(str(record.headers[1][1]))
                if step and (visit := visits.get(step[0])):
                    if (about := described.get((visit.id, record.topic))) is None:
                        about = messaging_attributes("send", record.topic) | _node_attributes(visit)
                        described[visit.id, record.topic] = about
                    self._sent(unit, visit, record, about, records is unit.work)
        for visit in visits.values():
            if visit.ended_at == unit.now and visit.data == visit.id and visit.number:
                self._visit_ended(visit, unit.now)
        for generation in unit.changes.generations:
            if generation.ended_at == unit.now:
                self._generation_ended(generation, unit.now)

    def _sent(self, unit: UnitOfWork, visit: Visit, record: Record, about: Attributes, is_work: bool) -> None:
        headers, of_run, is_wide = record.headers, visit.owner.run.traceparent, visit.spec.is_wide
        if not (is_work or is_wide):
            return
        traceparent, name, kind = str(headers[2][1]), f"send {record.topic}", self._api.SpanKind.PRODUCER
        parent = self._no_parent if is_wide else under(of_run)
        sampled = self._sampled(traceparent, parent, name, kind, about)
        headers[2] = "traceparent", (sent := _flagged(traceparent, sampled))
        if sampled and (is_work or _starts_child(unit, record)):
            ids = Ids(visit.run_id, str(headers[1][1]), traceparent)
            self._emit(ids, parent, name, kind, about, [of_run] if is_wide else [])
        if is_work and visit.spec.batch > 1:
            # The others run in the first one's trace, but their letters and events carry their own.
            for step in WORK.decode(record.value)["steps"][1:]:
                if place := parse_step_id(step["step_id"]):
                    own = step_traceparent(of_run, *place, own_trace=True)
                    if self._sampled(own, parent, name, kind, about):
                        self._emit(Ids(visit.run_id, step["step_id"], own), parent, name, kind, about, [of_run, sent])

    def _visit_ended(self, visit: Visit, now: float) -> None:
        if visit.kind == "wait" or visit.spec.is_wide:
            about = _node_attributes(visit) | {"fanfold.step_id": f"visit-{visit.id}", "fanfold.state": visit.state}
            if visit.spec.is_wide:
                about |= {
                    "fanfold.items": visit.counts.made,
                    "fanfold.items.failed": visit.counts.failed + visit.counts.discarded,
                }
            self._lasted(visit.owner, f"{visit.kind} {visit.node}", about, visit.started_at, now, False)

    def _generation_ended(self, generation: Generation, now: float) -> None:
        about = _generation_attributes(generation) | {
            "gen_ai.operation.name": "invoke_workflow",
            "fanfold.step_id": f"generation-{generation.number}",
            "fanfold.state": generation.status,
        }
        name = f"invoke_workflow {generation.run.workflow}"
        self._lasted(generation, name, about, generation.created_at, now, generation.status == "failed")

    def _lasted(
        self, generation: Generation, name: str, about: Attributes, began: float, ended: float, failed: bool
    ) -> None:
        """Nothing is its child: it is exported only at its end, which may be days away."""
        about["fanfold.run_id"] = generation.run_id
        parent = under(generation.run.traceparent)
        span = self._tracer.start_span(name, parent, attributes=about, start_time=int(began * 1e9))
        if failed:
            telemetry.mark_failed(span, "failed")
        span.end(int(ended * 1e9))


def _starts_child(unit: UnitOfWork, record: Record) -> bool:
    return record.topic == unit.names.commands and isinstance(decode_command(record.value).body, StartChild)


def _generation_attributes(generation: Generation) -> Attributes:
    return {"gen_ai.workflow.name": generation.run.workflow, "fanfold.generation": generation.number}


def _node_attributes(visit: Visit) -> Attributes:
    return _generation_attributes(visit.owner) | {"fanfold.node": visit.node}


def _spans() -> _Spans | None:
    tracer = telemetry.tracer()
    return None if tracer is None else _spans_of(tracer)


@lru_cache(maxsize=1)
def _spans_of(tracer: "Tracer") -> _Spans | None:
    """Only the SDK's tracer can be told which ids to use."""
    return _Spans(tracer) if hasattr(tracer, "id_generator") else None
