"""Waits, and the signals and timers that end them."""

from typing import Any

from fanfold_orchestrator.core.model import Generation, Item, Visit
from fanfold_orchestrator.core.rules import events, items, routes
from fanfold_orchestrator.core.rules.arguments import pack
from fanfold_orchestrator.core.unit_of_work import UnitOfWork
from fanfold_schemas import limits, values
from fanfold_schemas.causes.runs import UnknownRun
from fanfold_schemas.commands import Command, Signal
from fanfold_schemas.durations import spoken
from fanfold_schemas.errors import Refused
from fanfold_schemas.graph import INPUT
from fanfold_schemas.ids import digest
from fanfold_schemas.tokens import Grant, read_token

_SIGNAL_INLINE_BYTES = 4096


class Stale(Refused):
    """A signal for a wait that is over."""


class Orphan(Refused):
    """A signal for a run that does not exist."""


def begin(unit: UnitOfWork, visit: Visit) -> None:
    generation, spec = visit.owner, visit.spec
    outputs = {name: generation.current[name].result.output or values.NULL for name in spec.waits_for}
    shown = generation.input if spec.show == INPUT else outputs.get(spec.show or "", values.NULL)
    # With nothing to show, an answer is bound to everything that the wait came after.
    bound = [shown] if spec.show else [generation.input, *outputs.values()]
    visit.result.digest = digest(*map(values.fingerprint, bound))
    item = items.add(unit, visit, "waiting", value=shown)
    earlier = _answered_before(visit)
    if earlier and _answer_again(unit, visit, item, earlier):
        return
    if generation.shadow:
        items.move(unit, visit, item, "leave_unevaluated")
        return
    ask(unit, visit, item)
    for signal in _kept_for(generation, visit.node, visit.number):
        if item.state == "waiting":
            generation.early.remove(signal)
            _receive(unit, visit, item, signal)
    if item.state == "waiting":
        events.node_event(unit, visit, "node.waiting", shown)


def _kept_for(generation: Generation, node: str, number: int) -> list[dict[str, Any]]:
    """The signals that came early for one visit. Those that an earlier lap left unused are not the next one's."""
    return [signal for signal in generation.early if (signal["node"], signal["visit"]) == (node, number)]


def ask(unit: UnitOfWork, visit: Visit, item: Item) -> None:
    items.move(unit, visit, item, "wait")
    item.attempt += 1
    item.queued_at = unit.now
    if visit.spec.timeout is not None:
        unit.set_timer(item, visit.spec.timeout)


def _answered_before(visit: Visit) -> Visit | None:
    """The same visit in the generation that is being run again, if it showed the same."""
    generation = visit.owner
    if generation.base is None or ((generation.scope or {}).get("start") == visit.node and not generation.shadow):
        return None
    for earlier in generation.run.generations[generation.base].visits_to(visit.node):
        if (earlier.number, earlier.result.digest) == (visit.number, visit.result.digest) and earlier.counts.succeeded:
            return earlier
    return None


def _answer_again(unit: UnitOfWork, visit: Visit, item: Item, earlier: Visit) -> bool:
    if earlier.result.output is None:
        if visit.spec.on_timeout is None:
            return False
        time_out(unit, visit, item)
        return True
    spec, signals = visit.spec, earlier.result.signals
    asks_the_same = all(
        getattr(earlier.spec, name) == getattr(spec, name) for name in ("output_schema", "count", "label")
    )
    label = signals[-1]["label"] if signals else None
    if not asks_the_same or (label not in spec.edges if spec.edges else label is not None):
        return False
    visit.result.signals = signals
    _end(unit, visit, item, label, earlier.result.output)
    return True


def _receive(unit: UnitOfWork, visit: Visit, item: Item, signal: dict[str, Any]) -> None:
    visit.result.signals = [*visit.result.signals, signal]
    unit.touch_visit(visit)
    spec, label = visit.spec, signal["label"]
    if len(visit.result.signals) >= spec.count or label != next(iter(spec.edges), None):
        payloads = [received["payload"].encode() for received in visit.result.signals]
        output = payloads[0] if spec.count == 1 else values.array_of(pack(unit, visit.run_id, payloads))
        _end(unit, visit, item, label, output)


