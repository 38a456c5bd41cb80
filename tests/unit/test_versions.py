"""What makes a version another, and which workers get a step or a seat in a group."""

import os
import subprocess
import sys
from collections import Counter

import pytest
from pydantic import Field
from version_flows import quotes, version_of

from fanfold import Consumer, Redrive, Workflow
from fanfold.workflow.loader import app_of
from fanfold_consumers.worker.seats import TURN_SECONDS, Contender, seated
from fanfold_schemas.routing import Offer, WorkerShare, takers


def scheduled(cron="0 6 * * *", input=(1,)):
    flow = quotes()
    flow.schedule(cron, input=list(input))
    return flow


def test_whatever_is_declared_makes_another_version():
    editions = [
        quotes(),
        quotes("amount"),
        quotes(more={"note": (str, "")}),
        quotes(per_key=("shop", 1)),
        quotes(retain="1d"),
        quotes(owner="others"),
        quotes(redrive=Redrive(limit=1)),
        scheduled(),
        scheduled("0 7 * * *"),
        scheduled(input=[2]),
    ]
    assert len(set(map(version_of, editions))) == len(editions)


def test_bodies_descriptions_and_a_machines_own_numbers_do_not():
    editions = [
        quotes(more={"note": (str, "")}),
        quotes(more={"note": (str, Field("none", description="A note"))}, gate=object(), partitions=7),
    ]
    assert len(set(map(version_of, editions))) == 1


def test_a_change_to_a_child_or_to_a_fellow_subscriber_makes_another_version():
    def versions(child, *others):
        flow, audit = Workflow("all", input=list[list[int]]), Consumer("audit")
        flow.fanout("each", over="input", run=child)
        for name in ("log", *others):
            audit.subscribe("payments", name=name)(lambda record: None)
        graphs = app_of(flow, audit).graphs
        assert graphs["all"].by_name["each"].child == graphs["quotes"].hash
        return graphs["all"].version, graphs["audit.log"].version

    first, second = versions(quotes()), versions(quotes("amount"), "alert")
    assert (first[0] != second[0], first[1] != second[1]) == (True, True)


UNSTEADY = """
import datetime, pydantic, fanfold
from fanfold.workflow.loader import app_of

class Job(pydantic.BaseModel):
    tags: set[str] = set("abcdef")

class Row(pydantic.BaseModel):
    at: datetime.datetime = datetime.datetime.now()

flow = fanfold.Workflow("unsteady", input=Job)
flow.schedule("0 6 * * *", input=Job(tags=set("uvwxyz")))

@flow.task()
def first(input: Job) -> Row: ...

@flow.task()
def second(first: Row) -> None: ...

print(app_of(flow).graphs["unsteady"].version)
"""


def test_every_process_gives_the_same_code_the_same_version():
    def version(seed):
        return subprocess.check_output([sys.executable, "-c", UNSTEADY], env=os.environ | {"PYTHONHASHSEED": seed})

    assert version("1") == version("2")


def test_a_trials_steps_go_to_its_own_worker_while_it_has_one_and_no_others_do():
    old, new = (app_of(quotes(field)).graphs for field in ("total", "amount"))
    deployed, renamed, trial = (WorkerShare(1, [0], offer) for offer in (Offer(old), Offer(new), Offer(old, "mine")))
    graph = old["quotes"]
    assert takers([deployed, renamed, trial], graph, "price", "") == [deployed]
    assert takers([deployed, renamed, trial], graph, "numbers", "") == [deployed, renamed]
    assert takers([deployed, renamed, trial], graph, "price", "mine") == [trial]
    assert takers([deployed, renamed, trial], graph, "price", "another") == [deployed]


def test_a_worker_from_before_a_deploy_gives_way_on_newer_runs():
    old, new = (app_of(quotes(retain=retain)).graphs for retain in ("1d", "2d"))
    stale, current = WorkerShare(1, [0], Offer(old), frozenset(old)), WorkerShare(1, [1], Offer(new))
    assert takers([stale, current], new["quotes"], "price", "") == [current]
    assert takers([stale, current], old["quotes"], "price", "") == [stale, current]
    assert takers([stale, current], old["quotes"], "price", "", replay=True) == [current]
    assert takers([stale], old["quotes"], "price", "", replay=True) == [stale]
    assert takers([stale], new["quotes"], "price", "") == [stale]
    joining = WorkerShare(1, [], Offer(new))
    assert takers([stale, joining], new["quotes"], "price", "") == [joining]


def test_among_workers_of_one_version_the_files_that_were_deployed_last_win():
    old, new = (app_of(quotes(retain=retain)).graphs for retain in ("1d", "2d"))
    first, second, unknown = (WorkerShare(1, [0], Offer(old), deployed_at=at) for at in (1, 2, None))
    joining, other_version = (
        WorkerShare(1, [], Offer(old), deployed_at=3),
        WorkerShare(1, [0], Offer(new), deployed_at=4),
    )
    shares = [first, second, unknown, other_version]
    assert takers(shares, old["quotes"], "price", "") == shares[1:]
    assert takers([first, second, joining], old["quotes"], "price", "") == [joining]


def test_a_worker_that_is_kept_for_older_runs_takes_no_others_even_when_alone():
    old, new = (app_of(quotes(retain=retain)).graphs for retain in ("1d", "2d"))
    kept = WorkerShare(1, [0], Offer(old, only=frozenset([old["quotes"].version])), frozenset(old))
    assert [takers([kept], graphs["quotes"], "price", "") for graphs in (old, new)] == [[kept], []]


def contenders(codes, needed="", at=0.0):
    return [Contender(f"{code}{place}", code, at if code in needed else 0.0) for place, code in enumerate(codes)]


@pytest.mark.parametrize(
    ("codes", "partitions", "seats"),
    [("aaaaab", 2, ["a0", "b5"]), ("abbbbb", 3, ["a0", "b1", "b2"]), ("aabbc", 4, ["a0", "b2", "c4", "a1"])],
)
def test_each_kind_of_code_has_a_seat_before_any_has_two(codes, partitions, seats):
    assert seated(contenders(codes), partitions, now=1000) == seats


def test_with_too_few_partitions_those_that_have_work_take_turns():
    moments = [1000 + turn * TURN_SECONDS for turn in range(6)]
    turns = Counter(seat for now in moments for seat in seated(contenders("abcd", "bcd", now), 1, now))
    assert turns == {"b1": 2, "c2": 2, "d3": 2}
    assert {seat for now in moments for seat in seated(contenders("abcd", "c", 1000), 1, now)} == {"c2"}
