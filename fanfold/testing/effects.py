"""An effect, as a simulation shows it."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from fanfold_consumers.app import App
from fanfold_consumers.effects.definition import EffectDefinition
from fanfold_schemas import values
from fanfold_schemas.effects.rows import EffectRow
from fanfold_schemas.effects.states import EffectState
from fanfold_schemas.values import ValueStore


@dataclass(frozen=True)
class SimulatedEffect:
    """One effect of a simulated run, as it was when `Simulation.effects` was read."""

    id: int
    """What `Simulation.resolve_effect` takes."""
    run_id: str
    """The run that made it, which may be a child."""
    node: str
    """The node whose handler called it."""
    name: str
    """The name of its function, or the one given as `name=`."""
    key: str
    """The `key=` that it was called with. By default, that is the item's key."""
    item_key: str
    """The key of the item that made it."""
    visit: int
    """Which visit to the node made it, from 1."""
    state: EffectState
    """Usually `made`, `undone` or `kept`. It awaits a person if it is `in_doubt` or `manual`."""
    arguments: dict[str, Any]
    """By parameter, with the types of their annotations."""
    result: Any
    """What it returned. None unless it has been made."""
    error: str | None
    """What its last call, update or undo raised."""
    differing_arguments: dict[str, Any] | None
    """Those of a retry that asked for something else, and got the recorded result."""


def simulated_effect(row: EffectRow, app: App, store: ValueStore) -> SimulatedEffect:
    """What no longer fits the code is shown as JSON gives it."""
    data = values.resolve(store, row.result or values.NULL)
    result, arguments = values.parse_plain(data), values.parse_plain(row.arguments)
    differing = values.parse_plain(row.differing_arguments or values.NULL)
    handler = app.handlers.get((row.workflow, row.node))
    listed: tuple[EffectDefinition, ...] = handler.effects if handler else ()
    for function in (effect.function for effect in listed if effect.name == row.name):
        with suppress(ValueError):
            result = function.decode_result(data)
        with suppress(ValueError):
            arguments = function.decode(row.arguments)
            differing = function.decode(row.differing_arguments) if row.differing_arguments else None
    owner = row.run_id, row.node, row.name, row.key, row.item_key, row.lap
    return SimulatedEffect(row.id, *owner, row.state, arguments, result, row.error, differing)
