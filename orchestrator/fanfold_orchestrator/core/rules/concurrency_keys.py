"""Concurrency keys: limits that span runs, on the items that share a field's value or a record key's deliveries."""

from fanfold_orchestrator.core.model import Item, Visit
from fanfold_orchestrator.core.rules import items
from fanfold_orchestrator.core.unit_of_work import UnitOfWork
from fanfold_schemas import values
from fanfold_schemas.errors import Refused
from fanfold_schemas.graph import GraphSpec, NodeSpec
from fanfold_schemas.ids import digest
from fanfold_schemas.keys import field_key


def _input_field(spec: NodeSpec) -> str | None:
    """The field of the run's input that holds the node's key, unless each item holds its own."""
    if spec.per_key and (not spec.is_wide or spec.per_key[0].startswith("input.")):
        return spec.per_key[0].removeprefix("input.")
    return None


def needs_input(graph: GraphSpec) -> bool:
    return any(node.per_key and _input_field(node) for node in graph.nodes)


def keys_in_input(graph: GraphSpec, data: bytes) -> dict[str, str | Exception]:
    """For `Generation.input_keys`. A missing field fails only the items that need it."""
    parsed = values.parse(data)
    found: dict[str, str | Exception] = {}
    for field in filter(None, map(_input_field, graph.nodes)):
        try:
            found[field] = field_key(parsed, field)
        except Refused as error:
            found[field] = error
    return found


def key_of(visit: Visit, data: bytes) -> str | None:
    """The key of the item whose JSON is `data`. Raises `Refused` if it lacks the field."""
    run, spec = visit.owner.run, visit.spec
    if spec.per_key:
        field = _input_field(spec)
        key = (visit.owner.input_keys or {})[field] if field else field_key(values.parse(data), spec.per_key[0])
        if isinstance(key, Exception):
            raise key.with_traceback(None)
        return digest(visit.owner.spec.workflow, visit.node, key)
    if run.delivery and run.delivery["lane"] is not None and not visit.node.startswith("@"):
        return digest(run.workflow, visit.node, run.delivery["lane"])
    return None


def park(unit: UnitOfWork, visit: Visit, item: Item, data: bytes = b"") -> None:
    """Put a new item behind the others with its key, if it has one."""
    try:
        item.concurrency_key = key_of(visit, data)
    except Refused as error:
        items.fail(unit, visit, item, "schema", str(error))
    if item.concurrency_key:
        items.requeue(unit, visit, item)
