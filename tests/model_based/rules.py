"""What must hold. It reads committed rows and the messages that went in, and asks the core nothing."""

from collections import Counter
from typing import get_args

from fanfold_orchestrator.core.messages import ResultMessage, StepLost, TimerDue
from fanfold_schemas import values
from fanfold_schemas.graph import END
from fanfold_schemas.ids import child_run_id, digest, step_id
from fanfold_schemas.states import LIVE_STATES, ItemState

RESOLVED = b'"resolved"'
"""In every output that a person gives."""


class Rules:
    def __init__(self):
        self._before = {}
        """By visit and index: the item's state, attempt and output, and whether its visit was open."""
        self._calls = {}
        self._ended = {}
        self._answered = set()
        self.dispatched = set()

    def after_transaction(self, state, messages, unit):
        _counters(state)
        _letters(state)
        _routes(state)
        _answers(state)
        self._limits(state, unit)
        self._results(state, messages)
        self._endings(state)
        self._before = {
            (visit.id, item.index): (item.state, item.attempt, item.output, visit.state == "open")
            for visit, item in state.items()
        }

    def _limits(self, state, unit):
        """A child that is ending takes its place back unasked, so the limit is judged when something is started."""
        keys, entered = Counter(), {}
        for visit in state.visits():
            started = [
                item
                for item in visit.items.values()
                if item.state == "running" and item.attempt > self._before.get((visit.id, item.index), (0, 0))[1]
            ]
            limit = visit.owner.concurrency.get(visit.node) or visit.spec.concurrency
            if started:
                assert not limit or visit.counts.calls <= limit, f"concurrency exceeded: {visit}"
                assert not visit.owner.paused, f"a paused run dispatched: {visit}"
                has_place = visit.owner.ending or visit.owner.place_request is None
                assert has_place, f"a child with no place dispatched: {visit}"
            for item in visit.items.values() if visit.spec.per_key and visit.kind == "fanout" else ():
                if item.state == "running" and b'"tenant"' in item.input:
                    key = visit.owner.run.workflow, visit.node, item.input.partition(b'"tenant":')[2][:1]
                    keys[key] += 1
                    entered[key] = visit.spec.per_key[1]
        assert all(keys[key] <= places for key, places in entered.items()), f"per_key exceeded: {keys}"

    def _results(self, state, messages):
        lettered = {letter.origin for letter in state.letters.values()}
        now = {(visit.id, item.index): (visit, item) for visit, item in state.items()}
        offered, swept = {}, {message.step for message in messages if isinstance(message, StepLost | TimerDue)}
        for message in messages:
            outcomes = message.result["outcomes"] if isinstance(message, ResultMessage) else ()
            for outcome, step in zip(outcomes, getattr(message, "steps", ()), strict=True):
                if step not in self.dispatched:
                    assert message.origin in lettered, f"an orphan result is no letter: {message}"
                    continue
                if step in self._answered or message.result["replay"]:
                    continue
                self._answered.add(step)
                was, attempt, _, was_open = self._before[step[:2]]
                if (was, attempt, was_open) == ("running", step[2], True):
                    offered[step[:2]] = outcome["output"]
                    visit, item = now[step[:2]]
                    if visit.state == "open" and step not in swept:
                        assert (item.state, item.attempt) != (was, attempt), f"a result was ignored: {message}"
                elif outcome["kind"] != "returned":
                    assert message.origin in lettered, f"a late result is no letter: {message}"
        for place, (visit, item) in now.items():
            if visit.kind in ("wait", "children"):
                continue
            if item.state == "running":
                self.dispatched.add((*place, item.attempt))
            was, _, output, _ = self._before.get(place, (None,) * 4)
            if was == "succeeded":
                assert (item.state, item.output) == (was, output), f"an output was changed: {item}"
            elif item.state == "succeeded" and item.attempt and RESOLVED not in item.output:
                by_person = visit.kind == "decision" and was in ("failed", "delayed")
                assert by_person or item.output == offered.get(place), f"a stale result was applied: {item}"

    def _endings(self, state):
        for generation in state.generations():
            place, outcome = (generation.run_id, generation.number), (generation.status, generation.output)
            if generation.ended_at is not None or place in self._ended:
                assert self._ended.setdefault(place, outcome) == outcome, f"an ended generation changed: {generation}"


def _counters(state):
    loads = Counter()
    for visit in state.visits():
        if visit.data != visit.id:
            assert not (visit.counts.live or visit.counts.calls or visit.items), (
                f"a reused visit has work of its own: {visit}"
            )
            continue
        counted = Counter(item.state for item in visit.items.values())
        assert all(getattr(visit.counts, name) == counted[name] for name in get_args(ItemState)), (
            f"{counted} in {visit}"
        )
        assert list(visit.items) == list(range(visit.counts.made)), f"item rows are missing: {visit}"
        assert len({item.key for item in visit.items.values()}) == visit.counts.made, f"keys repeat: {visit.items}"
        leaders = [item for item in visit.items.values() if item.state == "running" and item.leads_call]
        borrowed = sum(item.borrows_place for item in visit.items.values())
        assert visit.counts.calls == len(leaders) + borrowed, f"calls are miscounted: {visit}"
        woken = sum(item.woken_at is not None and item.state != "parked" for item in visit.items.values())
        assert visit.counts.woken == woken, f"children in line are miscounted: {visit}"
        loads.update((visit.consumer, item.partition) for item in leaders if visit.kind != "children")
        if visit.state == "succeeded":
            assert visit.counts.made == visit.source.total and not visit.counts.live, (
                f"a join passed too early: {visit}"
            )
            allowed = max(visit.spec.tolerate_count, visit.spec.tolerate_share * visit.source.total)
            assert visit.counts.failed <= allowed, f"too much was tolerated: {visit}"
    assert loads == Counter(state.loads), f"loads are {state.loads}, and calls {loads}"


