"""Whether a call may go ahead as a new effect, is an earlier one, or must wait for a person to say which."""

from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import Future
from functools import partial

from fanfold_consumers.effects.calls import EffectCall, StepEffects
from fanfold_consumers.effects.identity import likeness
from fanfold_consumers.effects.identity.kin import verdict_among_kin
from fanfold_consumers.effects.identity.survey import Survey
from fanfold_consumers.effects.identity.suspects import Suspects, Vantage
from fanfold_consumers.effects.identity.suspicion import Asker, Judge
from fanfold_consumers.effects.runner import EffectRunner
from fanfold_consumers.ports.history import Level, Origin, Recorded, StoredItem, recorded
from fanfold_consumers.ports.ledger import LedgerAnswer
from fanfold_consumers.step.execution import Execution, StepState, step_ref
from fanfold_consumers.step.gone_subjects import Memo
from fanfold_schemas import values
from fanfold_schemas.causes.effect_identity import EarlierEventsUnknown, MayBeRepeat
from fanfold_schemas.commands import Identity
from fanfold_schemas.effects.rows import EffectRow, is_for_one_event
from fanfold_schemas.errors import Cause


class IdentityCheck(StepState):
    def __init__(self, execution: Execution) -> None:
        super().__init__(execution)
        self._services, self._history = execution.services, execution.services.ledger.history
        self._suspects: dict[str, Future[list[Suspects]]] = {}
        self._proven: set[str] = set()
        self._levels: list[Level] = []
        self._own_rows: list[EffectRow] | None = None

    @property
    def _step(self) -> StepEffects:
        return StepEffects.of(self.execution)

    def answer(self) -> Identity | None:
        """What a person has said of this node's effects. It blocks."""
        self._levels = self._levels or self._history.levels(self.execution.ids.step_id)
        return next((level.answer for level in self._levels if level.answer), None)

    async def verdict(self, runner: EffectRunner, call: EffectCall, claim: LedgerAnswer) -> EffectRow | Cause | None:
        """The earlier effect that the call is, or why a person must say. None if it is a new one."""
        mine: Future[list[Suspects]] = Future()
        mine.set_running_or_notify_cancel()
        # A step may make thousands of calls at once, and only the first should need a thread.
        if (gathered := self._suspects.setdefault(call.request.name, mine)) is mine:
            try:
                mine.set_result(await runner.query(lambda: list(self._gather(call, claim))))
            except BaseException as error:
                del self._suspects[call.request.name]
                mine.set_exception(error)
        suspects = await runner.bridge.result(gathered, self.execution.check_fence)
        found = None
        if suspects or self._levels[0].may_be_forgotten:
            found = await runner.query(lambda: self._judged(call, claim, suspects))
        is_alone = self._history.subjects is None or is_for_one_event(call.request.key, claim.event and claim.event.id)
        if found or is_alone or not (claim.event or await self._may_have_moved(runner, call)):
            return found
        vantage = Vantage(self._services, call.effect.function, self._levels[0])
        return await runner.query(lambda: verdict_among_kin(call, vantage, runner.caller.era, self.answer()))

    async def _may_have_moved(self, runner: EffectRunner, call: EffectCall) -> bool:
        """From a subscriber. A rerun may have a million new items, so the steps of a visit share the answer."""
        subjects, name = self._history.subjects, call.request.name
        assert subjects
        memo = self._services.surveys.get((self._levels[-1].visit, name), Memo)
        ask = partial(subjects.of_former_makers, self.execution.root_run_id, name)
        return memo.peek("moved") is not False and await runner.query(lambda: memo.get("moved", lambda: bool(ask())))

    def _judged(self, call: EffectCall, claim: LedgerAnswer, suspects: list[Suspects]) -> EffectRow | Cause | None:
        request, asked = call.request, self._step.asked
        if is_for_one_event(request.key, claim.event and claim.event.id):
            suspects = [each for each in suspects if each.origin.seen_in]  # no other delivery's
        elif self._levels[0].may_be_forgotten and not self._own_rows and self.answer() is None:
            return EarlierEventsUnknown(self.execution.root_run_id, self.execution.visible_run_id, request.name)

        for each in suspects:
            if each.suspicion.declared == "same_key" and (rows := each.with_key(request.key, asked)):
                return rows[0]
        declared = [each for each in suspects if each.suspicion.declared == "same"]
        if row := self._counterpart(call, suspects if self.answer() == "same" else declared):
            return row
        return None if self.answer() == "new" else self._doubt(call, suspects, may_redo=claim.policy == "redo")

    def _doubt(self, call: EffectCall, suspects: list[Suspects], may_redo: bool) -> Cause | None:
        request, asked = call.request, self._step.asked
        for each in sorted(suspects, key=lambda each: each.suspicion.only_if_alike):
            suspicion = each.suspicion
            # A person who asks for changed effects to be redone has allowed one whose item or key changed with it.
            is_allowed = may_redo and suspicion.change in ("item", "key")
            row = None if suspicion.only_if_alike or is_allowed else each.any(asked)
            if suspicion.is_provisional and (request.name in self._proven or request.handler_code in each.adopted_by):
                row = None
            if row := row or next(iter(each.with_arguments(request.arguments, asked)), None):
                is_unmatched = self.answer() == "same" or suspicion.declared == "same"
                # Another item may yet ask for an effect that was given a key of its own.
                may_be_asked_for = suspicion.change in ("item", "item_keys") and row.key != row.item_key
                return MayBeRepeat(
                    self.execution.root_run_id, request.name, request.key, suspicion.change, row.id, row.name, row.key,
                    each.origin.owner, is_unmatched, is_unmatched or may_be_asked_for or suspicion.is_provisional,
                )  # fmt: skip
        return None

    def _counterpart(self, call: EffectCall, suspects: list[Suspects]) -> EffectRow | None:
        """An effect of the same item is the likeliest, and then one with the same key or arguments."""
        request, asked, function = call.request, self._step.asked, call.effect.function
        suspects = [each for each in suspects if each.can_be_paired]
        likely = [each for each in suspects if not each.suspicion.only_if_alike]
        own: dict[int, EffectRow] = {}
        for each in likely:
            for key, index in self._items(call, each.level).items():
                own |= {row.id: row for row in each.of_item(key, partial(self._input, each.level, index), asked)}
        if len(own) > 1 or (request.batch and not request.item_key):
            arguments = likeness.of_arguments(function, request.arguments)
            alike = [row for row in own.values() if likeness.of_arguments(function, row.arguments) == arguments]
            rows = [row for row in own.values() if row.key == request.key] or alike
        else:
            rows = list(own.values())
        for each in likely:
            if not rows and request.key and not each.origin.in_child:
                rows = each.with_key(request.key, asked)
        for each in suspects:
            rows = rows or each.with_arguments(request.arguments, asked)
        return min(rows, key=lambda row: row.node != self.execution.handler.node, default=None)

    def _items(self, call: EffectCall, level: Level) -> dict[str, int]:
        """The key and index of the call's item at that level, or of each item that a batch's call may be for."""
        if level.visit != self._levels[0].visit:
            own = next(each for each in self._levels if each.visit == level.visit)
            return {self._stored(level, own.item).key: own.item}
        indexes = {step["key"]: step_ref(step["step_id"]).item for step in self.execution.work["steps"]}
        key = call.request.item_key
        return {key: indexes[key]} if key in indexes else indexes

    def _stored(self, level: Level, index: int) -> StoredItem:
        return self._history.items(level.visit, [index])[index]

    def _input(self, level: Level, index: int) -> bytes:
        return values.resolve(self._services.values, self._stored(level, index).input)

    def _gather(self, call: EffectCall, claim: LedgerAnswer) -> Iterator[Suspects]:
        execution, services = self.execution, self._services
        self.answer()
        asker = Asker(execution.handler.workflow, execution.handler.node, call.request.name)
        for depth, level in enumerate(self._levels):
            judge = Judge(level, asker, services.app.graphs.get(level.graph.workflow), services.code, depth > 0)
            survey = self._survey(Vantage(services, call.effect.function, level), judge, asker, depth == 0)
            found = list(survey.common()) if claim.has_past else []
            if survey.keys_are_proven:
                self._proven.add(asker.name)
            if survey.depends_on_item:
                indexes = [level.item] if depth else [step_ref(s["step_id"]).item for s in execution.work["steps"]]
                for item in self._history.items(level.visit, indexes).values():
                    found += survey.for_item(item)
            if depth == 0:
                found += self._of_own_items(survey, judge, claim)
            # A replay's item is an old one, so it cannot stand for another that is gone.
            yield from (each for each in found if not (execution.replay and each.suspicion.change in ("item", "lap")))

    def _survey(self, vantage: Vantage, judge: Judge, asker: Asker, is_of_own_run: bool) -> Survey:
        place = vantage.level.visit, vantage.level.skipped, asker
        return self._services.surveys.get(place, lambda: Survey(vantage, judge, is_of_own_run))

    def _of_own_items(self, survey: Survey, judge: Judge, claim: LedgerAnswer) -> Iterator[Suspects]:
        level, groups = self._levels[0], defaultdict[tuple[Origin, bool, bool], list[Recorded]](list)
        if self._own_rows is None:
            batch = self._step.batch if self.execution.handler.batch else None
            self._own_rows = self._history.of_items(self.execution.ids.step_id, sorted(self._step.item_keys), batch)
        for row in self._own_rows:
            each = recorded(row)
            if of_other_delivery := row.run_id != level.run_id:
                origin = each.origin._replace(
                    owner=level.node, node=level.node, workflow=level.graph.workflow, seen_in=0
                )
                each = each._replace(origin=origin)
            if each.item_key is not None or judge.is_seen(each.origin):
                is_corrected = each.item_key is not None and row.asked_at < claim.corrected_at
                groups[each.origin, is_corrected, of_other_delivery].append(each)
        for (origin, is_corrected, of_other_delivery), members in groups.items():
            if not judge.is_related(origin):
                continue
            if of_other_delivery:
                suspicion = judge.of_earlier_event(origin)
            elif judge.shares_items(origin):
                suspicion = judge.of_own_item(origin, is_corrected)
            else:
                suspicion = judge.of_other_visit(origin)
            yield from survey.suspects(origin, suspicion, members)
