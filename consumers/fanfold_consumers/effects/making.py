"""What a handler's call of an effect comes to, given what the ledger holds."""

import asyncio
import logging
import shlex
from typing import Any

from fanfold_consumers.effects.calling import shielded
from fanfold_consumers.effects.definition import Definition
from fanfold_consumers.effects.errors import EffectConflict, leaves_doubt, summary
from fanfold_consumers.effects.intents import Intent
from fanfold_consumers.effects.ledger import Entry
from fanfold_consumers.effects.runners import BlockingRunner, Claim, Runner, protected
from fanfold_consumers.effects.transactions import Uncommitted
from fanfold_consumers.errors import Fenced, Held, Interrupt, Stopped
from fanfold_schemas.values import NULL

log = logging.getLogger("fanfold.effects")

_LOST_CONNECTIONS = 10
_STANDING = ("made", "kept")


def make(intent: Intent) -> Any:
    result = BlockingRunner.finish(_Making(intent, BlockingRunner(intent.execution)).result())
    intent.execution.check_fence()
    return result


async def make_async(intent: Intent) -> Any:
    result = await shielded(asyncio.create_task(_Making(intent, Runner(intent.execution)).result()))
    intent.execution.check_fence()
    return result


async def call_again(runner: Runner, claim: Claim, effect: Definition) -> None:
    """Repeat a call that may have taken effect. It has the recorded arguments, because it has the same key."""
    entry = claim.entry
    if entry.new_arguments is None:
        await runner.perform(claim, "make", effect, effect.function, effect.function.decode(entry.arguments), True)
    elif effect.updater:
        result = await runner.recorded_result(entry)
        arguments = effect.arguments_for(effect.updater, entry.new_arguments, result, entry.arguments)
        await runner.perform(claim, "update", effect, effect.updater, arguments, True)


def can_call_again(entry: Entry, effect: Definition | None) -> bool:
    if effect is None or entry.needs_person or not (entry.repeatable and effect.idempotent):
        return False
    try:
        if entry.new_arguments is None:
            effect.function.decode(entry.arguments)
        elif effect.updater:
            effect.arguments_for(effect.updater, entry.new_arguments, entry.result or NULL, entry.arguments)
    except ValueError:
        return False
    return entry.new_arguments is None or effect.updater is not None


