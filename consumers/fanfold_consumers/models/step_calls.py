"""What the model calls of one execution have in common."""

import itertools
from collections.abc import Callable

from fanfold_consumers.models.blame import UsedAnswer, blamed
from fanfold_consumers.step.execution import Execution, StepState


class StepCalls(StepState):
    def __init__(self, execution: Execution) -> None:
        super().__init__(execution)
        self.answers: list[UsedAnswer] = []
        self.failures: dict[str, Exception] = {}
        """By the request's digest: the error that an SDK's own retry gets again."""
        self.is_retry = execution.step.attempt != 1
        self._unrecorded: dict[object, Callable[[], None]] = {}
        self._numbered: dict[tuple[str, int], object] = {}
        execution.finishers += (self._finish,)

    def take_number(self, digest: str) -> int:
        """Numbers identical requests, so that each has an answer of its own in the cache."""
        call = object()
        return next(n for n in itertools.count() if self._numbered.setdefault((digest, n), call) is call)

    def free_number(self, digest: str, number: int) -> None:
        """The call got no answer, so the next identical one takes its number."""
        self._numbered.pop((digest, number), None)

    def record_at_end(self, call: object, record: Callable[[], None]) -> None:
        """Have `record` called when the step ends, unless `call` is taken back before."""
        self._unrecorded[call] = record
        self.execution.finishers_block = True

    def take_back(self, call: object) -> bool:
        """False if it has been taken back already."""
        return self._unrecorded.pop(call, None) is not None

    def _finish(self, error: BaseException | None) -> None:
        for record in list(self._unrecorded.values()):
            record()
        execution = self.execution
        if error is None or execution.replay or execution.fenced:
            return
        # Most of a batch's answers are for items that did not fail. Its retry holds only those that did.
        if len(execution.work["steps"]) > 1 and not self.is_retry:
            return
        if bad := blamed(error, self.answers, execution.effects_made):
            keys, ids = [answer.cache_key for answer in bad], [answer.id for answer in bad]
            with execution.querying():
                execution.services.model_log.reject(execution.ids.run_id, keys, ids)
