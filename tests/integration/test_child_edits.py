"""Child runs after their parent's code, or their own input, has changed."""

import pytest
from harness import until
from version_flows import OWNED, version_of

from fanfold import END, Consumer, Outputs, Refused, Reject, Workflow, effect


def invoices(child_name, percent, booked):
    @effect(keep="It is in the books")
    def book(net: int) -> None:
        booked.append(net)

    child, flow = Workflow(child_name, input=int, **OWNED), Workflow("invoices", input=list[int], **OWNED)

    @child.task(effects=[book], consumer=Consumer("taxes", **OWNED))
    def gross(input: int) -> int:
        book(input)
        return input * (100 + percent) // 100

    flow.fanout("each", over="input", run=child)

    @flow.task()
    def total(each: Outputs[dict]) -> int:
        return sum(one["gross"] for one in each)

    return flow


def test_a_child_runs_the_workflow_that_its_parent_now_names(cluster):
    booked, client = [], cluster.client
    cluster.orchestrator()
    worker = cluster.worker(old := invoices("standard_rate", 19, booked))
    for run_id in ("whole", "moved"):
        assert client.run("invoices", [100], run_id=run_id, timeout=60) == {"total": 119}
    worker.stop()
    cluster.worker(invoices("reduced_rate", 7, booked))

    shadow = client.rerun("whole", shadow=True)
    client.wait("whole", generation=shadow, timeout=60)
    assert client.output("whole", generation=shadow) == {"total": 107}
    assert [each.workflow for each in client.runs(parent="whole")] == ["standard_rate"]
    for run_id, options in [("whole", {}), ("moved", {"version": version_of(old)})]:
        client.wait(run_id, generation=client.rerun(run_id, **options), timeout=60)
        assert client.output(run_id) == {"total": 107}
        assert [each.workflow for each in client.runs(parent=run_id)] == ["reduced_rate"]
    assert booked == [100, 100]


@pytest.mark.parametrize("as_child", [False, True])
def test_an_item_that_was_approved_cannot_be_changed_behind_the_wait(cluster, as_child):
    def pay(input: dict) -> int:
        raise Reject("no such account")

    flow, child = Workflow("payments", input=list[dict], **OWNED), Workflow("payment", input=dict, **OWNED)
    child.task()(pay)
    flow.wait("review", show="input", edges={"approve": "each", "reject": END})
    if as_child:
        flow.fanout("each", over="input", key="id", run=child)
    else:
        flow.fanout(name="each", over="input", key="id")(lambda item: pay(item))
    client = cluster.serve(flow)
    client.wait(client.trigger(flow, [{"id": "a", "amount": 5}], run_id="r"), until="waiting", timeout=60)
    client.signal("r", "review", "approve")
    [letter] = until(client.letters)
    with pytest.raises(Refused) as raised:
        if as_child:
            client.rerun("r/each/a", set={"amount": 5000})
        else:
            client.resolve(letter.id, input={"id": "a", "amount": 5000})
    assert raised.value.cause.code == "item_was_approved"
    assert [each.id for each in client.letters()] == [letter.id]
