"""Edits to an effect's identity, on Postgres: those whose queries differ, all in one deploy."""

import pytest
from effect_edits import ANN_AND_BO, PASSING, STOPPING, WORLD, flow_of
from harness import Cluster, namespace_on, until

from fanfold.cli.versions import write_deploy

MAILED = ["mail ann", "mail bo"]
WITH_CY = {"names": ["cy", *ANN_AND_BO]}
OUTLOOKS = {
    "effect renamed": "unlisted",
    "node renamed": "unlisted",
    "moved into children": "unlisted",
    "fan-out made a batch": "compared",
    "key of a batch's call changed": "compared",
    "fields reordered": "rekeyed",
    "default changed": "rekeyed",
    "key added to children": "rekeyed",
    "field gained in a flattened chain": "rekeyed",
}
UNASKED = ["effect renamed, with name=", "node of children renamed, with formerly=", "handler in a chain edited"]
EDITS = {name: (f"app{number}", (STOPPING | PASSING)[name]) for number, name in enumerate([*OUTLOOKS, *UNASKED])}
DRIFTING = ["default changed", "key added to children"]


@pytest.fixture(scope="module")
def cluster(servers, tmp_path_factory):
    """Each app has had one run, which has the app's name, and has then been edited."""

    def flows(edited):
        return [
            flow_of(app, [*edit.start, *edit.edits * edited], name in DRIFTING) for name, (app, edit) in EDITS.items()
        ]

    with (
        namespace_on(servers, partitions=1, worker_timeout=20) as settings,
        Cluster(settings, tmp_path_factory.mktemp("identity")) as cluster,
    ):
        cluster.orchestrator()
        first = cluster.worker(*flows(edited=False))
        for run in [cluster.client.trigger(app, {"names": ANN_AND_BO}, run_id=app) for app, _ in EDITS.values()]:
            assert cluster.client.wait(run, timeout=60).status == "succeeded"
        first.stop()
        cluster.foreseen = cluster.client.deploy(flows(edited=True), dry_run=True)
        cluster.worker(*flows(edited=True))
        yield cluster
    WORLD.clear()


def seeds(cluster, run):
    return {row["seed"] for row in cluster.sql("SELECT seed FROM ns.effects WHERE %s IN (run_id, root)", run)}


def test_a_deploys_dry_run_counts_the_effects_that_lose_their_identity(cluster, capsys):
    found = {
        each.workflow: [(it.name, it.count, it.outlook) for it in each.effects] for each in cluster.foreseen.workflows
    }
    expected = {EDITS[name][0]: [("mail", 2, outlook)] for name, outlook in OUTLOOKS.items() if outlook != "compared"}
    assert {workflow: effects for workflow, effects in found.items() if effects} == expected
    write_deploy(cluster.foreseen)
    assert "effect mail of node send: 2 made. The code no longer lists them here." in capsys.readouterr().out

    app, edit = EDITS["node renamed"]
    later = cluster.client.deploy(
        flow_of(app, [*edit.edits, ("def load", "def read"), ("=load", "=read")]), dry_run=True
    )
    assert [each.effects for each in later.workflows] == [[]]


@pytest.mark.parametrize("name", OUTLOOKS)
def test_a_dry_run_warns_and_the_rerun_stops_until_it_is_told_that_the_effects_are_the_same(cluster, name):
    client, (run, _) = cluster.client, EDITS[name]
    assert [(each.name, each.count, each.outlook) for each in client.plan_rerun(run).effects] == [
        ("mail", 2, OUTLOOKS[name])
    ]
    before = seeds(cluster, run)
    view = client.wait(run, generation=client.rerun(run), timeout=60)
    assert (view.status, sorted(WORLD[run])) == ("blocked", MAILED)
    assert f"fanfold resume {run} --same-effects" in view.next_commands

    client.resume(run, identity="same", effects="keep" if name in DRIFTING else None)
    assert (view := client.wait(run, timeout=60)).status == "succeeded", view.why
    assert (sorted(WORLD[run]), seeds(cluster, run)) == (MAILED, before)


@pytest.mark.parametrize("name", UNASKED)
def test_only_the_new_items_effect_is_made(cluster, name):
    client, (run, _) = cluster.client, EDITS[name]
    assert [each.outlook for each in client.plan_rerun(run).effects] == ["compared"]
    assert (view := client.wait(run, generation=client.rerun(run, set=WITH_CY), timeout=60)).status == "succeeded", (
        view.why
    )
    assert sorted(WORLD[run]) == [*MAILED, "mail cy"]


def test_the_command_shows_what_is_at_stake_and_a_replay_makes_no_effect_under_a_new_key(cluster):
    edit = STOPPING["key added to the call"]
    own = [('"senders"', '"replayed"')]
    first = cluster.worker(flow_of("replayed", own))
    cluster.client.run("replayed", {"names": ANN_AND_BO}, run_id="replayed", timeout=60)
    first.stop()
    cluster.worker(flow_of("replayed", [*own, *edit.edits]))
    cluster.client.replay("replayed", "earliest")
    stopped = "SELECT 1 FROM ns.node_stats WHERE workflow = 'replayed' AND minute = 0 AND replay_stopped = 2"
    until(lambda: cluster.sql(stopped))
    assert sorted(WORLD["replayed"]) == MAILED
    assert "They are not made again." in cluster.cli("rerun", "replayed", "--dry-run", "--same-effects").stdout
