"""A step whose call cannot be sent again from here is handed back, a few times at most. It uses no attempt."""

import threading
from collections import OrderedDict
from typing import Literal

from fanfold_consumers.errors import Returned
from fanfold_consumers.models.step_calls import StepCalls

HandBackReason = Literal["old_credentials", "refused_midway"]

_MOST_TIMES: dict[HandBackReason, int] = {"old_credentials": 3, "refused_midway": 12}
_REMEMBERED_ITEMS = 20_000

_times: OrderedDict[tuple[object, ...], int] = OrderedDict()
"""How often this process has handed back an item for a reason."""
_lock = threading.Lock()


def _item(step: StepCalls, reason: str) -> tuple[object, ...]:
    execution = step.execution
    return execution.services.worker_id, execution.ids.run_id, *execution.step[:2], reason


def times(step: StepCalls, reason: HandBackReason) -> int:
    return _times.get(_item(step, reason), 0)


def excuse(step: StepCalls, reason: HandBackReason, message: str) -> bool:
    """Have the step handed back if it fails. False if that has been done too often."""

    def hand_back() -> Returned:
        with _lock:
            _times[_item(step, reason)] = times(step, reason) + 1
            if reason == "old_credentials":
                _times[_item(step, "turn")] = 1
            while len(_times) > _REMEMBERED_ITEMS:
                _times.popitem(last=False)
        return Returned(message)

    step.excuse = hand_back if times(step, reason) < _MOST_TIMES[reason] else None
    return step.excuse is not None


def take_turn(step: StepCalls) -> bool:
    """Whether a call may pass its quota's queue, because it replaces one whose credentials expired in there."""
    had_turn, step.has_turn = step.has_turn, False
    return had_turn or (step.is_retry and _times.pop(_item(step, "turn"), None) is not None)
