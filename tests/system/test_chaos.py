"""The short version of `make chaos`, and a race that only its long version meets."""

import threading

import pytest
from chaos.experiment import SHORT, Experiment

from fanfold import Context, Workflow
from fanfold_consumers.errors import Halted, Held


def test_nothing_is_lost_repeated_or_stale_under_faults(tmp_path):
    experiment = Experiment(SHORT, 1, tmp_path).run()
    assert experiment.problems == []
    assert experiment.figures["faults by kind"] == SHORT.faults
    assert experiment.figures["runs"] == SHORT.runs_per_wave


@pytest.mark.parametrize("interrupt", [Held, Halted])
def test_a_resume_that_overtakes_the_hold_which_it_answers_still_releases_the_item(cluster, interrupt):
    began, answered = threading.Event(), threading.Event()
    flow = Workflow("held", owner="team", respond_within="1h")

    @flow.task()
    def only(ctx: Context) -> int:
        if ctx.attempt == 1:
            began.set()
            answered.wait(30)
            raise interrupt("It needs a person.")
        return ctx.attempt

    client = cluster.serve(flow)
    run = client.trigger(flow)
    assert began.wait(30)
    client.resume(run)
    answered.set()
    assert client.wait(run, timeout=30).status == "succeeded"
    assert client.output(run) == {"only": 2}
