"""Effects in a simulation, which has no database: they are called, and recorded in `services.shared["effects"]`."""

import inspect
from dataclasses import dataclass
from typing import Any

from fanfold_consumers.effects.calling import call_directly, supplies
from fanfold_consumers.effects.definition import Definition
from fanfold_consumers.effects.errors import EffectConflict, EffectRefused
from fanfold_consumers.effects.functions import Function
from fanfold_consumers.effects.intents import Intent
from fanfold_consumers.step.execution import Execution
from fanfold_schemas.values import NULL


@dataclass
class SimulatedEffect:
    run_id: str
    node: str
    name: str
    key: str
    arguments: dict[str, Any]
    result: Any
    item_key: str
    visit: int
    effect: Definition
    state: str = "made"
    """Or, after compensation, `undone` or `manual`."""


def make(intent: Intent, given: dict[str, Any]) -> Any:
    """Gives a coroutine if the effect does."""
    execution, function = intent.execution, intent.effect.function
    identity = (execution.ids.run_id, execution.handler.node, function.name, intent.key)
    owner = (intent.item_key, execution.work["visit"])
    known: dict[object, SimulatedEffect] = execution.services.shared.setdefault("effects.simulated", {})

    def recorded() -> SimulatedEffect | None:
        found = known.get(identity)
        if found and found.state == "undone":
            return None
        if found and (found.item_key, found.visit) != owner:
            raise EffectConflict(f"The effect {intent} belongs to another item or visit. Give each its own key=.")
        return found

    def record(result: Any) -> SimulatedEffect:
        known[identity] = SimulatedEffect(*identity, intent.arguments, result, *owner, intent.effect)
        execution.services.shared.setdefault("effects", []).append(known[identity])
        return known[identity]

    async def make_async() -> Any:
        with intent.once():
            return (recorded() or record(await _call(execution, function, intent.arguments | given))).result

    if function.is_async:
        return make_async()
    with intent.once():
        return (recorded() or record(_call(execution, function, intent.arguments | given))).result


async def undo(execution: Execution) -> None:
    """Compensates the run and its children, whose ids begin with its own."""
    for made in reversed(execution.services.shared.get("effects", [])):
        effect: Definition = made.effect
        if made.state != "made" or effect.keep or not f"{made.run_id}/".startswith(f"{execution.ids.run_id}/"):
            continue
        if effect.undoer:
            recorded = effect.function.encode(made.arguments), effect.function.encode_result(made.result) or NULL
            outcome = _call(execution, effect.undoer, effect.arguments_for(effect.undoer, *recorded))
            if inspect.isawaitable(outcome):
                await outcome
        made.state = "undone" if effect.undoer else "manual"


def _call(execution: Execution, function: Function, arguments: dict[str, Any]) -> Any:
    if stub := execution.services.shared.get("effects.stubs", {}).get(function):
        return stub(arguments)
    if function.connection and function.connection not in arguments:
        raise EffectRefused(f"{function.name!r} writes to Postgres, which a simulation lacks. Test it in a real run.")
    return call_directly(function, supplies(execution, function) | arguments)
