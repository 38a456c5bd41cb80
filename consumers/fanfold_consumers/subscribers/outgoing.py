"""`ctx.emit`, `ctx.trigger` and `ctx.signal`: gathered while the handler runs, and sent before its result."""

import re
import time
from collections import Counter
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any, Protocol

from pydantic import TypeAdapter

from fanfold_consumers.errors import Invalid
from fanfold_consumers.step.codec import encode
from fanfold_consumers.step.execution import Execution
from fanfold_consumers.subscribers.deliveries import EVENT_ID
from fanfold_schemas import limits, values
from fanfold_schemas.commands import Command, Signal, Trigger, build
from fanfold_schemas.errors import FanfoldError, Refused, Unavailable
from fanfold_schemas.graph import INPUT, parse_graph
from fanfold_schemas.ids import Ids, digest
from fanfold_schemas.tokens import read_token
from fanfold_schemas.validation import Check
from fanfold_topics.admin import Admin, Topic
from fanfold_topics.names import Names
from fanfold_topics.producer import Record, command_record

TOPIC_PATTERN = r"(?!\.\.?$)[A-Za-z0-9_.-]{1,249}"

_ANY: TypeAdapter[Any] = TypeAdapter(Any)
_LATEST_GRAPH = "SELECT g.spec FROM ns.workflows w JOIN ns.graphs g ON g.hash = w.graph WHERE w.name = %s"


class Named(Protocol):
    name: str


class SendingMethods:
    """None of these blocks, so an `async def` handler calls them without `await`."""

    _execution: Execution

    def emit(self, topic: str, value: object, *, key: str | None = None) -> None:
        """Write `value` as JSON to `topic` when the step succeeds."""
        execution, outgoing = self._execution, _outgoing(self._execution)
        _check_topic(outgoing.names, topic)
        scope = _scope(execution, key)
        data = encode(_ANY, value, "The emitted value")
        if len(data) + len(key or "") * 4 > limits.RECORD_BYTES:
            raise Invalid(f"A record holds at most {limits.RECORD_BYTES >> 10} KB. Emit the value's address instead.")
        content = digest(topic, key, values.content_digest(data))
        outgoing.counts[content] += 1
        event_id = digest(scope, content, outgoing.counts[content])
        headers = execution.ids._replace(run_id=execution.visible_run_id).headers()
        outgoing.emitted.append(Record(topic, key, data, [*headers, (EVENT_ID, event_id)]))

    def trigger(
        self,
        workflow: str | Named,
        input: object = None,
        *,
        key: str | None = None,
        priority: int = 0,
        labels: Mapping[str, str] | None = None,
    ) -> str:
        """Start a run when the step succeeds, and return its id. `key` tells several runs of one step apart."""
        execution, name = self._execution, workflow if isinstance(workflow, str) else workflow.name
        run_id = f"{name}-{digest(_scope(execution, key), name)[:24]}"
        fields = {"priority": priority, "labels": {"caused_by": execution.visible_run_id, **(labels or {})}}
        text = encode(_ANY, input, "The input").decode()
        body = _built("trigger", workflow=name, run_id=run_id, input=text, **fields)
        _outgoing(execution).add(f"trigger:{run_id}", body)
        return run_id

    def signal(
        self,
        run_id: str | None = None,
        node: str | None = None,
        payload: object = None,
        *,
        token: str | None = None,
        visit: int = 1,
        key: str | None = None,
    ) -> None:
        """Answer a wait when the step succeeds. `key` tells several signals from one step to one wait apart."""
        execution = self._execution
        if (run_id is None, node is None) != (token is not None,) * 2:
            raise Invalid("ctx.signal needs either a run and a node, or a token.")
        target = {"run_id": run_id, "node": node, "visit": visit, "token": token}
        body = _built("signal", payload=encode(_ANY, payload, "The payload").decode(), **target)
        _outgoing(execution).add(f"signal:{digest(_scope(execution, key), target)}", body)


def _scope(execution: Execution, key: str | None) -> tuple[object, ...]:
    """The same for every attempt, replay and generation of an item. Batches are not, so they share their visit's."""
    work, is_batch = execution.work, execution.handler.batch is not None
    if key is None and is_batch:
        raise Invalid("What a batch sends needs key=, because an item may be retried in another batch.")
    if not isinstance(key, str | None):
        raise Invalid(f"key= must be a string, and is {key!r}.")
    return execution.ids.run_id, work["node"], work["visit"], None if is_batch else execution.key, key


