"""Working a DLQ down to zero."""

import subprocess
from collections import Counter
from collections.abc import Iterator

import pytest
from harness import until

from fanfold import Consumer, Context, Outputs, Redrive, Refused, Reject, Retry, Workflow
from fanfold_orchestrator.recovery.triage_groups import TriageGroups

ONCE = Retry(attempts=1)


def numbers(handler, consumer=None, **options):
    flow = Workflow("numbers", input=int, owner="team", respond_within="1h")

    @flow.task()
    def split(input: int) -> Iterator[int]:
        return iter(range(input))

    @flow.fanout(over=split, consumer=consumer, **{"retry": ONCE, **options})
    def work(number: int) -> int:
        return handler(number)

    @flow.task()
    def total(work: Outputs[int]) -> list[int]:
        return [sum(work), len(list(work.failed))]

    return flow


def failing(error, when):
    def handler(number):
        if when(number):
            raise error
        return number

    return handler


def consumer_groups(servers_tool, settings, *arguments):
    command = servers_tool("org.apache.kafka.tools.consumer.group.ConsumerGroupCommand", "--bootstrap-server")
    return subprocess.run([*command, settings.kafka, *arguments], capture_output=True, text=True, check=True).stdout


@pytest.fixture
def kafka_tool():
    from fanfold.local import LocalServers

    kafka = LocalServers().kafka
    return lambda main, *arguments: kafka.tool(main, "--command-config", str(kafka.client_properties), *arguments)


def test_one_redrive_finishes_a_blocked_run_and_nothing_else_runs_again(cluster):
    calls, broken = Counter(), {n for n in range(10_000) if n % 200 == 7}

    def handler(number):
        calls[number] += 1
        if number in broken:
            raise ConnectionError(f"no route to shard {number}")
        return number

    client = cluster.serve(numbers(handler, retry=Retry(attempts=2, backoff=0)))
    run = client.trigger("numbers", 10_000)
    view = client.wait(run, timeout=60)
    assert view.status == "blocked"
    assert "50 of 10,000" in view.reason
    assert [group.count for group in client.letter_groups()] == [50]

    failed = set(broken)
    broken.clear()
    assert len(client.redrive(run_id=run, by="ops", why="shard is back").done) == 50
    assert client.wait(run, timeout=60).status == "succeeded"
    assert client.output(run) == {"total": [sum(range(10_000)), 0]}
    assert calls == {n: 3 if n in failed else 1 for n in range(10_000)}
    assert cluster.sql("SELECT DISTINCT action, closed_by, why FROM ns.letters") == [
        {"action": "redrive", "closed_by": "ops", "why": "shard is back"}
    ]


def test_poison_and_invalid_letters_cannot_be_redriven_but_can_be_resolved(cluster):
    rejected = {1, 2, 3, 4}
    client = cluster.serve(numbers(failing(Reject("no"), rejected.__contains__)))
    run = client.trigger("numbers", 5)
    assert client.wait(run, timeout=60).status == "blocked"
    cluster.produce(cluster.names.results, b"garbage")
    [poison] = until(lambda: client.letters(letter_class="poison"))
    ids = [row["id"] for row in cluster.sql("SELECT id FROM ns.letters WHERE class = 'invalid' ORDER BY index")]

    with pytest.raises(Refused, match=r"client\.discard\(\d+\)"):
        client.redrive([poison.id])
    with pytest.raises(Refused, match=r"client\.resolve\(\d+, retry=True\)"):
        client.redrive(ids[:1])
    with pytest.raises(Refused, match="schema"):
        client.resolve(ids[:1], output="not a number")

    rejected.remove(1)
    client.resolve(ids[:1], retry=True)
    client.resolve(ids[1:2], input=200)
    client.resolve(ids[2:3], output=3000)
    client.discard([ids[3], poison.id])
    assert client.wait(run, timeout=60).status == "succeeded"
    assert client.output(run) == {"total": [3201, 1]}
    assert client.letters() == []


def test_the_redrive_policy_is_bounded_and_records_every_attempt(cluster):
    consumer = Consumer("patient", redrive=Redrive(limit=2, after="10ms"))
    client = cluster.serve(numbers(failing(OSError("x" * 900_000), lambda n: n == 0), consumer))
    run = client.trigger("numbers", 2)
    assert client.wait(run, timeout=60).status == "blocked"
    letters = cluster.sql("SELECT id, closed_by, redrives, length(record) AS size FROM ns.letters ORDER BY redrives")
    assert [(one["closed_by"], one["redrives"]) for one in letters] == [("policy", 0), ("policy", 1), (None, 2)]
    assert len({one["size"] for one in letters}) == 1, "records do not grow"
    with pytest.raises(Refused, match="2 redrives"):
        client.redrive([letters[-1]["id"]])


