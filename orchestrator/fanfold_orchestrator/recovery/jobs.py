"""The sweeper's periodic work that needs only Postgres. Each job must be brief, since they share a lane."""

from fanfold_orchestrator.recovery.lanes import PeriodicJob
from fanfold_orchestrator.store.deletion import Retention, purge
from fanfold_orchestrator.store.old_generations import Pruning
from fanfold_orchestrator.store.parked_steps import steps_to_wake
from fanfold_orchestrator.store.stats import Thinning
from fanfold_orchestrator.store.sweeps import forget_dead_workers, forget_old_faults, late_effects, settled_doubts


def periodic_jobs(topic_retention: float) -> list[PeriodicJob]:
    return [
        PeriodicJob("undoing late effects", 1, late_effects),
        PeriodicJob("releasing items whose effects have reported late", 3, settled_doubts),
        PeriodicJob("waking deferred steps", 0.5, steps_to_wake),
        PeriodicJob("forgetting dead workers", 30, forget_dead_workers),
        PeriodicJob("forgetting old faults", 600, forget_old_faults),
        PeriodicJob("marking expired runs", 1, Retention()),
        PeriodicJob("deleting runs", 1, purge),
        PeriodicJob("dropping old generations", 1, Pruning(topic_retention)),
        PeriodicJob("thinning the statistics", 1, Thinning()),
    ]
