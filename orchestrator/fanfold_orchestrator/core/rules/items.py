"""An item's life. Every change of state goes through `move`, which keeps all the counters."""

import random

from fanfold_orchestrator.core.model import LANE_HOLDING_STATES, Attempt, Item, ItemState, Visit
from fanfold_orchestrator.core.rules import events, letters, routes
from fanfold_orchestrator.core.unit_of_work import Closing, World
from fanfold_schemas import values
from fanfold_schemas.errors import Refused
from fanfold_schemas.limits import bounded

SET_ASIDE = "paused"
"""The `reason` of an item that is held only because its run is."""


def add(world: World, visit: Visit, state: ItemState, key: str = "", value: bytes = b"") -> Item:
    item = Item(visit.id, visit.made, state, key, value, world.now)
    visit.items[item.index] = item
    visit.made += 1
    setattr(visit, state, getattr(visit, state) + 1)
    world.changes.items[item] = None
    return item


def move(world: World, visit: Visit, item: Item, state: ItemState) -> None:
    before = item.state
    setattr(visit, before, getattr(visit, before) - 1)
    setattr(visit, state, getattr(visit, state) + 1)
    item.state, item.due_at = state, None
    changes = world.changes
    changes.items[item] = None
    if before == "running" and item.leads:
        visit.calls -= 1
        if item.partition >= 0:
            changes.loads[visit.consumer, item.partition] -= 1
    if item.lane and (state == "parked" or (before in LANE_HOLDING_STATES and state not in LANE_HOLDING_STATES)):
        changes.wakeups[item.lane] = visit.spec.per_key[1] if visit.spec.per_key else 1
    world.touch_visit(visit)


def requeue(world: World, visit: Visit, item: Item) -> None:
    """Make it dispatchable. If it has given up its place in a lane, it queues for one again."""
    if must_leave_lanes(visit):
        leave_lane(world, visit, item)
    else:
        move(world, visit, item, "parked" if item.lane and item.state not in LANE_HOLDING_STATES else "ready")


def must_leave_lanes(visit: Visit) -> bool:
    """A run that waits for a resume must not keep other runs from the places of its concurrency keys."""
    return visit.spec.per_key is not None and bool(visit.owner.paused or visit.owner.halt)


def leave_lane(world: World, visit: Visit, item: Item) -> None:
    move(world, visit, item, "held")
    item.reason = SET_ASIDE


def delay(world: World, visit: Visit, item: Item, seconds: float) -> None:
    move(world, visit, item, "delayed")
    world.set_timer(item, seconds)


def supersede(item: Item) -> None:
    """Its current step is given up, so a result that still comes for it is stale."""
    item.unanswered = [*(item.unanswered or ()), item.attempt]


def accept(world: World, visit: Visit, item: Item, output: bytes) -> None:
    """Make `output` the item's. Raises `Unfit`, having changed nothing, if the graph does not allow it."""
    try:
        parsed = world.registry.check(visit.owner.spec, visit.node)(world.values, output)
    except Refused as error:
        raise routes.Unfit("schema", str(error)) from None
    if not visit.spec.is_wide:
        visit.label, visit.route = routes.chosen_by(visit, parsed)
    succeed(world, visit, item, output)


def succeed(world: World, visit: Visit, item: Item, output: bytes) -> None:
    move(world, visit, item, "succeeded")
    item.output, item.error, item.reason = output, None, None
    visit.streak = 0
    if not visit.spec.is_wide:
        visit.output = output
        return
    graph = visit.owner.spec
    if visit.node in graph.fanouts_over:
        item.serial = visit.succeeded
    if visit.node in graph.shown:
        add_to_digest(visit, item, 1)
    if world.registry.item_events:
        events.item_event(world, visit, item, "item.succeeded")


def add_to_digest(visit: Visit, item: Item, sign: int) -> None:
    """A sum, so that the order in which items finish does not matter."""
    share = values.content_digest(f"{item.key}\0{values.fingerprint(item.output or b'')}".encode())
    visit.digest = f"{(int(visit.digest or '0', 16) + sign * int(share, 16)) % 2**128:032x}"


def note_failure(world: World, visit: Visit, item: Item, reason: str, error: str) -> None:
    item.reason, item.error = reason, bounded(error)
    world.changes.attempts.append(
        Attempt(
            visit.id,
            item.index,
            item.attempt,
            reason,
            item.error,
            item.worker,
            item.queued_at,
            item.started_at,
            world.now,
        )
    )


def retry_or_fail(world: World, visit: Visit, item: Item, reason: str, error: str) -> None:
    item.failures += 1
    retry = visit.spec.retry
    if item.failures >= retry.attempts:
        fail(world, visit, item, reason, error)
        return
    note_failure(world, visit, item, reason, error)
    visit.streak += 1
    visit.retries += 1
    world.stats(visit).retries += 1
    ceiling = min(retry.max_backoff, retry.backoff * retry.factor ** min(item.failures - 1, 64))
    # Seeded by the step, so that the decision stays a function of its inputs.
    jitter = random.Random(hash((visit.id, item.index, item.attempt))).uniform(0.5, 1)
    delay(world, visit, item, ceiling * jitter)


def fail(world: World, visit: Visit, item: Item, reason: str, error: str) -> None:
    note_failure(world, visit, item, reason, error)
    visit.streak += 1
    world.stats(visit).failed += 1
    dead_letter(world, visit, item)
    events.item_event(world, visit, item, "item.failed")


def dead_letter(world: World, visit: Visit, item: Item) -> None:
    """End an item that has its `reason` and `error`. A shadow's failures concern nobody's DLQ."""
    visit.error = item.error
    if not visit.owner.shadow:
        letter = letters.for_item(world, visit, item)
        item.letter = letter.id
        policy = world.registry.policy(visit.consumer)
        may_redrive = letter.letter_class == "exhausted" and item.redrives < policy.redrive_limit
        if may_redrive and policy.redrive_after is not None:
            delay(world, visit, item, policy.redrive_after)
            return
    move(world, visit, item, "failed")


def close_letter(world: World, visit: Visit, item: Item, action: str, by: str, why: str) -> None:
    if item.letter is not None:
        world.changes.closings.append(Closing(item.letter, None, action, by, why))
    item.letter, item.failures, item.losses = None, 0, 0
    if action == "redrive":
        item.redrives += 1
    visit.streak = 0
