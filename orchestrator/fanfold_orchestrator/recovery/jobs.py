"""The sweeper's periodic work, beyond timers and lost steps."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from fanfold_foundation.postgres import Session
from fanfold_orchestrator.core.messages import Message
from fanfold_orchestrator.recovery.schedules import fire_schedules
from fanfold_orchestrator.store.deletion import Retention, purge
from fanfold_orchestrator.store.parked_steps import steps_to_wake
from fanfold_orchestrator.store.stats import Thinning
from fanfold_orchestrator.store.sweeps import forget_dead_workers, late_effects
from fanfold_topics.names import Names
from fanfold_topics.producer import Producer


@dataclass
class PeriodicJob:
    """It must be brief, and may return messages for the loop. It runs at most once a sweep, about once a second."""

    every: float
    do: Callable[[Session], Sequence[Message] | None]
    done_at: float = -math.inf


def periodic_jobs(names: Names, producer: Producer, stopping: Callable[[], bool], schedules: bool) -> list[PeriodicJob]:
    firing = [PeriodicJob(0.5, partial(fire_schedules, names, producer, stopping))] if schedules else []
    return [
        PeriodicJob(1, late_effects),
        PeriodicJob(0.1, steps_to_wake),
        PeriodicJob(30, forget_dead_workers),
        *firing,
        PeriodicJob(1, Retention()),
        PeriodicJob(0.5, purge),
        PeriodicJob(1, Thinning()),
    ]
