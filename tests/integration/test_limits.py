"""A run takes values up to each limit, and a value past one fails alone."""

from typing import Any

import confluent_kafka
import pytest
from harness import kafka_config, until
from test_values import nested, workflow

from fanfold import Consumer, Refused, Retry
from fanfold_schemas import limits
from fanfold_schemas.errors import FanfoldError

flow = workflow("limited", input=list[Any])


@flow.fanout(over="input", consumer=Consumer("each"), tolerate="100%", retry=Retry(attempts=1))
def each(value: Any) -> Any:
    return "x" * limits.VALUE_BYTES if value == "swell" else value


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
    config = {**kafka_config(cluster.settings), "compression.type": "zstd", "message.max.bytes": 10**9}
    producer = confluent_kafka.Producer(config)
    for topic in (cluster.names.triggers, cluster.names.work("each")):
        producer.produce(topic, bytes(limits.VALUE_BYTES + 1))
    assert producer.flush(60) == 0
    until(lambda: len(cluster.sql("SELECT id FROM ns.letters WHERE class = 'poison' AND dlq_offset >= 0")) == 2)
    assert client.run(flow, [1], timeout=60) == {"each": [1]}
