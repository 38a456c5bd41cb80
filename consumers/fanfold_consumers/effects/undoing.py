"""The built-in nodes: `@undo` compensates a generation, and `@reconcile` ends a rerun."""

import asyncio
import shlex
from collections.abc import Awaitable, Callable, Iterator
from typing import Any, NamedTuple

from pydantic import TypeAdapter

from fanfold_consumers.app import Handler
from fanfold_consumers.effects import queries, simulated
from fanfold_consumers.effects.calling import shielded
from fanfold_consumers.effects.definition import Definition
from fanfold_consumers.effects.errors import summary
from fanfold_consumers.effects.intents import describe
from fanfold_consumers.effects.ledger import Entry
from fanfold_consumers.effects.making import call_again, can_call_again
from fanfold_consumers.effects.runners import Runner, protected
from fanfold_consumers.errors import Fenced, Held, Reject
from fanfold_consumers.step.execution import Execution, current_execution
from fanfold_schemas.errors import FanfoldError
from fanfold_schemas.graph import RECONCILE, UNDO, GraphSpec

_BACKOFFS = (0.2, 0.4, 0.8, 1.6)
"""Seconds before each further attempt at one undo."""
_WAVE = 64
_POLL_SECONDS = 0.1
_NOTHING: TypeAdapter[None] = TypeAdapter(None)


def builtin_handlers(graph: GraphSpec) -> list[Handler]:
    functions = {UNDO: undo_generation, RECONCILE: reconcile_generation}
    return [Handler(graph.workflow, node, graph.consumer, call, (), _NOTHING) for node, call in functions.items()]


async def undo_generation() -> None:
    execution = _execution()
    await (simulated.undo(execution) if execution.services.database is None else _Undoing(execution).compensate())


async def reconcile_generation() -> None:
    execution = _execution()
    if execution.services.database is not None and not execution.replay:
        await _Undoing(execution).reconcile()


def _execution() -> Execution:
    execution = current_execution.get()
    assert execution is not None
    return execution


class _Row(NamedTuple):
    """The columns of `queries.COLUMNS`."""

    id: int
    version: int
    state: str
    workflow: str
    node: str
    name: str
    key: str
    remedy: str
    claimed_at: float
    made_at: float


def _waves(rows: list[_Row]) -> Iterator[list[_Row]]:
    """Groups rows, latest first. Those that were being made at one moment had no order, and are undone together."""
    wave: list[_Row] = []
    began = 0.0
    for row in rows:
        if wave and (row.made_at <= began or len(wave) == _WAVE):
            yield wave
            wave, began = [], 0.0
        wave.append(row)
        began = max(began, row.claimed_at)
    if wave:
        yield wave


