"""A wait's life: it opens, takes over what an earlier generation had heard, and ends on signals or its timer."""

from fanfold_orchestrator.core.messages import Received
from fanfold_orchestrator.core.model import Generation, Item, Visit
from fanfold_orchestrator.core.rules import answers, events, items, letters, questions, routes
from fanfold_orchestrator.core.rules.answers import KeptSignal
from fanfold_orchestrator.core.rules.arguments import pack
from fanfold_orchestrator.core.unit_of_work import UnitOfWork
from fanfold_schemas import values
from fanfold_schemas.durations import spoken
from fanfold_schemas.graph import INPUT
from fanfold_schemas.ids import Ids


def begin(unit: UnitOfWork, visit: Visit) -> None:
    generation, spec = visit.owner, visit.spec
    source = generation.current.get(spec.show or "")
    shown = generation.input if spec.show == INPUT else (source and source.result.output) or values.NULL
    visit.result.timer = spec.is_timer
    item = items.add(unit, visit, "waiting", value=shown)
    earlier = questions.asked_before(visit)
    if not generation.shadow:
        ask(unit, visit, item)
        if earlier and not earlier.counts.succeeded:
            _carry_over(unit, visit, item, earlier)
        # What was sent to this generation is newer than an answer that stands, so it goes first.
        _receive_early(unit, visit, item)
    if item.state == "waiting" and earlier and earlier.counts.succeeded:
        _end_as_before(unit, visit, item, earlier)
    if item.state == "waiting" and generation.shadow:
        items.move(unit, visit, item, "leave_unevaluated")
    elif item.state == "waiting":
        events.node_event(unit, visit, "node.waiting", shown)


def ask(unit: UnitOfWork, visit: Visit, item: Item) -> None:
    items.move(unit, visit, item, "wait")
    item.attempt += 1
    item.queued_at = unit.now
    if visit.spec.timeout is not None:
        unit.set_timer(item, visit.spec.timeout)
        visit.result.deadline = item.due_at


def _carry_over(unit: UnitOfWork, visit: Visit, item: Item, earlier: Visit) -> None:
    """The same question was still open. Its deadline stays, or a run that is rerun daily would never time out."""
    for signal in earlier.result.signals:
        receive(unit, visit, item, signal)
    deadline = earlier.result.deadline
    if deadline and deadline > visit.owner.created_at and earlier.spec.timeout == visit.spec.timeout:
        unit.set_timer(item, max(0.0, deadline - unit.now))
        visit.result.deadline = item.due_at


def _end_as_before(unit: UnitOfWork, visit: Visit, item: Item, earlier: Visit) -> None:
    if earlier.result.output is not None:
        visit.result.signals = earlier.result.signals
        _end(unit, visit, item, earlier.result.label, earlier.result.output)
    elif questions.would_time_out(earlier.spec, visit.spec):
        time_out(unit, visit, item)


def kept_for(generation: Generation, node: str, number: int) -> list[KeptSignal]:
    """The signals that came early for one visit. Those that an earlier lap left unused are not the next one's."""
    return [signal for signal in generation.early if (signal["node"], signal["visit"]) == (node, number)]


def _receive_early(unit: UnitOfWork, visit: Visit, item: Item) -> None:
    generation = visit.owner
    for signal in kept_for(generation, visit.node, visit.number):
        generation.early.remove(signal)
        seen, holder = signal.pop("seen", None), signal.get("holder", "")
        if seen and not questions.follow(seen, generation, visit.node, visit.number, holder):
            dead_letter(unit, generation, signal, "The question changed after", "superseded")
        elif item.state != "waiting":
            dead_letter(unit, generation, signal, "The wait ended without using", "answered")
        else:
            receive(unit, visit, item, signal)


def hand_on_early_signals(base: Generation, generation: Generation) -> None:
    """To a rerun that will visit their waits, each with what its sender can have seen."""
    for signal in list(base.early):
        node = signal["node"]
        if node in generation.spec.by_name and node not in generation.current:
            seen = signal.get("seen") or questions.sight_of(base, node, signal["visit"])
            if seen := questions.follow(seen, base, node, signal["visit"], signal.get("holder", "")):
                base.early.remove(signal)
                generation.early.append(signal | {"seen": seen})


def dead_letter(unit: UnitOfWork, generation: Generation, signal: KeptSignal, what: str, closed_as: str | None) -> None:
    """Keep an early signal that will never be used. `what` begins the sentence that says why."""
    ids = Ids(generation.run_id, f"signal-{next(unit.ids)}", generation.run.traceparent)
    error = f"{what} the signal that {answers.sender_of(signal)} sent to {signal['node']!r}."
    letters.for_message(unit, Received(ids, ids.step_id, signal["payload"].encode()), "stale", error, closed_as)


def receive(unit: UnitOfWork, visit: Visit, item: Item, signal: KeptSignal) -> None:
    spec, label, others = visit.spec, signal["label"], visit.result.signals
    # One that came early has not been compared with those that an earlier generation had.
    is_same_person = answers.counts_people(spec, label) and answers.common_person(signal, others)
    if is_same_person or answers.used_token(signal, others) or answers.has_key(others, signal.get("key")):
        return
    visit.result.signals = signals = [*others, signal]
    unit.touch_visit(visit)
    if answers.ends_wait(spec, signals):
        payloads = [received["payload"].encode() for received in signals]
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


def is_passed(generation: Generation, node: str) -> bool:
    """Whether the run has gone by `node` for good."""
    visit = generation.current.get(node)
    return visit is not None and not any(node in head.loop for head in generation.spec.nodes)
