"""`Event`: what a subscriber to a workflow receives."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, lru_cache, partial
from typing import Any, Generic

from pydantic_core import to_json
from typing_extensions import TypeVar

from fanfold_consumers.api.outputs import stored_outputs
from fanfold_consumers.app import RUN_OUTPUT, App
from fanfold_consumers.errors import Reject
from fanfold_consumers.messages.methods import note_event
from fanfold_consumers.step.codec import read
from fanfold_consumers.step.execution import Execution, running_execution
from fanfold_schemas import marks, values
from fanfold_schemas.codec.origins import OUTSIDE, Origin, ValueReader, element_of
from fanfold_schemas.codec.typed import Codec
from fanfold_schemas.envelopes import EventEnvelope
from fanfold_schemas.graph import INPUT

T = TypeVar("T", default=Any)


@dataclass(frozen=True, kw_only=True)
class Event(Generic[T]):
    """Something that happened to a run, as a subscriber receives it. `T` is its payload's type, as in `Event[Report]`.

    For a unit test, make one with `Event.of`.
    """

    id: str = ""
    """It is the same each time that this event is delivered."""
    type: str
    """What happened, such as `run.succeeded`."""
    workflow: str = ""
    """The workflow of the run."""
    run_id: str = ""
    """The run that it happened to."""
    generation: int = 1
    """The generation of that run."""
    node: str = ""
    """The node, for an event about a node or an item. Otherwise it is empty."""
    visit: int = 1
    """Which visit to that node it is, from 1. Each lap of a loop is a visit."""
    key: str = ""
    """The item's key, for an event about an item. Otherwise it is empty."""
    at: float = 0.0
    """When it happened, in seconds since the epoch."""
    detail: str = ""
    """The error, or why the run stands still. It is empty for other events."""
    _read: Callable[[], T] = field(repr=False, compare=False)

    @staticmethod
    def of(type: str, payload: Any = None, **fields: Any) -> "Event[Any]":
        """Make an event for a unit test, as in `Event.of("run.succeeded", {"total": 3}, run_id="r")`."""
        return Event(type=type, _read=lambda: payload, **fields)

    @cached_property
    def payload(self) -> T:
        """The value that goes with the event, such as an output. A large one is read when it is first used."""
        return self._read()

    async def load(self) -> T:
        """Return `payload` without blocking the event loop while it is read. Use this in an `async def`."""
        return await asyncio.to_thread(lambda: self.payload)


def event_input(envelope: EventEnvelope, visit: int = 1, payload_marks: bytes | None = None) -> bytes:
    """The input of an event's delivery. A payload that is a reference stays one. Raises `ValueError`."""
    fields: dict[str, Any] = {**envelope, "visit": visit} if visit > 1 else {**envelope}
    payload = fields.pop("payload")
    if values.is_reference(payload):
        fields["stored_payload"] = payload.decode()
    else:
        fields["payload"] = values.parse(payload)
    if payload_marks:
        marks.attach(payload, payload_marks)
        fields["marks"] = payload_marks.decode()
    return marks.literal(to_json(fields))


def event_of(fields: dict[str, Any], codec: Codec, streamed: bool) -> Event[Any]:
    """From a delivery's input. If `streamed`, the payload is an `Outputs`, and `codec` describes one element."""
    execution = running_execution()
    note_event(execution, fields)
    origin = _origin(execution.services.app, fields)
    reader = _reader(codec, origin, streamed)
    store, convert = execution.services.values, partial(read, reader, f"The payload of {fields['type']}")

    def payload_of(value: bytes) -> Any:
        if values.is_reference(value):
            _require_run(execution, fields["run_id"])
        if streamed and value != values.NULL:
            return stored_outputs(store, value, convert)
        return None if streamed else convert(values.resolve(store, value))

    if stored := fields.pop("stored_payload", None):
        return Event(_read=partial(payload_of, stored.encode()), **fields)
    data = marks.attach(to_json(fields.pop("payload")), fields.pop("marks", "").encode())
    return Event.of(payload=payload_of(data), **fields)


def _origin(app: App, event: dict[str, Any]) -> Origin:
    """How the event's payload was written, if its workflow is in this app."""
    workflow, kind = event["workflow"], event["type"]
    node = app.graphs[workflow].by_name.get(event["node"]) if workflow in app.graphs else None
    sources = {"run.started": INPUT, "run.succeeded": RUN_OUTPUT, "node.waiting": node and node.show}
    if kind in ("node.succeeded", "item.succeeded"):
        sources[kind] = event["node"]
    origin = app.origins.get((workflow, sources.get(kind) or ""), OUTSIDE)
    return element_of(origin) if kind == "item.succeeded" and node and not node.many else origin


@lru_cache(maxsize=1024)
def _reader(codec: Codec, origin: Origin, streamed: bool) -> ValueReader:
    return ValueReader(codec, element_of(origin) if streamed else origin)


def _require_run(execution: Execution, run_id: str) -> None:
    """A deleted fan-out would look like an empty one. The run cannot be deleted later, while this delivery lives."""
    with execution.querying():
        is_deleted = execution.services.runs.is_deleted(run_id)
    if is_deleted:
        raise Reject(f"The payload was deleted with the run {run_id!r}. Give its workflow a longer retain=.")
