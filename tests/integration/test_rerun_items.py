"""A rerun of single items is refused when it could change nothing."""

import pytest
from harness import until

from fanfold import Refused, Workflow

child = Workflow("asked", input=dict)
child.wait("answer", payload=str)

flow = Workflow("asking", input=list[dict], owner="tests", respond_within="1h")
flow.fanout("each", over="input", key="id", run=child)


@flow.fanout(over="each")
def shout(output: dict) -> str:
    return output["answer"].upper()


def test_an_unknown_key_or_an_output_that_was_passed_on_is_refused(cluster):
    client = cluster.serve(flow)
    client.trigger(flow, [{"id": "a"}, {"id": "b"}], run_id="r")
    client.wait("r", until="waiting", timeout=60)
    client.signal("r/each/a", "answer", "yes")
    until(lambda: cluster.sql("SELECT 1 FROM ns.visits WHERE node = 'shout' AND succeeded = 1"))
    with pytest.raises(Refused, match="already taken the output of 'a'"):
        client.rerun("r", start="each", items=["a"])

    client.signal("r/each/b", "answer", "no")
    client.wait("r", timeout=60)
    with pytest.raises(Refused, match="'shout' has no item 'c'"):
        client.rerun("r", start="shout", items=["a", "c"])
    assert client.rerun("r", start="shout", items=["a"]) == 2
