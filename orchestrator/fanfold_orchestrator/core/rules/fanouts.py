"""Turning a fan-out's source into items, as dispatch needs them."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from fanfold_orchestrator.core.model import Item, Visit
from fanfold_orchestrator.core.rules import items
from fanfold_orchestrator.core.rules.arguments import inline_bytes
from fanfold_orchestrator.core.unit_of_work import World
from fanfold_schemas import values
from fanfold_schemas.errors import Refused
from fanfold_schemas.ids import digest
from fanfold_schemas.keys import ContentKeys, field_key

_BYTES_AT_A_TIME = 8 * 1024 * 1024


class Entry(NamedTuple):
    key: str
    data: bytes
    position: str | None = None


def connect(world: World, visit: Visit, source: Visit | None) -> None:
    """`source` is None for a fan-out over the run's input."""
    visit.drained, visit.total = False, None
    if source and source.spec.is_wide:
        visit.upstream, visit.streaming = source.id, source.state == "open"
        visit.cursor = 0 if visit.streaming else -1
        if not visit.streaming and not source.spec.many:
            visit.total = source.succeeded
    else:
        visit.source = (source.output if source else visit.owner.input) or b"[]"
        visit.total = values.reference(visit.source).get("count") or len(_current_part(world, visit)[1])
    if visit.total == 0:
        finish(world, visit)


def finish(world: World, visit: Visit) -> None:
    if not visit.drained:
        visit.drained, visit.total, visit.read_ahead = True, visit.made, None
        world.touch_visit(visit)


def _current_part(world: World, visit: Visit) -> tuple[list[str], list[bytes]]:
    if visit.read_ahead is None:
        visit.read_ahead = values.read_part(world.values, visit.source or b"[]", visit.part)
    return visit.read_ahead


def from_list(world: World, visit: Visit, count: int) -> list[Entry]:
    count, field = min(count, (visit.total or 0) - visit.made), visit.spec.key
    entries: list[Entry] = []
    size = 0
    while len(entries) < count and (size < _BYTES_AT_A_TIME or len(entries) % visit.spec.batch):
        keys, elements = _current_part(world, visit)
        span = slice(visit.cursor, visit.cursor + count - len(entries))
        taken = elements[span]
        names = [field_key(values.parse(element), field) for element in taken] if field else keys[span]
        entries += map(Entry, names, taken)
        size += sum(map(len, taken))
        visit.cursor += len(taken)
        if visit.cursor >= len(elements):
            visit.part, visit.cursor, visit.read_ahead = visit.part + 1, 0, None
    return entries


def from_upstream(world: World, visit: Visit, upstream: Visit, sources: Sequence[Item], count: int) -> list[Entry]:
    """Takes whole `sources`, in order, until it has `count` entries."""
    field = visit.spec.key
    entries: list[Entry] = []
    size = 0
    for source in sources:
        if len(entries) >= count or size >= _BYTES_AT_A_TIME:
            break
        visit.cursor = (source.serial or 0) if visit.streaming else source.index
        position, output = source.position or f"{source.index:08x}", source.output or values.NULL
        if upstream.spec.many:
            elements = list(values.elements(world.values, output))
            keys = [field_key(values.parse(one), field) for one in elements] if field else ContentKeys().of(elements)
            for number, (key, element) in enumerate(zip(keys, elements, strict=True)):
                entries.append(Entry(f"{source.key}/{key}", element, f"{position}{number:06x}"))
                size += len(element)
        else:
            data = values.resolve(world.values, output)
            entries.append(Entry(_chained_key(source.key, data, field), data, position))
            size += len(data)
    return entries


def _chained_key(source_key: str, data: bytes, field: str | None) -> str:
    """Scoped by the source's key unless it repeats it, because two items' outputs may well share a value."""
    try:
        key = field_key(values.parse(data), field) if field else source_key
    except Refused:
        return source_key
    return source_key if f"/{source_key}".endswith(f"/{key}") else f"{source_key}/{key}"


def admit(world: World, visit: Visit, entries: Sequence[Entry], earlier: Mapping[str, Item]) -> None:
    """`earlier` holds, by key, the items that a rerun of single items may take over."""
    limit = inline_bytes(world, visit.spec, visit.spec.batch)
    laned = visit.spec.per_key is not None
    for key, data, position in entries:
        value = data if len(data) <= limit else values.stow(world.values, visit.run_id, data, limit)
        item = items.add(world, visit, "ready", key, value)
        item.position = position
        if earlier and _take_over(world, visit, item, earlier.get(key)):
            continue
        if laned:
            join_lane(world, visit, item, data)
    if visit.made == visit.total:
        finish(world, visit)
    world.touch_visit(visit)


def _take_over(world: World, visit: Visit, item: Item, earlier: Item | None) -> bool:
    scope = visit.owner.scope or {}
    named = item.key in scope["items"] and scope["start"].partition(".")[0] == visit.node
    if earlier is None or named or values.fingerprint(earlier.input) != values.fingerprint(item.input):
        return False
    if earlier.state == "succeeded":
        items.succeed(world, visit, item, earlier.output or values.NULL)
        return True
    if earlier.state == "discarded" or (earlier.state == "failed" and earlier.letter is not None):
        item.reason, item.error, item.redrives = earlier.reason, earlier.error, earlier.redrives
        item.lane = earlier.lane  # for a retry
        if earlier.state == "discarded":
            items.move(world, visit, item, "discarded")
        else:
            items.dead_letter(world, visit, item)
        return True
    return False


def join_lane(world: World, visit: Visit, item: Item, data: bytes | None) -> None:
    """Park a new item behind the others with its concurrency key, if it has one."""
    try:
        item.lane = lane_of(world, visit, data)
    except Refused as error:
        items.fail(world, visit, item, "schema", str(error))
    if item.lane:
        items.move(world, visit, item, "parked")


def lane_of(world: World, visit: Visit, data: bytes | None) -> str | None:
    """Raises `Refused` if the item lacks its concurrency key."""
    run, per_key = visit.owner.run, visit.spec.per_key
    if per_key:
        field = per_key[0]
        if data is None or field.startswith("input."):
            data, field = values.resolve(world.values, visit.owner.input), field.removeprefix("input.")
        return digest(run.workflow, visit.node, field_key(values.parse(data), field))
    if run.delivery and run.delivery["lane"] is not None and not visit.node.startswith("@"):
        return digest(run.workflow, visit.node, run.delivery["lane"])
    return None
