"""What the model calls of one execution have in common."""

import itertools
from collections import Counter
from collections.abc import Callable
from functools import cached_property

from fanfold_consumers.concurrency.bridge import Bridge
from fanfold_consumers.errors import Interrupt, Invalid
from fanfold_consumers.models.blame import UsedAnswer, blamed
from fanfold_consumers.ports.budgets import BudgetHold
from fanfold_consumers.ports.deferrals import Wait
from fanfold_consumers.ports.model_log import BatchShare
from fanfold_consumers.step.execution import Execution, StepState, step_ref
from fanfold_schemas.deferring import combined_patience
from fanfold_schemas.ids import digest, new_id


class StepCalls(StepState):
    interrupt: Interrupt | None = None
    """It ends the step, whatever the handler or a library made of it."""
    excuse: Callable[[], Interrupt] | None = None
    """Gives the step's outcome if it fails, because a call has failed for a reason that no attempt should pay for."""
    unfit_output: Invalid | None = None
    """Why the orchestrator is going to refuse the output."""
    has_turn = False
    """Its next call has already waited for its quota once."""

    def __init__(self, execution: Execution) -> None:
        super().__init__(execution)
        self.answers: list[UsedAnswer] = []
        self.failures: dict[str, Exception] = {}
        """By the request's digest: the error that an SDK's own retry gets again."""
        self.holds: dict[BudgetHold, str | None] = {}
        """Shares of the budget. One that lasts until the handler has got on with something has a name."""
        self.is_retry = any(not step["step_id"].endswith(".1") for step in execution.work["steps"])
        self.patience = 0.0
        """How long its calls may wait for a batch. 0 if they are not deferred."""
        if execution.services.deferrals:
            self.patience = combined_patience(execution.handler.defer, execution.facts.get("defer"))
        self.waits: dict[str, Wait] | None = None
        """By cache key: the calls that earlier steps of its item deferred. None until they have been read."""
        self.asked: set[str] = set()
        """The cache keys of its calls, if it may park."""
        self._unrecorded: dict[object, Callable[[], None]] = {}
        self._numbered: dict[tuple[str, int], object] = {}
        execution.finishers += (self._finish,)

    @property
    def may_park(self) -> bool:
        return bool(self.patience or self.waits)

    async def read_waits(self, bridge: Bridge) -> None:
        """Whatever its node now says, since a deploy may have changed that."""
        execution, deferrals = self.execution, self.execution.services.deferrals
        if self.waits is None and deferrals and (self.is_retry or "lends" in execution.facts):
            with execution.clock_stopped():
                self.waits = await deferrals.waits(bridge, execution.step)

    def take_number(self, digest: str) -> int:
        """Numbers identical requests, so that each has an answer of its own in the cache."""
        call, number = object(), 0
        while self._numbered.setdefault((digest, number), call) is not call:
            number += 1
        return number

    def free_number(self, digest: str, number: int) -> None:
        """The call got no answer, so the next identical one takes its number."""
        self._numbered.pop((digest, number), None)

    def share_of(self, request_digest: str, number: int) -> BatchShare:
        """For a batch."""
        execution, (call, items) = self.execution, self._batch
        node, step_id = execution.work["node"], execution.ids.step_id
        pool = digest(node, execution.work["visit"], request_digest)
        return BatchShare(pool, node, step_id, number, f"{call}.{number}", execution.step.visit, items)

    @cached_property
    def _batch(self) -> tuple[str, str]:
        indexes = sorted(step_ref(step["step_id"]).item for step in self.execution.work["steps"])
        runs = ([*run] for _, run in itertools.groupby(enumerate(indexes), lambda pair: pair[1] - pair[0]))
        return new_id(), f"{{{','.join(f'[{run[0][1]},{run[-1][1]}]' for run in runs)}}}"

    def release(self, hold: BudgetHold) -> None:
        self.holds.pop(hold, None)
        hold.release()

    def release_named(self, name: str) -> None:
        for hold in [hold for hold, its_name in list(self.holds.items()) if its_name == name]:
            self.release(hold)

    def record_at_end(self, call: object, record: Callable[[], None]) -> None:
        """Have `record` called when the step ends, unless `call` is taken back before."""
        self._unrecorded[call] = record
        self.execution.finishers_block = True

    def take_back(self, call: object) -> bool:
        """False if it has been taken back already."""
        return self._unrecorded.pop(call, None) is not None

    def _finish(self, error: BaseException | None) -> None:
        execution, interrupt = self.execution, None
        for record in list(self._unrecorded.values()):
            try:
                record()
            except Interrupt as raised:  # the others must be recorded all the same
                interrupt = interrupt or raised
        for hold, name in list(self.holds.items()):
            if name or execution.fenced:
                self.release(hold)
        if (error := error or self.unfit_output) and self.answers and not (execution.replay or execution.fenced):
            with execution.querying():
                self._review_answers(error)
        if interrupt:
            raise interrupt

    def _review_answers(self, error: BaseException) -> None:
        execution = self.execution
        log, place = execution.services.model_log, (execution.ids.run_id, execution.work["node"])
        if len(execution.work["steps"]) > 1:
            # If some items succeeded, there is no telling which of the answers to identical requests were theirs.
            uses = Counter(answer.ref.pool for answer in self.answers)
            if not execution.failed and (alike := [one.ref for one in self.answers if uses[one.ref.pool] > 1]):
                log.use_up(*place, alike)
            # Most of a batch's answers are for items that did not fail. Its retry holds only those that did.
            if not self.is_retry:
                return
        if bad := blamed(error, self.answers, execution.effects_made, lambda last: log.rejections(*place, last)):
            log.reject(*place, bad)
