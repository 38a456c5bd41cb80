"""How much a series of stalls adds to the timeouts of the calls that live through it."""

import math
import threading
from types import SimpleNamespace

from fanfold_consumers.worker import stalls

LIMIT, STALL = 60, 15


def test_a_bystander_outlasts_many_stalls_and_their_cause_does_not(monkeypatch):
    def call():
        execution = SimpleNamespace(deadline=1.0, stalled_for=0.0)
        return SimpleNamespace(execution=execution, thread=threading.Thread(), on_loop=False)

    bystander, cause, cpu_seconds = call(), call(), {}
    monkeypatch.setattr(stalls, "_cpu_seconds", lambda thread: cpu_seconds.get(thread, 0.0))
    watch = stalls.Stalls(SimpleNamespace(loop=SimpleNamespace(turned_at=math.inf), thread=None), LIMIT)
    watch._looked_at = 0
    watch.look(0, [bystander, cause])

    def allowances(after):
        while watch._looked_at < after:
            cpu_seconds[cause.thread] = cpu_seconds.get(cause.thread, 0) + STALL / 2  # on a busy machine
            watch.look(watch._looked_at + STALL, [bystander, cause])
        return bystander.execution.stalled_for, cause.execution.stalled_for

    assert allowances(after=300) == (300, LIMIT)
    assert allowances(after=3000) == (10 * LIMIT, LIMIT)
