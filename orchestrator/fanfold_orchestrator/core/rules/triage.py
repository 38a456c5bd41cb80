"""What a person can do with a dead letter."""

from shlex import quote
from typing import Any

from fanfold_orchestrator.core.messages import CommandMessage, interpret
from fanfold_orchestrator.core.model import Item, Letter, Visit
from fanfold_orchestrator.core.rules import fanouts, items, results, routes
from fanfold_orchestrator.core.rules.arguments import inline_bytes
from fanfold_orchestrator.core.unit_of_work import Closing, World
from fanfold_schemas import values
from fanfold_schemas.commands import Command, Signal, Triage, Trigger
from fanfold_schemas.errors import Refused
from fanfold_schemas.ids import Ids, StepRef


def apply_triage(world: World, command: Command, triage: Triage) -> dict[str, Any]:
    if (triage.action in ("input", "output")) != (triage.value is not None):
        raise Refused("A corrected input or output needs a value, and no other action takes one.")
    done, refused = [], {}
    for identity in dict.fromkeys(triage.letters):
        try:
            letter = world.letters.get(identity)
            if letter is None:
                raise Refused(f"There is no letter {identity}. List them with: fanfold dlq list")
            if letter.closed_at is not None:
                raise Refused(f"Letter {identity} is already closed ({letter.action}, by {letter.closed_by}).")
            _act(world, command, triage, letter)
        except Refused as error:
            refused[str(identity)] = str(error)
        else:
            letter.closed_at, letter.action, letter.closed_by = world.now, triage.action, command.by
            done.append(identity)
    return {"done": done, "refused": refused}


def _act(world: World, command: Command, triage: Triage, letter: Letter) -> None:
    action = triage.action
    step = None if letter.visit is None else StepRef(letter.visit, letter.index or 0, 0)
    found = results.locate(world, letter.run_id, step)
    if action == "redrive":
        _check_redrive(world, letter)
    if found and found[0].state == "open" and found[1].letter == letter.id:
        _act_on_item(world, triage, *found)
        items.close_letter(world, *found, action, command.by, command.why)
        return
    if found and action != "discard":
        item = f" --item={quote(letter.key)}" if letter.key else ""
        raise Refused(
            f"The run has gone past {letter.node!r}. Run it again with: "
            f"fanfold rerun {quote(letter.run_id)} --from {letter.node}{item}"
        )
    if action == "retry":
        _submit_again(world, command, letter)
    elif action != "discard":
        raise Refused(_only_discard(letter))
    world.changes.closings.append(Closing(letter.id, None, action, command.by, command.why))


def _only_discard(letter: Letter) -> str:
    return (
        f"Letter {letter.id} ({letter.reason}) belongs to no step that could take it. "
        f"Fix its sender, then: fanfold dlq discard {letter.id}"
    )


def _check_redrive(world: World, letter: Letter) -> None:
    ways = f"fanfold dlq resolve {letter.id} --retry, --input or --output; or fanfold dlq discard {letter.id}"
    if letter.letter_class != "exhausted":
        instead = f"After a fix: {ways}" if letter.visit else f"Fix its sender, then: fanfold dlq discard {letter.id}"
        raise Refused(
            f"Letter {letter.id} is {letter.letter_class}, and would fail the same way again. "
            f"Only exhausted letters can be redriven. {instead}"
        )
    limit = world.registry.policy(letter.consumer).redrive_limit
    if letter.redrives >= limit:
        raise Refused(f"Letter {letter.id} has had its {limit} redrives. After a fix: {ways}")


def _act_on_item(world: World, triage: Triage, visit: Visit, item: Item) -> None:
    value = (triage.value or "").encode()
    if triage.action == "discard":
        items.move(world, visit, item, "discarded")
    elif triage.action == "output":
        # The sender kept a large value under its own id, which deleting this run must not depend on.
        output = values.stow(world.values, visit.run_id, values.resolve(world.values, value))
        if visit.kind == "wait" and visit.spec.count > 1:
            raise routes.Unfit("schema", f"{visit.node!r} needs several signals. Redrive it, then send them.")
        items.accept(world, visit, item, output)
    else:
        if triage.action == "input":
            _correct(world, visit, item, values.resolve(world.values, value))
        elif visit.spec.per_key and item.lane is None:
            item.lane = fanouts.lane_of(world, visit, values.resolve(world.values, item.input))
        results.restart(world, visit, item)


def _correct(world: World, visit: Visit, item: Item, data: bytes) -> None:
    if not visit.spec.is_wide:
        raise Refused(
            f"{visit.node!r} takes other nodes' outputs, not an item. Give its --output, "
            f"or change the run's input: fanfold rerun {quote(visit.run_id)} --set FIELD=VALUE"
        )
    try:
        values.parse(data)
    except ValueError as error:
        raise Refused(f"The corrected input is not JSON: {error}") from None
    lane = fanouts.lane_of(world, visit, data)
    if lane != item.lane:
        items.move(world, visit, item, "failed")  # which gives up any place in the old lane
        item.lane = lane
    item.input = values.stow(world.values, visit.run_id, data, inline_bytes(world, visit.spec, visit.spec.batch))
    world.changes.inputs.append(item)


def _submit_again(world: World, command: Command, letter: Letter) -> None:
    """For a trigger or a signal that was refused, say because its workflow was not yet deployed."""
    ids, topic = Ids(letter.run_id, letter.step_id, letter.traceparent), letter.origin.partition(":")[0]
    message = interpret(world.names, topic, ids, letter.origin, letter.record)
    if topic not in (world.names.triggers, world.names.signals) or not isinstance(message, CommandMessage):
        raise Refused(_only_discard(letter))
    body = message.command.body
    if isinstance(body, Trigger | Signal):
        # Plain JSON grows when a command quotes it, perhaps past what Kafka takes.
        name = "input" if isinstance(body, Trigger) else "payload"
        value = values.stow(world.values, body.run_id or letter.run_id, getattr(body, name).encode())
        body = body.model_copy(update={name: value.decode()})
    world.send(f"letter:{letter.id}", body, ids, command.by)
