"""Refills each consumer's window across runs, by priority and in turn."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection
from itertools import groupby

from fanfold_orchestrator.core.model import Item, Visit
from fanfold_orchestrator.core.rules import dispatch, fanouts, items, progress, status
from fanfold_orchestrator.core.rules.windows import Window
from fanfold_orchestrator.core.unit_of_work import World
from fanfold_orchestrator.store.protocol import Store

# These bound a transaction, and with it how long any other message waits.
_ITEMS_AT_A_TIME = 2048
_VISITS_AT_A_TIME = 512
_ROUNDS = 3
_TURNS_AT_A_TIME = 8
"""Free places are split at most this many ways. Slivers for every run would have every transaction touch them all."""


def refill(store: Store, world: World) -> None:
    queues, stored_loads, lanes_wait = store.backlog()
    budget = _Budget()
    for _ in range(_ROUNDS):
        if lanes_wait or world.changes.wakeups:
            _promote_lanes(store, world)
        served = _serve_queues(store, world, queues, stored_loads, budget)
        progress.advance_all(world)
        # Serving can itself make work: a lane's new items, the node after an empty fan-out, an undo after a cancel.
        fresh = any(visit.queue is not None and visit not in budget.offered for visit in world.changes.visits)
        if not served or not (fresh or world.changes.wakeups):
            return
        queues, lanes_wait = [], False
    world.more_to_do = True


class _Budget:
    def __init__(self) -> None:
        self.offered: set[Visit] = set()
        self.items: defaultdict[str, int] = defaultdict(lambda: _ITEMS_AT_A_TIME)
        """Left in this transaction, for each queue."""


def _lock(store: Store, world: World, run_ids: Collection[str]) -> None:
    """Without waiting, because other runs are already held and no order could be kept."""
    if absent := set(run_ids) - world.runs.keys():
        world.runs.update(store.lock_runs(absent, wait=False))


def _promote_lanes(store: Store, world: World) -> None:
    heads = store.lane_heads(world)
    _lock(store, world, {head.run_id for head in heads})
    wanted: defaultdict[Visit, set[int]] = defaultdict(set)
    for head in heads:
        if run := world.runs.get(head.run_id):
            wanted[run.visits[head.visit]].add(head.item)
    store.load_items(wanted)
    for head in heads:
        run = world.runs.get(head.run_id)
        visit = run.visits[head.visit] if run else None
        if head.lane not in world.changes.wakeups and visit and visit.items[head.item].state == "parked":
            items.move(world, visit, visit.items[head.item], "ready")
        else:
            world.changes.wakeups[head.lane] = head.places  # look again, and let nothing overtake it meanwhile
    progress.advance_all(world)


def _serve_queues(
    store: Store, world: World, stored_queues: list[str], stored_loads: dict[tuple[str, int], int], budget: _Budget
) -> bool:
    waiting = {visit: None for visit in world.changes.visits if visit.queue is not None}
    by_consumer: defaultdict[str, list[str]] = defaultdict(list)
    for queue in {*stored_queues, *(visit.queue or "" for visit in waiting)}:
        by_consumer[queue.partition("/")[0]].append(queue)
    if not by_consumer:
        return False
    loads = dict(stored_loads)
    for partition, change in world.changes.loads.items():
        loads[partition] = loads.get(partition, 0) + change
    windows = {name: Window(world.registry, name, queues, loads) for name, queues in by_consumer.items() if name}

    def free(queue: str) -> int:
        return windows[queue.partition("/")[0]].free(queue) if queue else _ITEMS_AT_A_TIME

    # About as many visits are locked as the last refill had use for: a few wide ones, or many tasks.
    used = world.registry.visits_served
    counts = {
        queue: min(free(queue), 2 * max(used[queue], _TURNS_AT_A_TIME), _VISITS_AT_A_TIME)
        for queue in stored_queues
        if free(queue)
    }
    first = store.first_in_line(counts) if counts else []
    _lock(store, world, {run_id for run_id, _ in first})
    for run_id, visit_id in first:
        if (run := world.runs.get(run_id)) and run.visits[visit_id].queue is not None:
            waiting[run.visits[visit_id]] = None
    budget.offered.update(waiting)
    # Tasks have one item each, so theirs are fetched together.
    store.load_items({visit: {0} for visit in waiting if visit.ready and not visit.spec.is_wide})

    def rank(visit: Visit) -> tuple[str, int]:
        return visit.consumer if visit.queue else "", -visit.priority

    served: Counter[str] = Counter()
    for (consumer, _), equals in groupby(sorted(waiting, key=lambda visit: (*rank(visit), visit.turn)), rank):
        line = list(equals)
        # An equal share first; then those that used all of theirs share what the others left.
        for _ in range(2):
            hungry = []
            shares: dict[str, int] = {}
            for visit in line:
                queue = visit.queue or ""
                room = min(free(queue), math.ceil(budget.items[queue] / visit.spec.batch))
                if room <= 0:
                    world.more_to_do |= free(queue) > 0
                    continue
                share = min(room, shares.setdefault(queue, math.ceil(room / min(len(line), _TURNS_AT_A_TIME))))
                try:
                    calls = _serve(store, world, visit, share, windows.get(consumer), budget)
                except Exception as error:
                    raise progress.Faulted(visit.owner) from error
                served[queue] += 1
                if calls >= share and status.queue_for(visit) == queue:
                    hungry.append(visit)
            line = hungry
    for queue, count in counts.items():
        used[queue] = served[queue]
        world.more_to_do |= served[queue] >= count and free(queue) > 0
    return bool(served)


def _serve(store: Store, world: World, visit: Visit, share: int, window: Window | None, budget: _Budget) -> int:
    """Returns how many calls it sent."""
    queue = visit.queue or ""
    if visit.chore:
        some = store.items_in(world, visit, dispatch.chore_states(visit), visit.chore_cursor, share)
        dispatch.do_chore(world, visit, some, last=len(some) < share)
        budget.items[queue] -= len(some)
        world.more_to_do = True
        return 0
    free_calls = status.free_calls(visit)
    limit = share if free_calls is None else min(share, free_calls)
    wanted = limit * visit.spec.batch
    ready = _ready_items(store, world, visit, wanted)
    if len(ready) < wanted and status.can_feed(visit):
        # Items that are taken over or parked use no place in the window, so more of them are read.
        sifting = visit.carry is not None or visit.spec.per_key is not None
        ready += _feed(store, world, visit, max(wanted - len(ready), budget.items[queue] if sifting else 0))
        world.more_to_do |= len(ready) < wanted and status.can_feed(visit)
    calls = dispatch.form_calls(visit, ready, limit)
    if window:
        dispatch.send_work(world, visit, calls, window.take(queue, len(calls)) if calls else [])
    else:
        dispatch.start_children(world, visit, [call[0] for call in calls])
    budget.items[queue] -= sum(map(len, calls))
    world.more_to_do |= budget.items[queue] <= 0
    visit.turn = world.now
    world.touch_visit(visit)
    return len(calls)


def _ready_items(store: Store, world: World, visit: Visit, limit: int) -> list[Item]:
    if not visit.ready:
        return []
    loaded = [item for item in visit.items.values() if item.state == "ready"]
    if len(loaded) >= min(limit, visit.ready):
        return sorted(loaded, key=lambda item: item.index)[:limit]
    return store.items_in(world, visit, ("ready",), -1, limit)


def _feed(store: Store, world: World, visit: Visit, count: int) -> list[Item]:
    """Make about `count` more items, and return those that are ready."""
    first = visit.made
    exhausted = False
    if visit.upstream is None:
        entries = fanouts.from_list(world, visit, count)
    else:
        upstream = visit.owner.run.visits[visit.upstream]
        sources = store.successes(world, upstream.data, visit.streaming, visit.cursor, count)
        entries = fanouts.from_upstream(world, visit, upstream, sources, count)
        exhausted = not visit.streaming and len(sources) < count and (not sources or visit.cursor == sources[-1].index)
    earlier: list[Item] = []
    if visit.carry is not None and entries:
        positions = [entry.position for entry in entries if entry.position]
        earlier = store.items_at(visit.carry, positions or range(first, first + len(entries)))
    fanouts.admit(world, visit, entries, {item.key: item for item in earlier})
    if exhausted:
        fanouts.finish(world, visit)
    return [item for index in range(first, visit.made) if (item := visit.items[index]).state == "ready"]
