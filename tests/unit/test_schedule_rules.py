"""Which instants a schedule fires at, and which schedules are refused at load."""

from datetime import datetime
from itertools import islice

import pytest

from fanfold import Workflow, WorkflowError
from fanfold.workflow.loader import app_of
from fanfold_orchestrator.recovery.schedules import instant_to_fire, instants


def at(text):
    return datetime.fromisoformat(text).timestamp()


def report():
    flow = Workflow("report", input=int, owner="team", respond_within="1h")
    flow.task(name="make")(lambda input: input)
    return flow


@pytest.mark.parametrize(
    ("cron", "after", "expected"),
    [
        ("30 2 * * *", "2030-03-09T12:00-05:00", ["2030-03-10T03:00-04:00", "2030-03-11T02:30-04:00"]),
        ("30 1 * * *", "2030-11-02T12:00-04:00", ["2030-11-03T01:30-04:00", "2030-11-04T01:30-05:00"]),
        ("30 1 * * *", "2030-11-03T01:10-05:00", ["2030-11-04T01:30-05:00", "2030-11-05T01:30-05:00"]),
        ("30 * * * *", "2030-11-03T01:00-04:00", ["2030-11-03T01:30-04:00", "2030-11-03T01:30-05:00"]),
    ],
)
def test_a_daily_time_fires_once_on_the_days_that_clocks_change(cron, after, expected):
    assert list(islice(instants(cron, "America/New_York", at(after)), 2)) == [at(each) for each in expected]


@pytest.mark.parametrize(
    ("missed", "now", "expected"),
    [
        ("latest", "2030-05-20T09:00Z", "2030-05-20T06:00Z"),
        ("all", "2030-05-20T09:00Z", "2030-01-02T06:00Z"),
        ("skip", "2030-05-20T09:00Z", None),
        ("skip", "2030-05-20T06:00:30Z", "2030-05-20T06:00Z"),
        ("latest", "2030-01-02T05:59Z", None),
        ("all", "2030-01-02T05:59Z", None),
    ],
)
def test_missed_instants(missed, now, expected):
    assert instant_to_fire("0 6 * * *", "UTC", missed, at("2030-01-01T06:00Z"), at(now)) == (expected and at(expected))


@pytest.mark.parametrize(
    ("cron", "options", "words"),
    [
        ("every day", {}, "not a usable cron expression"),
        ("0 0 31 2 *", {}, "not a usable cron expression"),
        ("0 6 * * *", {"timezone": "Europe/Pariss"}, "Did you mean 'Europe/Paris'"),
        ("0 6 * * *", {"input": "one"}, "does not fit its schema"),
        ("0 6 * * *", {"missed": "al"}, "Did you mean 'all'"),
        ("0 6 * * *", {"name": "first"}, "declared twice"),
        ("0 6 * * *", {"budget": "lots"}, "not a budget"),
    ],
)
def test_refused_at_load(cron, options, words):
    flow = report()
    flow.schedule("0 7 * * *", input=1, name="first")
    with pytest.raises(WorkflowError, match=words):
        flow.schedule(cron, **{"input": 1, **options})
        app_of(flow)