class _Making:
    """Each method that takes an entry gives the result's JSON, or None for the ledger to be read again."""

    def __init__(self, intent: Intent, runner: Runner) -> None:
        effect = intent.effect
        self._intent = intent
        self._effect = effect
        self._runner = runner
        self._execution = intent.execution
        self._pause = 0.01
        self._fields = {
            "name": effect.name,
            "key": intent.key,
            "item_key": intent.item_key,
            "batch": intent.batch,
            "arguments": intent.encoded,
            "repeatable": effect.idempotent or effect.transactional,
            "transactional": effect.transactional,
            "remedy": effect.remedy,
            "instructions": effect.manual,
        }

    async def result(self) -> Any:
        losses = 0
        with self._intent.once(), protected(self._execution):
            while True:
                claim = await self._runner.ask("claim", **self._fields)
                try:
                    result = await (self._make(claim) if claim.entry.granted else self._settle(claim.entry))
                except Uncommitted:
                    if (losses := losses + 1) == _LOST_CONNECTIONS:
                        raise
                    await self._wait()
                    continue
                if result is not None:
                    self._execution.local["effects_made"] = self._execution.local.get("effects_made", 0) + 1
                    return self._decode(claim.entry, result)

    def _decode(self, entry: Entry, result: bytes) -> Any:
        try:
            return self._effect.function.decode_result(result)
        except ValueError as error:
            raise self._needs_person(
                f"The effect {self._intent} was made. {error}. "
                f"Correct the annotation and run `{self._resume}`, or give the result: "
                f"`fanfold effects resolve {entry.id} made --result JSON`."
            ) from None

    async def _change(self, entry: Entry, intent: str, **fields: Any) -> Claim:
        return await self._runner.ask(intent, **(self._fields | fields), effect=entry.id, version=entry.version)

    async def _wait(self) -> None:
        self._pause = min(self._pause * 2, 0.5)
        await self._runner.pause(self._pause)

    async def _make(self, claim: Claim) -> bytes | None:
        if not claim.entry.granted:
            return None
        effect = self._effect
        try:
            result = await self._runner.perform(claim, "make", effect, effect.function, self._intent.arguments)
        except Exception as error:
            if self._fields["repeatable"] or not leaves_doubt(error):
                raise
            raise self._in_doubt(claim.entry, f"its call ended with {summary(error)}") from error
        if result is None:
            log.warning("The result of the effect %s cannot be written as JSON, and is recorded as null.", self._intent)
        return result or NULL

    async def _settle(self, entry: Entry) -> bytes | None:
        execution, state = self._execution, entry.state
        if execution.shadow:
            if state in _STANDING and (self._fits(entry.arguments) or self._fits(entry.kept_arguments)):
                return await self._runner.recorded_result(entry)
            change = "with other arguments" if state in _STANDING else "for the first time"
            raise Stopped(f"A shadow makes no effects, and {self._intent} would be made {change}.")
        if execution.replay:
            if state in _STANDING:
                return await self._runner.recorded_result(entry)
            if not entry.allowed or state in ("undone", "undoing", "manual") or entry.new_arguments:
                raise Stopped(f"A replay does not make the effect {self._intent}: it or its run has been taken back.")
        if not entry.allowed:
            raise Fenced("The step has been superseded, or its run is ending.")

        if state in ("not_made", "undone"):
            return await self._make(await self._change(entry, "make"))
        if entry.seen_in == entry.generation:
            self._refuse_conflict(entry)
        if entry.is_busy:
            await self._wait()
        elif state in ("claimed", "updating", "in_doubt"):
            await self._recover(entry)
        elif state == "undoing":
            await self._undo(entry)
        elif state == "manual":
            raise self._needs_person(
                f"The effect {self._intent} must be undone by hand before it is made again: "
                f"{entry.instructions or 'its undo could not be called'}\nThen run `fanfold effects resolve "
                f"{entry.id} undone`, or `fanfold effects resolve {entry.id} kept` to leave it as it is."
            )
        elif state is not None:
            return await (self._repeat(entry) if entry.seen_in == entry.generation else self._rerun(entry))
        return None

    def _fits(self, recorded: bytes | None) -> bool:
        return self._effect.function.same(recorded, self._intent.encoded)

    def _refuse_conflict(self, entry: Entry) -> None:
        if entry.lap != self._execution.work["visit"]:
            owner = f"visit {entry.lap} to this node"
        elif entry.same_batch is False:
            owner = "an item in another batch"
        elif not entry.in_batch and not self._intent.batch and entry.item_key != self._intent.item_key:
            owner = f"the item {entry.item_key!r}"
        else:
            return
        raise EffectConflict(f"The effect {self._intent} belongs to {owner}. Give each its own key=.")

    async def _recover(self, entry: Entry) -> None:
        """The last call never reported, or could not tell."""
        if entry.transactional:
            await self._change(entry, "release")
        elif can_call_again(entry, self._effect):
            claim = await self._change(entry, "again")
            if claim.entry.granted:
                await call_again(self._runner, claim, self._effect)
        elif entry.needs_person or (await self._change(entry, "escalate")).entry.granted:
            raise self._in_doubt(entry, "its call began, and how it ended is not known")

    async def _repeat(self, entry: Entry) -> bytes:
        if not self._fits(entry.arguments) and not self._fits(entry.kept_arguments):
            await self._change(entry, "differ")
            log.warning(
                "The effect %s was already made with other arguments, and its recorded result stands. "
                "Effect %d in `fanfold effects list` has both.",
                self._intent,
                entry.id,
            )
        return await self._runner.recorded_result(entry)

    async def _rerun(self, entry: Entry) -> bytes | None:
        """An earlier generation made it."""
        if self._fits(entry.arguments):
            intent = "adopt"
        elif self._effect.updater:
            await self._update(entry)
            return None
        elif entry.policy == "keep" or (
            self._fits(entry.kept_arguments) and (entry.policy is None or entry.state == "kept")
        ):
            intent = "accept"
        elif entry.policy == "redo":
            await self._undo(entry)
            return None
        else:
            raise Held(
                f"The effect {self._intent} was made with other arguments, and has no update. Run "
                f"`{self._resume} --keep-effects` to leave it, or `{self._resume} --redo-effects` to undo it and "
                "make it again."
            )
        granted = (await self._change(entry, intent)).entry.granted
        return await self._runner.recorded_result(entry) if granted else None

    async def _update(self, entry: Entry) -> None:
        effect, updater = self._effect, self._effect.updater
        assert updater is not None
        result = await self._runner.recorded_result(entry)
        arguments = effect.arguments_for(updater, self._intent.encoded, result, entry.arguments)
        shares = bool(updater.connection)
        claim = await self._change(entry, "update", repeatable=effect.idempotent or shares, transactional=shares)
        if not claim.entry.granted:
            return
        try:
            await self._runner.perform(claim, "update", effect, updater, arguments)
        except Exception as error:
            if claim.entry.repeatable or not leaves_doubt(error):
                raise
            raise self._in_doubt(entry, f"its update ended with {summary(error)}") from error

    async def _undo(self, entry: Entry) -> None:
        """To make way for a new one. An effect that is kept on principle is only marked, and so is made once more."""
        effect, undoer = self._effect, self._effect.undoer
        try:
            result = await self._runner.recorded_result(entry)
            arguments = effect.arguments_for(undoer, entry.arguments, result) if undoer else {}
        except ValueError as error:
            await self._change(entry, "manual", error=summary(error))
            return
        claim = await self._change(entry, "manual" if effect.manual else "undo")
        if claim.entry.granted and not effect.manual:
            await self._runner.perform(claim, "undo", effect, undoer, arguments)

    @property
    def _resume(self) -> str:
        return f"fanfold resume {shlex.quote(self._execution.root_run_id)}"

    def _in_doubt(self, entry: Entry, cause: str) -> Interrupt:
        resolve = f"fanfold effects resolve {entry.id}"
        return self._needs_person(
            f"The effect {self._intent} is in doubt: {cause}. Find out whether it happened, then run "
            f"`{resolve} made` (with --result JSON if it has one) or `{resolve} not_made`."
        )

    def _needs_person(self, message: str) -> Interrupt:
        return Stopped(message) if self._execution.shadow or self._execution.replay else Held(message)