def _end(unit: UnitOfWork, visit: Visit, item: Item, label: str | None, output: bytes) -> None:
    try:
        visit.result.route = routes.follow(visit, visit.spec.then if label is None else visit.spec.edges[label])
    except routes.Unfit as unfit:
        visit.result.signals = []  # they are spent, and must not stand for the answer to a retry
        items.fail(unit, visit, item, unfit.reason, str(unfit))
        return
    visit.result.label = label
    items.succeed(unit, visit, item, output)
    unit.stats(visit).succeeded += 1


def time_out(unit: UnitOfWork, visit: Visit, item: Item) -> None:
    spec = visit.spec
    error = f"No signal within {spoken(spec.timeout or 0)}."
    if spec.on_timeout is not None:
        try:
            visit.result.route = routes.follow(visit, spec.on_timeout)
        except routes.Unfit as unfit:
            items.fail(unit, visit, item, unfit.reason, str(unfit))
            return
        items.move(unit, visit, item, "succeed")
        visit.result.error = error
    elif spec.output_schema is None and not spec.edges:
        _end(unit, visit, item, None, values.NULL)
    else:
        items.fail(unit, visit, item, "timeout", f"{error} Redrive it to wait again, or set on_timeout.")


def grant_of(token_secret: bytes, signal: Signal) -> Grant:
    """Which wait `signal` is for. Generation 0 stands for the current one."""
    if signal.token is not None:
        return read_token(token_secret, signal.token)
    if signal.run_id is None or signal.node is None:
        raise Refused("A signal needs a token, or a run_id and a node.")
    return Grant(signal.run_id, signal.node, signal.generation or 0, signal.visit, "")


def apply_signal(unit: UnitOfWork, command: Command, signal: Signal) -> dict[str, Any]:
    grant = grant_of(unit.registry.token_secret, signal)
    if grant.run_id in unit.deleted_runs:
        return {}
    run = unit.runs.get(grant.run_id)
    if run is None:
        raise Orphan(UnknownRun(grant.run_id))
    generation = run.current
    spec = generation.spec.by_name.get(grant.node)
    if spec is None or spec.kind != "wait":
        known = ", ".join(node.name for node in generation.spec.nodes if node.kind == "wait") or "none"
        raise Refused(f"{run.workflow!r} has no wait named {grant.node!r}. Its waits: {known}.")
    if grant.generation not in (0, generation.number):
        raise Stale(f"The signal is for generation {grant.generation}, and the run is at {generation.number}.")
    if generation.ending or generation.ended_at or generation.shadow:
        raise Stale(f"The signal came after run {run.id!r} had ended.")
    visits = generation.visits_to(grant.node)
    visit = visits[grant.visit - 1] if grant.visit <= len(visits) else None
    if visit and not (visit.state == "open" and visit.counts.waiting):
        hint = f" To answer the open one, name visit {len(visits)}." if visits[-1].counts.waiting else ""
        raise Stale(f"Visit {grant.visit} of {grant.node!r} is over.{hint}")
    if visit is None and (grant.visit > len(visits) + 1 or _is_passed(generation, grant.node)):
        raise Stale(f"The run is not on its way to visit {grant.visit} of {grant.node!r}.")

    payload = signal.payload.encode()
    received = {
        "node": grant.node,
        "visit": grant.visit,
        "label": routes.label_of(spec, unit.check(generation.spec, spec.name, payload)),
        "token": digest(signal.token) if signal.token else None,
        "by": command.by,
        "at": unit.now,
    }
    others = visit.result.signals if visit else _kept_for(generation, grant.node, grant.visit)
    if signal.token and any(other["token"] == received["token"] for other in others):
        raise Stale("This signal token has been used.")
    if visit is None and len(others) >= min(spec.count, limits.EARLY_SIGNALS):
        raise Stale(f"{grant.node!r} has not begun to wait, and already has the signals that it needs.")
    received["payload"] = unit.stow(run.id, payload, _SIGNAL_INLINE_BYTES).decode()
    if visit:
        _receive(unit, visit, visit.items[0], received)
    else:
        generation.early.append(received)
        unit.touch(generation)
    return {"run_id": run.id, "early": visit is None}


def _is_passed(generation: Generation, node: str) -> bool:
    """Whether the run has gone by `node` for good."""
    visit = generation.current.get(node)
    return visit is not None and not any(node in head.loop for head in generation.spec.nodes)
