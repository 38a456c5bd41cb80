"""The sweeper's periodic work, beyond timers and lost steps."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from fanfold_foundation.postgres import Session
from fanfold_orchestrator.core.messages import LateEffects, Message
from fanfold_orchestrator.recovery.lost_steps import forget_dead_workers
from fanfold_orchestrator.recovery.schedules import fire_schedules
from fanfold_orchestrator.store.deletion import Retention, purge
from fanfold_topics.names import Names
from fanfold_topics.producer import Producer


@dataclass
class Duty:
    """It must be brief, and may return messages for the loop. It runs at most once a sweep, about once a second."""

    every: float
    do: Callable[[Session], Sequence[Message] | None]
    done_at: float = -math.inf


def _late_effects(session: Session) -> list[Message]:
    return [LateEffects(*row) for row in session.rows("SELECT run_id, generation FROM ns.late_effects")]


def duties(names: Names, producer: Producer, stopping: Callable[[], bool], schedules: bool) -> list[Duty]:
    firing = [Duty(0.5, partial(fire_schedules, names, producer, stopping))] if schedules else []
    return [Duty(1, _late_effects), Duty(30, forget_dead_workers), *firing, Duty(1, Retention()), Duty(0.5, purge)]