def test_a_run_blocks_early_when_nearly_everything_fails_and_goes_on_after_a_fix(cluster):
    broken = [True]
    client = cluster.serve(numbers(failing(KeyError("no key"), lambda n: broken[0]), concurrency=50))
    run = client.trigger("numbers", 3000)
    assert "stopped early" in client.wait(run, timeout=60).reason
    assert cluster.sql("SELECT count(*) FROM ns.letters")[0]["count"] <= 150

    broken[0] = False
    client.redrive(run_id=run)
    assert client.wait(run, timeout=60).status == "succeeded"
    assert client.output(run) == {"total": [sum(range(3000)), 0]}


def test_a_tolerated_item_comes_back_through_a_rerun_of_that_item(cluster):
    calls, broken = Counter(), {3, 4}

    def handler(number):
        calls[number] += 1
        return failing(OSError("down"), broken.__contains__)(number)

    client = cluster.serve(numbers(handler, tolerate="20%"))
    run = client.trigger("numbers", 10)
    assert client.wait(run, timeout=60).status == "succeeded"
    [letter, _] = cluster.sql("SELECT id, key FROM ns.letters ORDER BY index")
    with pytest.raises(Refused, match=r"client\.rerun\(.*, start='work', items=\["):
        client.redrive([letter["id"]])

    broken.clear()
    client.rerun(run, start="work", items=[letter["key"]])
    assert client.wait(run, timeout=60).status == "succeeded"
    assert client.output(run) == {"total": [45 - 4, 1]}
    assert calls == {n: 2 if n == 3 else 1 for n in range(10)}
    assert len(client.letters(run_id=run)) == 1


def test_on_error_fails_or_routes_the_run(cluster):
    fails = numbers(failing(OSError("down"), lambda n: n == 1), on_error="fail")
    routes = Workflow("routes", owner="team", respond_within="1h")

    @routes.task(retry=ONCE, on_error="apologise")
    def attempt() -> str:
        raise OSError("down")

    @routes.task()
    def apologise(ctx: Context) -> str:
        return ctx.error.partition("\n")[0]

    client = cluster.serve(fails, routes)
    view = client.wait(client.trigger(fails, 2), timeout=60)
    assert (view.status, view.reason) == ("failed", "'work' failed: OSError: down")
    assert client.run(routes) == {"apologise": "OSError: down"}
    assert client.letters(workflow="routes") == []


@pytest.mark.slow
def test_kafkas_own_tool_shows_dlq_lag_and_replays_a_consumer(cluster, kafka_tool):
    calls, broken = Counter(), {2, 5, 8}

    def handler(number):
        calls[number] += 1
        return failing(OSError("down"), broken.__contains__)(number)

    group, dlq = cluster.names.triage_group("numbers.work"), (cluster.names.dlq("numbers.work"), 0)

    def lag_once_at(offset):
        until(lambda: cluster.admin.committed(group, [dlq]) == {dlq: offset})
        table = consumer_groups(kafka_tool, cluster.settings, "--describe", "--group", group).split("\n")
        header, row = (line.split() for line in table if line.startswith(("GROUP", group)))
        return int(row[header.index("LAG")])

    client = cluster.serve(numbers(handler))
    run = client.trigger("numbers", 20)
    assert client.wait(run, timeout=60).status == "blocked"
    until(lambda: len(cluster.records(dlq[0])) == 3)
    assert lag_once_at(0) == 3
    broken.clear()
    client.redrive(run_id=run)
    assert client.wait(run, timeout=60).status == "succeeded"
    assert lag_once_at(3) == 0

    def state():
        return [
            cluster.sql(f"SELECT * FROM ns.{table} t ORDER BY t") for table in ("runs", "visits", "items", "letters")
        ]

    before, work_group = state(), cluster.names.group("numbers.work")
    calls.clear()
    client.pause_consumer("numbers.work")
    until(lambda: cluster.admin.member_count(work_group) == 0)
    reset = ["--reset-offsets", "--to-earliest", "--all-topics", "--execute", "--group", work_group]
    consumer_groups(kafka_tool, cluster.settings, *reset)
    client.resume_consumer("numbers.work")
    until(lambda: cluster.sql("SELECT 1 AS ok FROM ns.node_stats WHERE minute = 0 AND repeats = 20"))
    assert calls == dict.fromkeys(range(20), 1)
    assert state() == before
    assert len(cluster.records(dlq[0])) == 3


def test_closed_letters_expire_from_their_topic_and_open_ones_stay(cluster):
    client, dlq = cluster.orchestrator() and cluster.client, (cluster.names.dlq("orchestrator"), 0)
    for _ in range(3):
        cluster.produce(cluster.names.results, b"garbage", partition=0)
    until(lambda: len(cluster.sql("SELECT id FROM ns.letters WHERE dlq_offset IS NOT NULL")) == 3)
    client.discard([row["id"] for row in cluster.sql("SELECT id FROM ns.letters WHERE dlq_offset <> 1")])

    groups = TriageGroups(cluster.admin, cluster.names)
    cluster.database.patiently(lambda session: groups.update(session, verify=True))
    groups.trim(retention=3600)
    assert cluster.admin.first_offsets([dlq]) == {dlq: 0}
    groups.trim(retention=0)
    assert cluster.admin.first_offsets([dlq]) == {dlq: 1}
