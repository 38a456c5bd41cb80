"""The record that asks a consumer for one call."""

from collections.abc import Sequence

from fanfold_orchestrator.state import Item, Visit
from fanfold_schemas.envelopes import WORK
from fanfold_schemas.ids import Ids, step_id, step_traceparent

LOSSES_BEFORE_ISOLATION = 2


def step_ids(visit: Visit, item: Item) -> Ids:
    step = visit.id, item.index, item.attempt
    return Ids(visit.run_id, step_id(*step), step_traceparent(visit.owner.run.traceparent, *step, visit.spec.is_wide))


def arguments_of(visit: Visit) -> dict[str, bytes]:
    return {name: value.encode() for name, value in visit.arguments.items()}


def work_for(visit: Visit, items: Sequence[Item], arguments: dict[str, bytes] | None = None) -> bytes:
    return WORK.encode(
        {
            "workflow": visit.owner.run.workflow,
            "node": visit.node,
            "generation": visit.generation,
            "visit": visit.number,
            "isolated": items[0].losses >= LOSSES_BEFORE_ISOLATION,
            "arguments": arguments_of(visit) if arguments is None else arguments,
            "steps": [
                {"step_id": step_id(visit.id, item.index, item.attempt), "key": item.key, "item": item.input}
                for item in items
            ],
        }
    )
