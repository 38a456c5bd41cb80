"""`Event`: what a subscriber to a workflow receives."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, Generic

from pydantic import TypeAdapter
from pydantic_core import to_json
from typing_extensions import TypeVar

from fanfold_consumers.api.outputs import stored_outputs
from fanfold_consumers.errors import Reject
from fanfold_consumers.step.codec import decode
from fanfold_consumers.step.execution import Execution, current_execution
from fanfold_schemas import values
from fanfold_schemas.envelopes import EventEnvelope

T = TypeVar("T", default=Any)


@dataclass(frozen=True, kw_only=True)
class Event(Generic[T]):
    """A fact about a run. `T` is its payload's type. For a unit test, make one with `Event.of`."""

    id: str = ""
    type: str
    workflow: str = ""
    run_id: str = ""
    generation: int = 1
    node: str = ""
    key: str = ""
    at: float = 0.0
    detail: str = ""
    _read: Callable[[], T] = field(repr=False, compare=False)

    @staticmethod
    def of(type: str, payload: Any = None, **fields: Any) -> "Event[Any]":
        return Event(type=type, _read=lambda: payload, **fields)

    @cached_property
    def payload(self) -> T:
        """A large one is read from Postgres when it is first used."""
        return self._read()

    async def load(self) -> T:
        """`payload`, leaving the event loop free while it is read."""
        return await asyncio.to_thread(lambda: self.payload)


def event_input(envelope: EventEnvelope) -> bytes:
    """The input of an event's delivery. A payload that is a reference stays one. Raises `ValueError`."""
    fields: dict[str, Any] = {**envelope}
    payload = fields.pop("payload")
    if values.is_reference(payload):
        fields["stored_payload"] = payload.decode()
    else:
        fields["payload"] = values.parse(payload)
    return to_json(fields)


def event_of(fields: dict[str, Any], adapter: TypeAdapter[Any], streamed: bool) -> Event[Any]:
    """From a delivery's input. If `streamed`, the payload is an `Outputs`, and `adapter` describes one element."""
    execution = current_execution.get()
    assert execution
    store, convert = execution.services.values, partial(decode, adapter, f"The payload of {fields['type']}")

    def read(value: bytes) -> Any:
        if values.is_reference(value):
            _require_run(execution, fields["run_id"])
        if streamed and value != values.NULL:
            return stored_outputs(store, value, convert)
        return None if streamed else convert(values.resolve(store, value))

    if stored := fields.pop("stored_payload", None):
        return Event(_read=partial(read, stored.encode()), **fields)
    return Event.of(payload=read(to_json(fields.pop("payload"))), **fields)


def _require_run(execution: Execution, run_id: str) -> None:
    """Or a deleted fan-out would pass for an empty one. From here on, this delivery keeps the run from deletion."""
    if execution.query(lambda session: session.value("SELECT ns.is_deleted(%s)", [run_id])):
        raise Reject(f"The payload was deleted with the run {run_id!r}. Give its workflow a longer retain=.")