class _Undoing:
    def __init__(self, execution: Execution) -> None:
        self._execution = execution
        self._runner = Runner(execution)
        self._generation = {"run": execution.ids.run_id, "generation": execution.work["generation"]}
        self._late = False
        self._effects: dict[tuple[str, str | None, str], Definition] = {}
        for (workflow, node), handler in execution.services.app.handlers.items():
            for effect in handler.effects:
                self._effects[workflow, node, effect.name] = self._effects[workflow, None, effect.name] = effect

    async def compensate(self) -> None:
        if self._execution.replay:
            return
        [(self._late, _)] = await self._query(queries.BEGIN_COMPENSATION)
        while True:
            while unsettled := await self._rows(queries.UNSETTLED):
                for start in range(0, len(unsettled), _WAVE):
                    await self._together(self._settle, unsettled[start : start + _WAVE])
                await self._runner.pause(_POLL_SECONDS)
            if not (owed := await self._rows(queries.OWED)):
                return
            while owed:
                for wave in _waves(owed):
                    await self._together(self._undo, wave)
                owed = await self._rows(queries.OWED)

    async def reconcile(self) -> None:
        while leftovers := await self._rows(queries.LEFTOVERS):
            [(policy,)] = await self._query(queries.POLICY)
            if policy is None:
                resume = f"fanfold resume {shlex.quote(self._execution.root_run_id)}"
                named = ", ".join(describe(row.name, row.key) for row in leftovers[:3])
                raise Held(
                    f"This rerun no longer makes {len(leftovers):,} effect{'s' * (len(leftovers) > 1)} of an earlier "
                    f"generation ({named}{', ...' * (len(leftovers) > 3)}). Run `{resume} --keep-effects` to leave "
                    f"them, or `{resume} --redo-effects` to undo them."
                )
            for wave in _waves(leftovers):
                await self._together(self._keep if policy == "keep" else self._undo, wave)
            await self._runner.pause(_POLL_SECONDS)

    async def _query(self, sql: str) -> list[tuple[Any, ...]]:
        self._execution.check_fence()
        return await self._runner.block(lambda: self._execution.query(lambda db: db.rows(sql, self._generation)))

    async def _rows(self, sql: str) -> list[_Row]:
        return list(map(_Row._make, await self._query(sql)))

    async def _together(self, act: Callable[[_Row], Awaitable[None]], rows: list[_Row]) -> None:
        with protected(self._execution):
            outcomes = await shielded(asyncio.gather(*map(act, rows), return_exceptions=True))
        for outcome in outcomes:
            if outcome is not None:
                raise outcome

    def _effect(self, row: _Row) -> Definition | None:
        """Its node may have been removed since."""
        return self._effects.get((row.workflow, row.node, row.name)) or self._effects.get(
            (row.workflow, None, row.name)
        )

    async def _change(self, seen: _Row | Entry, intent: str, error: str | None = None) -> Entry:
        entry = (await self._runner.ask(intent, effect=seen.id, version=seen.version, error=error)).entry
        if not entry.allowed:
            raise Fenced("The step has been superseded.")
        return entry

    async def _look(self, row: _Row) -> Entry:
        return await self._change(row._replace(version=0), "look")

    async def _settle(self, row: _Row) -> None:
        """Finds out whether a call that never reported took effect, or leaves that to a person."""
        effect, error = self._effect(row), None
        for backoff in (*_BACKOFFS, 0, None):
            entry = await self._look(row)
            if entry.is_busy or entry.state not in ("claimed", "updating", "in_doubt"):
                return
            if entry.transactional or backoff is None or effect is None or not can_call_again(entry, effect):
                await self._change(entry, "release" if entry.transactional else "escalate", error)
                return
            claim = await self._runner.ask("again", effect=entry.id, version=entry.version)
            try:
                if claim.entry.granted:
                    await call_again(self._runner, claim, effect)
                return
            except Exception as failure:
                error = summary(failure)
            await self._runner.pause(backoff)

    async def _keep(self, row: _Row) -> None:
        if row.state == "undoing":
            await self._undo(row)
        else:
            await self._change(row, "keep")

    async def _undo(self, row: _Row) -> None:
        effect = self._effect(row)
        if effect is None or effect.undoer is None:
            missing = None if row.remedy == "manual" else "The deployed code has no undo for it."
            await self._change(row, "keep" if effect and effect.keep else "manual", missing)
            return
        seen: _Row | Entry = row
        if row.state == "undoing" and (seen := await self._look(row)).is_busy:
            return
        for backoff in (*_BACKOFFS, None):
            if seen.state not in ("made", "undoing"):
                return
            claim = await self._runner.ask("undo", effect=seen.id, version=seen.version)
            entry = claim.entry
            if not entry.granted:
                await self._look(row)
                return
            try:
                result = await self._runner.recorded_result(entry)
                arguments = effect.arguments_for(effect.undoer, entry.arguments, result)
            except ValueError as error:
                await self._change(entry, "manual", f"Its record does not fit its undo. {summary(error)}")
                return
            try:
                await self._runner.perform(claim, "undo", effect, effect.undoer, arguments)
                return
            except Exception as error:
                seen = await self._look(row)
                if backoff is None or isinstance(error, Reject):
                    await self._give_up(row, seen, error)
                    return
            await self._runner.pause(backoff)

    async def _give_up(self, row: _Row, entry: Entry, error: Exception) -> None:
        """Earlier effects wait behind it, unless it can never succeed or no run is left to be blocked."""
        if entry.state != "undoing":
            return
        if self._late or isinstance(error, Reject):
            await self._change(entry, "manual", summary(error))
            return
        raise FanfoldError(
            f"Could not undo the effect {describe(row.name, row.key)}: {summary(error)}\nFix the cause, or settle it "
            f"by hand and run `fanfold effects resolve {row.id} undone` (or kept). Then redrive this step."
        ) from error
