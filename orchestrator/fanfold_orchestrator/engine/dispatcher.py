"""Refills each consumer's window across runs, by priority and in turn."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from itertools import groupby

from fanfold_orchestrator.core.model import Item, Visit
from fanfold_orchestrator.core.rules import (
    bulk_actions,
    children,
    dispatch,
    items,
    progress,
    queues,
    stranded,
    unchanged,
)
from fanfold_orchestrator.core.rules.windows import Window
from fanfold_orchestrator.core.unit_of_work import UnitOfWork
from fanfold_orchestrator.engine.loader import lock_runs
from fanfold_orchestrator.engine.sources import COMPARED_AT_A_TIME, make_items
from fanfold_orchestrator.store.protocol import Store
from fanfold_schemas.graph import GraphSpec
from fanfold_schemas.routing import queue_parts

# These bound a transaction, and with it how long any other message waits.
_ITEMS_AT_A_TIME = 4096
_VISITS_AT_A_TIME = 512
_ROUNDS = 3
_TURNS_AT_A_TIME = 8
"""Free places are split at most this many ways. Slivers for every run would have every transaction touch them all."""


def refill(store: Store, unit: UnitOfWork) -> None:
    _Refill(store, unit).run()


class _Refill:
    """It locks further runs without waiting, because others are already held and no order could be kept."""

    def __init__(self, store: Store, unit: UnitOfWork) -> None:
        self._store, self._unit = store, unit
        self._stored_queues, self._stored_loads, self._keys_awake = store.backlog()
        self._offered: dict[Visit, str | None] = {}
        """The queue in which each visit has had its turn."""
        self._items_left: defaultdict[str, int] = defaultdict(lambda: _ITEMS_AT_A_TIME)
        """In this transaction, for each queue."""
        self._items_left[queues.NO_WORKER_NEEDED] = math.ceil(_ITEMS_AT_A_TIME / 2)  # a child run takes longer to start
        self._windows: dict[str, Window] = {}

    def run(self) -> None:
        unit = self._unit
        for _ in range(_ROUNDS):
            if self._keys_awake or unit.changes.wakeups:
                self._admit_parked_items()
            served = self._serve_queues()
            progress.advance_all(unit)
            # Serving can itself make work: newly parked items, the node after an empty fan-out, an undo after a cancel.
            fresh = any(one.dispatch.queue not in (None, self._offered.get(one)) for one in unit.changes.visits)
            if not served or not (fresh or unit.changes.wakeups):
                return
            self._stored_queues, self._keys_awake = [], False
        unit.more_to_do = True

    def _admit_parked_items(self) -> None:
        store, unit = self._store, self._unit
        admissions = store.admissions(unit)
        lock_runs(store, unit, {each.run_id for each in admissions}, wait=False)
        wanted: defaultdict[Visit, set[int]] = defaultdict(set)
        for each in admissions:
            if run := unit.runs.get(each.run_id):
                wanted[run.visits[each.visit]].add(each.item)
        store.load_items(wanted)
        for each in admissions:
            run = unit.runs.get(each.run_id)
            visit = run.visits[each.visit] if run else None
            if each.key not in unit.changes.wakeups and visit and visit.items[each.item].state == "parked":
                items.move(unit, visit, visit.items[each.item], "admit")
            else:
                unit.changes.wakeups[each.key] = each.limit  # look again, and let nothing overtake it meanwhile
        progress.advance_all(unit)

    def _free(self, queue: str) -> int:
        return self._windows[queue.partition("/")[0]].free(queue) if queue else _ITEMS_AT_A_TIME

    def _is_in_relief(self, queue: str) -> bool:
        return bool(queue) and queue in self._windows[queue.partition("/")[0]].only_for_lost_steps

    def _serve_queues(self) -> bool:
        unit = self._unit
        waiting = {visit: None for visit in unit.changes.visits if visit.dispatch.queue is not None}
        if not (waiting or self._stored_queues):
            return False
        self._open_windows({*self._stored_queues, *(visit.dispatch.queue or "" for visit in waiting)})
        if any(window.strands_keys for window in self._windows.values()):
            self._release_stranded_keys(waiting)
        # About as many visits are locked as the last refill had use for: a few wide ones, or many tasks.
        used = unit.pacing.visits_served
        counts = {
            queue: min(free, 2 * max(used.get(queue, 0), _TURNS_AT_A_TIME), _VISITS_AT_A_TIME)
            for queue in self._stored_queues
            if (free := self._free(queue))
        }
        waiting.update(dict.fromkeys(self._first_in_line(counts) if counts else ()))
        self._offered.update({visit: visit.dispatch.queue for visit in waiting})
        # Tasks have one item each, so theirs are fetched together.
        self._store.load_items({visit: {0} for visit in waiting if visit.counts.ready and not visit.spec.is_wide})

        def rank(visit: Visit) -> tuple[str, int]:
            return visit.consumer if visit.dispatch.queue else "", -visit.dispatch.priority

        served: Counter[str] = Counter()
        for _, equals in groupby(sorted(waiting, key=lambda visit: (*rank(visit), visit.dispatch.turn)), rank):
            # An equal share first; then those that used all of theirs share what the others left.
            self._share_out(self._share_out(list(equals), served), served)
        for queue, count in counts.items():
            used[queue] = served[queue]
            unit.more_to_do |= served[queue] >= count and self._free(queue) > 0
        return bool(served)

    def _release_stranded_keys(self, waiting: Iterable[Visit]) -> None:
        unserved = {queue for window in self._windows.values() for queue in window.strands_keys}
        for visit in dict.fromkeys([*waiting, *self._first_in_line(dict.fromkeys(unserved, _VISITS_AT_A_TIME))]):
            if visit.dispatch.queue in unserved and not visit.dispatch.stands_aside:
                stranded.step_aside(self._unit, visit)

    def _open_windows(self, all_queues: set[str]) -> None:
        by_consumer: defaultdict[str, dict[str, GraphSpec]] = defaultdict(dict)
        for queue in filter(None, all_queues):
            own = by_consumer[queue.partition("/")[0]]
            if graph := self._store.graph_of_version(queue_parts(queue)[0]):
                own[queue] = graph
        loads = dict(self._stored_loads)
        for partition, change in self._unit.changes.loads.items():
            loads[partition] = loads.get(partition, 0) + change
        self._windows = {name: Window(self._unit, name, own, loads) for name, own in by_consumer.items()}

    def _first_in_line(self, counts: dict[str, int]) -> list[Visit]:
        first, runs = self._store.first_in_line(counts), self._unit.runs
        lock_runs(self._store, self._unit, {run_id for run_id, _ in first}, wait=False)
        visits = (runs[run_id].visits[visit_id] for run_id, visit_id in first if run_id in runs)
        return [visit for visit in visits if visit.dispatch.queue is not None]

    def _share_out(self, line: list[Visit], served: Counter[str]) -> list[Visit]:
        """Returns the visits that could use more."""
        hungry = []
        shares: dict[str, int] = {}
        for visit in line:
            queue = visit.dispatch.queue or ""
            if queue and visit.source.basis and not stranded.takers_of(self._unit, visit):
                continue  # only a worker's code can tell which of a refresh's items are unchanged
            room = min(self._free(queue), math.ceil(self._items_left[queue] / visit.spec.batch))
            if room <= 0:
                self._unit.more_to_do |= self._free(queue) > 0
                continue
            share = min(room, shares.setdefault(queue, math.ceil(room / min(len(line), _TURNS_AT_A_TIME))))
            try:
                calls = self._do_bulk_action(visit, share) if visit.dispatch.bulk_action else self._serve(visit, share)
            except Exception as error:
                raise progress.Faulted(visit.owner) from error
            served[queue] += calls > 0 or not self._is_in_relief(queue)
            if calls >= share and queues.queue_for(visit) == queue:
                hungry.append(visit)
        return hungry

    def _do_bulk_action(self, visit: Visit, share: int) -> int:
        states = bulk_actions.states_concerned(visit)
        page = self._store.items_in(self._unit, visit, states, visit.dispatch.bulk_cursor, share)
        bulk_actions.apply(self._unit, visit, page, is_last=len(page) < share)
        self._items_left[visit.dispatch.queue or ""] -= len(page)
        self._unit.more_to_do = True
        return 0

    def _serve(self, visit: Visit, share: int) -> int:
        """Returns how many calls it sent."""
        unit, queue, free_calls = self._unit, visit.dispatch.queue or "", queues.free_calls(visit)
        limit = share if free_calls is None else min(share, free_calls)
        if visit.counts.woken:
            return self._admit_children(visit, limit)
        if not queues.may_begin_items(visit):
            return 0
        if visit.dispatch.stands_aside:
            stranded.step_back_in(unit, visit)
            return 0
        wanted, in_relief = limit * visit.spec.batch, self._is_in_relief(queue)
        if visit.source.basis and not in_relief and self._compares_first(visit):
            return 0
        ready = self._ready_items(visit, wanted)
        if in_relief:
            if not (ready := [item for item in ready if item.reason in ("lost", "returned")]):
                return 0
        elif len(ready) < wanted and queues.can_make_items(visit):
            # Items that are carried over or parked use no place in the window, so more of them are read.
            sifting = visit.source.carry is not None or visit.spec.per_key is not None
            count = max(wanted - len(ready), self._items_left[queue] if sifting else 0)
            ready += make_items(self._store, unit, visit, count)
            unit.more_to_do |= len(ready) < wanted and queues.can_make_items(visit)
        calls = dispatch.form_calls(visit, ready, limit)
        may_have_lost_more = visit.counts.ready > len(ready) and any(item.reason == "lost" for item in ready)
        if queue == queues.NO_WORKER_NEEDED:
            dispatch.start_children(unit, visit, [call[0] for call in calls])
        elif calls:
            dispatch.send_work(unit, visit, calls, self._windows[visit.consumer])
        self._items_left[queue] -= sum(map(len, calls))
        unit.more_to_do |= self._items_left[queue] <= 0
        visit.dispatch.turn = queues.FIRST_TURN if may_have_lost_more else unit.now
        unit.touch_visit(visit)
        return len(calls)

    def _compares_first(self, visit: Visit) -> bool:
        """Compare a page of a refresh's items. Returns whether more pages must come before any dispatch.

        What is kept first stays kept if the refresh is cut short. And a step that asks for another item's effect must
        be able to see whether that item has been kept.
        """
        unit, counts = self._unit, visit.counts

        def must_go_on() -> bool:
            return queues.can_make_items(visit) and (counts.unchanged >= counts.ready or bool(visit.spec.effects))

        if not (must_go_on() and unchanged.code_for(unit, visit)):
            return False
        made = counts.made
        make_items(self._store, unit, visit, COMPARED_AT_A_TIME)
        self._items_left[visit.dispatch.queue or ""] -= (counts.made - made) * _ITEMS_AT_A_TIME // COMPARED_AT_A_TIME
        visit.dispatch.turn = unit.now
        unit.more_to_do |= must_go_on()
        return must_go_on()

    def _admit_children(self, visit: Visit, limit: int) -> int:
        """Those that have woken go before any new one."""
        unit = self._unit
        woken = self._store.woken_items(unit, visit, limit)
        children.admit(unit, visit, woken)
        self._items_left[queues.NO_WORKER_NEEDED] -= len(woken)
        unit.more_to_do |= queues.queue_for(visit) is not None
        visit.dispatch.turn = unit.now
        return len(woken)

    def _ready_items(self, visit: Visit, limit: int) -> list[Item]:
        if not visit.counts.ready:
            return []
        loaded = [item for item in visit.items.values() if item.state == "ready"]
        if len(loaded) >= min(limit, visit.counts.ready):
            return sorted(loaded, key=lambda item: item.index)[:limit]
        return self._store.items_in(self._unit, visit, ("ready",), -1, limit)
