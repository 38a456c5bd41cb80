"""What `diff` and `replay` say of the awkward cases, and what a run says while its model calls are held back."""

import pytest
from confluent_kafka import TopicPartition
from harness import until
from model_server import ModelServer, Reply
from openai import AsyncOpenAI

from fanfold import END, Consumer, Context, Outputs, Quota, Refused, Workflow, effect, http_client


def workflow(input):
    return Workflow("again", input=input, owner="team", respond_within="1h")


def rerun(client, run_id, **options):
    assert client.wait(run_id, generation=client.rerun(run_id, **options), timeout=60).status == "succeeded"
    return client.diff(run_id)


def rows(diff):
    return [(change.node, change.key, change.kind) for change in diff.changes]


def test_what_a_shadow_cannot_reach_is_not_evaluated(cluster):
    flow, written, price = workflow(list[dict[str, str]]), [], {"a": 1, "b": 2}

    @effect(keep="a test")
    def write(amount: int) -> None:
        written.append(amount)

    @flow.fanout(over="input", key="id", effects=[write])
    def save(item: dict[str, str]) -> int:
        write(price[item["id"]])
        return price[item["id"]]

    @flow.task()
    def total(save: Outputs[int]) -> int:
        return sum(save)

    client = cluster.serve(flow)
    client.run(flow, [{"id": "a"}, {"id": "b"}], run_id="r", timeout=60)
    price["b"] = 20
    diff = rerun(client, "r", shadow=True)
    assert rows(diff) == [("save", "b", "not_evaluated"), ("total", "", "not_evaluated")]
    assert (diff.same, diff.changed, diff.removed, diff.not_evaluated, sorted(written)) == (1, 0, 0, 2, [1, 2])
    assert "save b: not evaluated (succeeded -> unevaluated)" in cluster.cli("diff", "r").stdout


def test_every_lap_of_a_loop_is_compared(cluster):
    flow = workflow(dict[str, list[str]])

    @flow.task(max_visits=5)
    def draft(input: dict[str, list[str]], ctx: Context) -> str:
        return input["drafts"][ctx.visit - 1]

    @flow.decision(edges={"again": draft, "good": END})
    def judge(draft: str) -> str:
        return "good" if draft == "final" else "again"

    client, opening = cluster.serve(flow), "Dear reader, " * 10
    client.run(flow, {"drafts": ["one", f"{opening}two", "final"]}, run_id="r", timeout=60)
    assert rows(rerun(client, "r", set={"drafts.1": f"{opening}TWO"}, shadow=True)) == [("draft", "#2", "changed")]
    assert 'reader, two" -> ...' in cluster.cli("diff", "r").stdout.partition("draft #2: changed")[2]
    assert sorted(rows(rerun(client, "r", set={"drafts.1": "final"}, shadow=True))) == [
        ("draft", "#2", "changed"),
        ("draft", "#3", "removed"),
        ("judge", "#2", "changed"),
        ("judge", "#3", "removed"),
    ]


def test_a_replay_reports_expired_records_and_diff_shows_where_it_differs(cluster):
    flow, calls, names = workflow(list[dict[str, int]]), [], dict(enumerate("abcd"))

    @flow.fanout(over="input", key="id", consumer=Consumer("namers", partitions=1))
    def name(item: dict[str, int]) -> str:
        calls.append(item["id"])
        return names[item["id"]]

    client = cluster.serve(flow)
    client.run(flow, [{"id": number} for number in names], run_id="r", timeout=60)
    with pytest.raises(Refused, match="nothing to compare"):
        client.diff("r")
    until(lambda: client.replay("namers", "earliest", dry_run=True).records == 4)

    for deletion in cluster.admin.client.delete_records([TopicPartition(cluster.names.work("namers"), 0, 1)]).values():
        deletion.result()
    said = cluster.cli("replay", "namers", "--to", "earliest", "--dry-run").stdout
    assert "3 records would be read again. Up to 1 earlier record had expired" in said
    assert [client.replay("namers", to, dry_run=True).expired for to in ("1h", 1, 2)] == [1, 0, 0]

    names.update({0: "A", 2: "C"})
    report = client.replay("namers", "earliest")
    assert (report.records, report.expired) == (3, 1)
    until(lambda: cluster.sql("SELECT sum(repeats) AS n FROM ns.node_stats WHERE minute = 0") == [{"n": 3}])
    assert sorted(calls[4:]) == [1, 2, 3]
    diff = client.diff("r")
    assert [(one.key, one.kind, one.before, one.after) for one in diff.changes] == [("2", "replay_differs", "c", "C")]
    assert (diff.replay_differs, diff.changed, client.output("r")) == (1, 0, {"name": list("abcd")})
    assert 'name 2: replay differs\n  "c" -> "C"' in cluster.cli("diff", "r").stdout


def test_a_run_says_when_a_provider_or_a_quota_holds_back_its_calls(cluster):
    server, flow = cluster.enter_context(ModelServer()), workflow(list[str])
    server.answer = lambda request: Reply(status=429, error={"message": "Slow down"}, headers={"retry-after": 600})
    server.script.append(Reply())
    paced = Workflow("paced", input=list[str], owner="team", respond_within="1h")

    def asker(quota):
        llm = AsyncOpenAI(base_url=server.url, api_key="any", http_client=http_client(quota))

        async def ask(text: str) -> None:
            await llm.chat.completions.create(model="m", messages=[{"role": "user", "content": text}])

        return ask

    flow.fanout(over="input")(asker(None))
    paced.fanout(over="input")(asker(Quota("tight", requests_per_minute=0.1)))
    client = cluster.serve(flow, paced)

    client.wait(client.trigger(paced, ["a", "b"], run_id="paced"), until=("running",), timeout=60)
    until(lambda: "ask: model calls of the consumer paced.ask wait for the quota 'tight'." in client.get("paced").why)
    client.wait(client.trigger(flow, ["a"], run_id="refused"), until=("running",), timeout=60)
    why = until(lambda: "Slow down" in (why := client.get("refused").why) and why)
    assert why.startswith("ask: the consumer again.ask holds back its model calls for another ")
    assert ("429" in why, "quota" in why, "429" in client.get("paced").why) == (True, False, False)
    for run_id in ("paced", "refused"):
        client.cancel(run_id)
