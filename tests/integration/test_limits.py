"""Up to each limit a value is taken. Past it the refusal is clear, and needs little memory and time."""

import itertools
import os
import resource
import subprocess
import sys
from pathlib import Path
from typing import Any

import confluent_kafka
import pytest
from harness import until
from test_values import nested, workflow

from fanfold import Consumer, Refused, Retry
from fanfold.workflow.loader import app_of
from fanfold_schemas import limits, values
from fanfold_schemas.commands import build, decode_plain
from fanfold_schemas.envelopes import RESULT, Undecodable
from fanfold_schemas.errors import FanfoldError
from fanfold_schemas.keys import field_key
from fanfold_schemas.validation import Check

MEMORY, CPU_SECONDS = 1 << 30, 30

flow = workflow("limited", input=list[Any])


@flow.fanout(over="input", consumer=Consumer("each"), tolerate="100%", retry=Retry(attempts=1))
def each(value: Any) -> Any:
    return "x" * limits.VALUE_BYTES if value == "swell" else value


class Blobs:
    """Keeps nothing, and has a megabyte under every name."""

    def put(self, blob):
        pass

    def get(self, run_id, blob_id, part):
        return values.Blob(run_id, blob_id, part, b'"%b"' % (b"x" * 2**20))


def check(value):
    return Check(app_of(flow).graphs["limited"], "input")(Blobs(), value)


def refuse_all():
    terabyte = values.array_of([values.refer(blob="", run="")] * 2**20)
    nothing = RESULT.encode({"worker": "", "started_at": 0, "seconds": 0, "replay": False, "outcomes": []})
    for attempt, words in [
        (lambda: values.stow(Blobs(), "run", bytes(limits.VALUE_BYTES + 1)), "limit of 128 MB"),
        (lambda: values.stow_list(Blobs(), "run", [b"1", bytes(limits.VALUE_BYTES + 1)]), "limit of 128 MB"),
        (lambda: check(bytes(limits.VALUE_BYTES + 1)), "limit of 128 MB"),
        (lambda: check(terabyte), "limit of 128 MB"),
        (lambda: check(values.refer(chunks="", run="", parts=2**62, count=1, digest="")), "limit of 128 MB"),
        (lambda: check(b"[%b0]" % (b"0," * limits.WHOLE_LIST_ITEMS)), "2,000,000 items"),
        (lambda: check(b"[" * 50_000_000), "over 100 levels"),
        (lambda: check(b"[%b]" % (b"9" * 50_000_000)), "out of range"),
        (lambda: decode_plain(b'{"input":' * 100_000, "trigger", "", "run"), "recursion limit"),
        (lambda: RESULT.decode(nothing[:-1] + b"\xfe" * 8 + b"\1"), "damaged"),
        (lambda: build("trigger", workflow="w", run_id="r" * 50_000_000), "1 to 200 characters"),
        (lambda: build("trigger", workflow="w", run_id="r", labels=dict.fromkeys(map(str, range(33)), "")), "32"),
        (lambda: field_key({"id": "k" * 50_000_000}, "id"), "256 characters"),
    ]:
        with pytest.raises((Refused, Undecodable), match=words) as raised:
            attempt()
        assert len(str(raised.value)) < 500


def test_refusals_stay_under_a_cap_on_memory_and_time():
    helpers = {"PYTHONPATH": str(Path(__file__).parents[1])}
    capped = subprocess.run([sys.executable, __file__], capture_output=True, text=True, env=os.environ | helpers)
    assert (capped.returncode, capped.stdout) == (0, "all refused\n"), capped.stderr


def test_an_endless_list_is_stopped_at_the_limit(monkeypatch):
    monkeypatch.setattr(limits, "ITEMS", 5000)
    assert values.reference(values.stow_list(Blobs(), "run", [b"0"] * 5000, inline_bytes=0))["count"] == 5000
    with pytest.raises(Refused, match="5,000 items"):
        values.stow_list(Blobs(), "run", itertools.repeat(b"0"))


def test_nesting_is_counted_exactly_and_the_padding_hides_no_damage():
    brackets = b'"%b"' % (b"[" * 300)
    for core in (b"0", brackets):
        assert check(b"[" * limits.NESTING + core + b"]" * limits.NESTING)
        with pytest.raises(Refused, match="over 100 levels"):
            check(b"[" * (limits.NESTING + 1) + core + b"]" * (limits.NESTING + 1))
    for damaged in (b"[%b]],[[1]", b"[%b],[1]", b"[%b],", b"[%b]]", b"[[%b]"):
        with pytest.raises(Refused, match="cannot be read as JSON"):
            check(damaged % brackets)


def test_a_run_at_the_limits_succeeds_and_what_is_past_them_fails_alone(cluster):
    keyed = workflow("keyed", input=list[dict])

    @keyed.fanout(over="input", key="id")
    def length(item: dict) -> int:
        return len(item["id"])

    client = cluster.serve(flow, keyed)
    longest, deepest = "".join(chr(0x1F300 + 3 * n) for n in range(limits.KEY_CHARS)), nested(limits.NESTING - 1)
    run_id, labels = longest[: limits.RUN_ID_CHARS], {f"{n:02}" * 500: longest for n in range(32)}
    assert client.run(keyed, [{"id": longest}], run_id=run_id, labels=labels, timeout=60) == {"length": [256]}
    with pytest.raises(Refused, match="256 characters"):
        client.trigger(keyed, [{"id": longest + "!"}])
    with pytest.raises(FanfoldError, match="200 characters"):
        client.trigger(keyed, [], run_id=run_id + "!")

    assert client.run(flow, [deepest, "swell", 1], timeout=60) == {"each": [deepest, 1]}
    (letter,) = client.letters()
    assert letter.letter_class == "invalid" and "limit of 128 MB" in letter.error


def test_a_record_that_unpacks_past_the_record_limit_is_a_letter(cluster):
    client = cluster.serve(flow)
    config = {"bootstrap.servers": cluster.settings.kafka, "compression.type": "zstd", "message.max.bytes": 10**9}
    producer = confluent_kafka.Producer(config)
    for topic in (cluster.names.triggers, cluster.names.work("each")):
        producer.produce(topic, bytes(limits.VALUE_BYTES + 1))
    assert producer.flush(60) == 0
    until(lambda: len(cluster.sql("SELECT id FROM ns.letters WHERE class = 'poison' AND dlq_offset >= 0")) == 2)
    assert client.run(flow, [1], timeout=60) == {"each": [1]}


def test_the_manual_states_the_limits():
    manual = (Path(__file__).parents[2] / "docs/reference/limits.md").read_text()
    counts = limits.NESTING, limits.ITEMS, limits.BATCH, limits.RUN_ID_CHARS, limits.KEY_CHARS, limits.ERROR_CHARS
    counts += (limits.WHOLE_LIST_ITEMS, limits.EARLY_SIGNALS)
    stated = [
        *(f"| {count:,} " for count in counts),
        f"{limits.VALUE_BYTES >> 20} MB",
        f"{limits.INLINE_BYTES >> 10} KB",
    ]
    assert [figure for figure in stated if figure not in manual] == []


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY, MEMORY))
    resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS))
    refuse_all()
    print("all refused")
