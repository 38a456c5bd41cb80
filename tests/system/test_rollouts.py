"""Versions between real processes: a trial beside a deployment, and an app whose files change under its worker."""

import json

import pytest
from harness import until

APP = """
from fanfold import Workflow
from pydantic import BaseModel

class Word(BaseModel):
    {field}: str = ""

flow = Workflow("words", owner="team", respond_within="1h", retain={retain!r})

@flow.task(isolate={isolate!r})
def say() -> Word:
    return Word({field}={word!r})
"""


def write_app(cluster, name, word, field="text", retain=None, isolate=None):
    (cluster.folder / name).write_text(APP.format(field=field, word=word, retain=retain, isolate=isolate))
    cluster.env["PYTHONDONTWRITEBYTECODE"] = "1"


def test_the_run_command_beside_a_deployment_uses_its_own_code_and_deploys_nothing(cluster):
    write_app(cluster, "deployed.py", "deployed")
    write_app(cluster, "draft.py", "draft", retain="1s")
    cluster.spawn("worker", "deployed.py")
    until(lambda: cluster.sql("SELECT 1 FROM ns.live_workers WHERE serving #> '{words,partitions}' <> '[]'"))
    before = cluster.sql("SELECT * FROM ns.workflows")
    laptop = cluster.env | {"FANFOLD_HOME": str(cluster.folder / "home")}  # whose local servers these are not
    done = cluster.cli("run", "draft.py", "--id", "trial", env=laptop)
    assert json.loads(done.stdout) == {"say": {"text": "draft"}}, done.stderr
    assert cluster.sql("SELECT * FROM ns.workflows") == before
    assert [(each.current, each.deployed_at is None) for each in cluster.client.versions("words")] == [
        (False, True),
        (True, False),
    ]


@pytest.mark.slow
def test_an_isolated_process_that_loads_another_contract_runs_nothing_and_its_worker_restarts(cluster):
    client = cluster.client
    write_app(cluster, "app.py", "old", isolate="process")
    cluster.orchestrator()
    cluster.spawn("worker", "app.py")
    until(lambda: cluster.sql("SELECT 1 FROM ns.live_workers"))
    write_app(cluster, "app.py", "new", field="word", isolate="process")
    client.wait(client.trigger("words", run_id="old"), until="running", timeout=60)
    until(lambda: "text is removed" in client.get("old").why)
    assert client.run("words", timeout=60) == {"say": {"word": "new"}}
    assert (client.get("old").status, cluster.sql("SELECT * FROM ns.attempts")) == ("running", [])
