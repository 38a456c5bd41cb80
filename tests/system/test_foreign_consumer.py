"""docs/how-to/use-another-language.md, followed by a process that has only Kafka's address and the .avsc files."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from harness import kafka_config, until

from fanfold import Consumer, Outputs, Workflow
from fanfold_schemas.envelopes import RESULT

ROOT = Path(__file__).parents[2]
PROGRAM = ROOT / "tests/apps/foreign_consumer.py"
SCHEMAS = ROOT / "schemas/fanfold_schemas/avro"
WITHOUT_FANFOLD = """
import runpy, sys

class Barrier:
    def find_spec(self, name, *_):
        assert not name.startswith(("fanfold", "psycopg")), name

sys.meta_path.insert(0, Barrier())
runpy.run_path(sys.argv.pop(1))
"""

counters = Consumer("counters", external=True, partitions=1, owner="go-team", respond_within="1h")
words = Workflow("words", input=list[str], owner="team", respond_within="1h")
repeats = Workflow("repeats", input=list[int], owner="team", respond_within="1h")
sums = Workflow("sums", input=int, owner="team", respond_within="1h")


@words.fanout(over="input", consumer=counters)
def count(text: str) -> int: ...


@repeats.fanout(over="input", consumer=counters, tolerate=1)
def repeat(times: int) -> str: ...


@repeats.task()
def lengths(repeat: Outputs[str]) -> list[int]:
    return [len(text) for text in repeat]


@sums.task()
def numbers(input: int) -> list[int]:
    return [1] * input


@sums.task(consumer=counters)
def total(numbers: list[int]) -> int: ...


@pytest.fixture
def start(cluster):
    def start(*hang_at):
        arguments = PROGRAM, json.dumps(kafka_config(cluster.settings)), cluster.settings.namespace, SCHEMAS, *hang_at
        command = [sys.executable, "-c", WITHOUT_FANFOLD, *arguments]
        process = subprocess.Popen(command, env={}, stdout=subprocess.PIPE, text=True, start_new_session=True)
        cluster.enter_context(process.stdout)
        cluster.callback(cluster.kill, process)
        return process

    cluster.serve(words, repeats, sums)
    return start


def test_a_kill_before_the_commit_loses_nothing_and_applies_nothing_twice(cluster, start):
    client = cluster.client
    run = client.trigger(words, ["one", "und zwölf", "a b c"])
    for point, results in (("worked", 0), ("produced", 1)):
        process = start(point)
        assert process.stdout.readline() == f"{point}\n"
        cluster.kill(process)
        assert sum(RESULT.holds(record.value()) for record in cluster.records(cluster.names.results)) == results
    start()
    assert client.wait(run, timeout=60).status == "succeeded"
    assert client.output(run) == {"count": [1, 2, 3]}
    assert [item.attempt for item in client.items(run, "count")] == [1, 1, 1]
    assert cluster.sql("SELECT sum(repeats) AS n FROM ns.node_stats WHERE minute = 0") == [{"n": 1}]
    assert client.letters() == []


def test_it_reports_records_that_it_cannot_use_and_goes_on(cluster, start):
    client, topic = cluster.client, cluster.names.work("counters")
    start()
    assert client.run(words, ["a b"], timeout=60) == {"count": [2]}
    (work,) = cluster.records(topic)
    for record in (b"garbage", work.value()[:-3], b"x" * 990_000, work.value()):
        cluster.produce(topic, record)
    assert client.run(words, ["a b c"], timeout=60) == {"count": [3]}

    until(lambda: len(client.letters()) == 4)
    letters = cluster.sql("SELECT consumer, class, reason, origin, record FROM ns.letters ORDER BY origin")
    assert [tuple(letter.values()) for letter in letters] == [
        ("counters", "poison", "undecodable", f"{topic}:0:1", b"garbage"),
        ("counters", "poison", "undecodable", f"{topic}:0:2", work.value()[:-3]),
        ("counters", "poison", "undecodable", f"{topic}:0:3", b""),
        ("counters", "invalid", "missing_ids", f"{topic}:0:4", work.value()),
    ]


def test_a_large_value_arrives_whole_or_is_a_dead_letter(cluster, start):
    client = cluster.client
    start()

    def refusal(flow, value):
        run = client.trigger(flow, value)
        assert client.wait(run, timeout=60).status == "blocked"
        (letter,) = client.letters(run_id=run)
        return letter.letter_class, "too large to reach" in letter.error

    assert client.run(words, ["w " * 130_000], timeout=60) == {"count": [130_000]}
    assert refusal(words, ["w " * 132_000]) == ("invalid", True)
    assert client.run(sums, 1000, timeout=60) == {"total": 1000}
    assert refusal(sums, 1001) == ("invalid", True)

    assert client.run(repeats, [900_000, 1_100_000], run_id="out", timeout=60) == {"lengths": [900_000]}
    assert [letter.error for letter in client.letters(run_id="out")] == ["The output is too large for Kafka."]