def _letters(state):
    for letter in state.open_letters():
        if letter.visit is not None:
            visit = state.runs[letter.run_id].visits[letter.visit]
            item = visit.items[letter.index]
            assert item.letter == letter.id and item.state in ("failed", "delayed"), f"{letter} is open for {item}"
            current = visit.owner.run.current
            assert any(one.data == visit.id for one in current.visits) or visit.node == "@undo", f"superseded: {letter}"
            assert current.ending != "cancelled" or visit.node == "@undo", f"open after a cancel: {letter}"
    for visit, item in state.items():
        if visit.owner.shadow:
            assert item.letter is None and (item.state != "waiting" or visit.kind != "wait"), f"in shadow: {item}"
        elif item.state == "failed" and item.reason != "blocked":  # a blocked child has letters of its own
            letter = state.letters[item.letter]
            assert letter.closed_at is None or visit.state != "open", f"no open letter for {item}: {letter}"


def _routes(state):
    for generation in state.generations():
        for visit in generation.visits:
            spec = visit.spec
            exits = [generation.spec.by_name[head].on_max_visits for head in spec.back_to]
            routes = (None, END, *spec.edges.values(), spec.then, spec.on_error, spec.on_timeout, *exits)
            assert visit.result.route in routes, f"a route outside the graph: {visit}"
            if visit.kind == "wait" and visit.result.label and visit.result.signals:
                assert visit.result.output.decode().rstrip("]").endswith(f'"{visit.result.label}"'), (
                    f"another's payload: {visit}"
                )
        for head in generation.spec.loop_heads:
            bound = 1
            for outer in generation.spec.loop_heads:
                bound *= outer.max_visits if head.name in outer.loop else 1
            assert len(generation.visits_to(head.name)) <= bound, f"{head.name} had too many visits: {generation}"


def shown_by(visit):
    """A fan-out is shown by reference, so its items are looked up."""
    shown, run = visit.items[0].input, visit.owner.run
    if outputs := values.reference(shown).get("outputs"):
        items = sorted(run.visits[outputs].items.values(), key=lambda item: (item.position or "", item.index))
        return digest([values.fingerprint(item.output) for item in items if item.state == "succeeded"])
    return values.fingerprint(shown)


def _answers(state):
    for generation in state.generations():
        for visit in generation.visits:
            signed = [signal["by"] for signal in visit.result.signals]
            if signed and visit.spec.show:
                seen = {by.partition(":")[2] for by in signed} - {""}  # some are given in advance
                assert seen <= {shown_by(generation.run.visits[visit.data])}, f"answered for something else: {visit}"
            if visit.spec.edges and visit.spec.count > 1:
                approvers = [one["by"] for one in visit.result.signals if one["label"] == next(iter(visit.spec.edges))]
                assert len(set(approvers)) == len(approvers), f"one person was counted twice: {visit}"


def _child(state, visit, item):
    """The latest generation that answers to this item's step."""
    run = state.runs.get(child_run_id(visit.run_id, visit.node, visit.number, item.key))
    step = step_id(visit.id, item.index, item.attempt)
    return next((one for one in reversed(run.generations.values()) if one.parent_step == step), None) if run else None


def at_rest(state, published_letters):
    """When no message, step or retry is left: whatever has not ended waits for a person, and says so."""
    assert state.letters.keys() == published_letters, "a letter never reached its DLQ topic"
    for visit, item in state.items():
        child = _child(state, visit, item) if visit.kind == "children" else None
        held = item.state == "held" and item.reason != "paused"
        if visit.kind == "children" and (held or item.state in ("running", "waiting") or item.reason == "blocked"):
            followed = visit.state == "open" or item.state in LIVE_STATES
            assert not followed or (child and child.ended_at is None), f"stuck on a child that is gone: {item} {visit}"
        if child and child.ended_at is None and visit.owner.ending and item.reason == "blocked" and not child.ending:
            reused = any(one.data == visit.id for one in visit.owner.run.current.visits)
            rerun_by_hand = child.started_by != visit.run_id
            assert rerun_by_hand or not (reused and visit.owner.run.current.ending), (
                f"a child outlived its cancelled parent: {child}"
            )
    for generation in state.generations():
        if generation.ended_at is None:
            assert generation.reason, f"stuck with no reason: {generation} {generation.visits}"
            if generation.status in ("running", "compensating"):
                # Only behind a cancelled child whose undoing a person must see to.
                behind = [visit for visit in generation.visits if visit.kind == "children" and visit.state != "open"]
                assert any(visit.counts.waiting for visit in behind), f"stuck: {generation} {generation.visits}"


def at_end(state):
    for visit in state.visits():
        assert (
            not (visit.counts.live or visit.counts.calls or visit.dispatch.bulk_action) and visit.dispatch.queue is None
        ), f"left over: {visit}"
        assert not visit.counts.woken, f"a child is still in line: {visit}"
        assert visit.state != "open", f"left open: {visit}"
    assert not any(state.loads.values()), f"a slot leaked: {state.loads}"
