"""One call of an effect by a handler: its key, its owner and its arguments."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from fanfold_consumers.effects.calling import current_key
from fanfold_consumers.effects.definition import Definition
from fanfold_consumers.effects.errors import EffectConflict, EffectRefused
from fanfold_consumers.step.execution import Execution
from fanfold_schemas import limits
from fanfold_schemas.ids import digest


class Intent:
    def __init__(self, execution: Execution, effect: Definition, arguments: dict[str, Any], key: object) -> None:
        name, handler, lap = effect.name, execution.handler, execution.work["visit"]
        if current_key.get() is not None:
            raise EffectRefused(
                f"The effect {name!r} was called inside another effect, or an undo or update. "
                "Call it from the handler, or move what they share into a plain function."
            )
        if effect not in handler.effects:
            raise EffectRefused(f"The node {handler.node!r} does not list the effect {name!r}. Add effects=[{name}].")
        if handler.batch and key is None:
            raise EffectRefused(
                f"The node {handler.node!r} takes batches, which may be split and regrouped. "
                f"Call {name!r} once for each item, with key= naming that item."
            )
        try:
            self.encoded = effect.function.encode(arguments)
        except ValueError as error:
            raise EffectRefused(f"The effect {name!r} was not made. {error}") from None
        self.execution = execution
        self.effect = effect
        self.arguments = arguments
        self.key = _storable(str(key) if key is not None else execution.key + (f"#{lap}" if lap > 1 else ""))
        self.item_key = execution.key
        self.batch: str | None = None
        """The indexes of a batch's items, as a Postgres multirange."""
        if handler.batch:
            keys, self.batch = execution.local.get("effects.batch") or _describe_batch(execution)
            self.item_key = self.key if self.key in keys else ""

    def __str__(self) -> str:
        return describe(self.effect.name, self.key)

    @contextmanager
    def once(self) -> Iterator[None]:
        """Refuses a second use of the key in this step, unless the first has failed."""
        used: dict[tuple[str, str], Intent] = self.execution.local.setdefault("effects.used", {})
        name = (self.effect.name, self.key)
        if used.setdefault(name, self) is not self:
            raise EffectConflict(f"The effect {self} was called twice in one step. Give each call its own key=.")
        try:
            yield
        except BaseException:
            del used[name]
            raise


def describe(name: str, key: str) -> str:
    return f"{name!r} with the key {key!r}" if key else repr(name)


def _storable(key: str) -> str:
    kept = limits.bounded(key, limits.KEY_CHARS)
    return key if kept == key else f"{kept[:200]}~{digest(key)}"


def _describe_batch(execution: Execution) -> tuple[set[str], str]:
    steps = execution.work["steps"]
    ranges: list[list[int]] = []
    for index in sorted(int(step["step_id"].split(".")[1]) for step in steps):
        if ranges and ranges[-1][1] == index - 1:
            ranges[-1][1] = index
        else:
            ranges.append([index, index])
    described = {step["key"] for step in steps}, f"{{{','.join(map(str, ranges))}}}"
    execution.local["effects.batch"] = described
    return described