def _built(kind: str, **fields: object) -> Trigger | Signal:
    try:
        body = build(kind, **fields)
    except Refused as error:
        raise Invalid(str(error)) from None
    assert isinstance(body, Trigger | Signal)
    return body


def _check_topic(names: Names, topic: str) -> None:
    if not isinstance(topic, str) or not re.fullmatch(TOPIC_PATTERN, topic):
        raise Invalid(f"{topic!r} cannot name a topic. Use ASCII letters, digits, '_', '.' and '-'.")
    if topic in names.inbox or topic.startswith((names.work(""), names.dlq(""), names.events(""))):
        raise Invalid(f"{topic} is one of Fanfold's own topics. Emit to another, or use ctx.trigger or ctx.signal.")


def _outgoing(execution: Execution) -> "Outgoing":
    fresh = Outgoing(execution)
    outgoing: Outgoing = execution.local.setdefault("outgoing", fresh)
    if outgoing is fresh:
        execution.finishers.append(outgoing.send)
        execution.finishers_block = True
    return outgoing


class Outgoing:
    def __init__(self, execution: Execution) -> None:
        self.names = Names(execution.services.settings.namespace)
        self.emitted: list[Record] = []
        self.commands: dict[str, Trigger | Signal] = {}
        self.counts: Counter[str] = Counter()
        self._execution = execution

    def add(self, command_id: str, body: Trigger | Signal) -> None:
        if self.commands.setdefault(command_id, body) != body:
            raise Invalid(f"This step sends two different {body.kind}s to one place. Give each its own key=.")

    def send(self, error: BaseException | None) -> None:
        execution = self._execution
        services = execution.services
        # In a batch the error may be one item's, while the others succeed.
        if execution.shadow or execution.failed or (error and not execution.handler.batch):
            return
        execution.check_fence()
        if services.producer is None:
            services.shared.setdefault("sent", []).extend([*self.emitted, *self.commands.values()])
            return
        checks = lru_cache(maxsize=None)(self._input_check)
        commands = [self._record(command_id, body, checks) for command_id, body in self.commands.items()]
        self._make_topics()
        try:
            services.producer.deliver([*self.emitted, *filter(None, commands)], give_up=lambda: execution.fenced)
        except Unavailable:
            execution.check_fence()
            raise

    def _input_check(self, workflow: str) -> Check:
        spec = self._execution.query(lambda session: session.value(_LATEST_GRAPH, [workflow]))
        if spec is None:
            raise FanfoldError(f"No workflow {workflow!r} is registered. Start its worker, or run: fanfold migrate APP")
        return _check_of(spec)

    def _record(self, command_id: str, body: Trigger | Signal, checks: Callable[[str], Check]) -> Record | None:
        """Checked here, so that a mistake is this consumer's dead letter and not the orchestrator's."""
        execution, store = self._execution, self._execution.services.values
        field = "input" if isinstance(body, Trigger) else "payload"
        data = getattr(body, field).encode()
        try:
            run_id = body.run_id or self._run_of_token(getattr(body, "token", ""))
            if isinstance(body, Trigger):
                checks(body.workflow)(store, data)
            if len(data) > limits.INLINE_BYTES:
                if execution.query(lambda session: session.value("SELECT ns.is_deleted(%s)", [run_id])):
                    return None
                body = body.model_copy(update={field: values.stow(store, run_id, data).decode()})
        except Refused as refusal:
            raise Invalid(str(refusal)) from None
        command = Command(command_id, body, execution.handler.consumer)
        return command_record(self.names, command, Ids(run_id, execution.ids.step_id, execution.ids.traceparent))

    def _run_of_token(self, token: str) -> str:
        sql = "SELECT value FROM ns.secrets WHERE name = 'signal_tokens'"
        return read_token(self._execution.query(lambda session: session.value(sql)), token).run_id

    def _make_topics(self) -> None:
        services = self._execution.services
        known: set[str] = services.shared.setdefault("emitted topics", set())
        while new := {record.topic for record in self.emitted} - known:
            settings = services.settings
            try:
                Admin(settings).provision(Topic(name, settings.partitions, settings.topic_retention) for name in new)
                known.update(new)
            except Unavailable:  # an outage delays the step, and never fails it
                self._execution.check_fence()
                time.sleep(0.5)


@lru_cache(maxsize=256)
def _check_of(spec: bytes) -> Check:
    return Check(parse_graph(spec), INPUT)
