"""How long a killed worker's steps take to run again. A server that is down restarts the clock."""

import math
from collections import defaultdict
from itertools import pairwise
from typing import NamedTuple

from fanfold_schemas.ids import StepRef, parse_step_id

KILLS = ("kill_worker_alone", "kill_worker", "kill_worker_under_supervisor")


class Recovery(NamedTuple):
    kill: tuple
    step: StepRef
    """The last of its steps to begin again."""
    seconds: float
    reachable_seconds: float
    """The longest stretch of those in which Postgres and every broker were up."""
    attended_seconds: float
    """The same, less the time in which the test left no process that could have sent the step, or run it."""
    meanwhile: list

    def story(self, sent_at):
        at, (visit, index, attempt) = self.kill.at, self.step
        later = [sent for step, sent in sorted(sent_at.items()) if step[:2] == (visit, index) and step[2] > attempt]
        sendings = ", ".join(f"to {consumer} at {when - at:.1f}" for when, consumer in later) or "never"
        others = ", ".join(
            f"{one.kind} {one.target} {one.at - at:.0f} to {one.mended_at - at:.0f}" for one in self.meanwhile
        )
        return (
            f"{'.'.join(map(str, self.step))} ran again {self.seconds:.1f} s after {self.kill.target} was killed, and "
            f"both servers were reachable for {self.reachable_seconds:.1f} s on end. It was sent {sendings}. "
            f"Meanwhile: {others or 'nothing'}"
        )


def _is_cut(fault):
    """Whoever loses a connection can make another at once."""
    return fault.kind.startswith("cut_")


def _reachable_stretches(start, end, faults):
    for fault in sorted(faults, key=lambda fault: fault.at):
        if fault.target.startswith(("postgres", "broker")):
            yield start, max(start, fault.at)
            start = max(start, fault.mended_at)
    yield start, max(start, end)


def _seconds_unattended(start, end, faults, workers):
    """With both orchestrators frozen, or with all of `workers` frozen or gone. Those are lives by name."""
    freezes = [fault for fault in faults if fault.kind.startswith("freeze_")]

    def is_unattended(at):
        frozen = {fault.target for fault in freezes if fault.at <= at < fault.mended_at}
        is_up = (name not in frozen and life.began_at <= at < life.ended_at for name, life in workers.items())
        return sum(name.startswith("orchestrator") for name in frozen) > 1 or bool(workers and not any(is_up))

    spans = [*(fault[2:] for fault in freezes), *((life.began_at, life.ended_at) for life in workers.values())]
    moments = sorted({start, end, *(at for span in spans for at in span if start < at < end)})
    return sum(to - at for at, to in pairwise(moments) if to < math.inf and is_unattended(at))


def _workers_like(names, lives):
    """Those with the same code as any of the named ones."""
    editions = {lives[name].edition for name in names if name in lives}
    return {name: life for name, life in lives.items() if name.startswith("worker") and life.edition in editions}


def measure(faults, begins, answered, lives):
    """A `Recovery` for each kill that caught steps running."""
    by_item, unanswered = defaultdict(list), defaultdict(list)
    for begin in begins:
        step = parse_step_id(begin.step_id)
        by_item[step[:2]].append((step.attempt, begin.at, begin.process))
        if step not in answered:
            unanswered[begin.process].append((step, begin.at))
    for kill in (fault for fault in faults if fault.kind in KILLS):
        again = [
            (min((at for attempt, at, _ in by_item[step[:2]] if attempt > step.attempt), default=math.inf), step)
            for step, began in unanswered[kill.target]
            if began < kill.at
        ]
        if again and max(again)[0] > kill.at:
            end, step = max(again)
            meanwhile = [
                fault
                for fault in sorted(faults, key=lambda fault: fault.at)
                if fault is not kill and not _is_cut(fault) and fault.mended_at > kill.at and fault.at < end
            ]
            stretches = list(_reachable_stretches(kill.at, end, meanwhile))
            reachable = max(to - start for start, to in stretches)
            able = _workers_like([process for *_, process in by_item[step[:2]]], lives)
            attended = max(to - start - _seconds_unattended(start, to, meanwhile, able) for start, to in stretches)
            yield Recovery(kill, step, end - kill.at, reachable, attended, meanwhile)
