"""The real `kcat` as a client of the production services."""

import json
import shutil
import subprocess

from harness import until

from fanfold.local import programs

APP = """
from pathlib import Path
from fanfold import Workflow

flow = Workflow("greet", input=str, owner="team", respond_within="1h")

@flow.task()
def greet(input: str) -> str:
    with Path("calls").open("a", encoding="utf-8") as calls:
        print(input, file=calls)
    return f"Hello, {input}"
"""


def test_a_json_trigger_starts_one_run_however_often_it_is_sent(cluster, tmp_path):
    kcat = shutil.which("kcat") or programs.from_conda_forge("kafkacat", 1, print) / "bin/kcat"
    exports = cluster.cli("local", "env").stdout

    def trigger(run_id, name):
        line = json.dumps({"workflow": "greet", "run_id": run_id, "input": name}, ensure_ascii=False)
        # One partition keeps them in order, so a later trigger's outcome shows that the earlier ones were read.
        script = f'{exports}\n"$0" -P -b "$FANFOLD_KAFKA" -t {cluster.names.triggers} -p 0'
        subprocess.run(["sh", "-c", script, kcat], input=f"{line}\n".encode(), check=True, timeout=60)

    client = cluster.client
    (tmp_path / "app.py").write_text(APP)
    cluster.spawn("orchestrator")
    cluster.spawn("worker", "app.py")
    until(lambda: cluster.sql("SELECT 1 FROM ns.workflows"))

    trigger("first", "Zoë")
    until(client.runs)
    assert client.wait("first", timeout=60).status == "succeeded"
    assert client.output("first") == {"greet": "Hello, Zoë"}

    trigger("first", "Zoë")
    trigger("first", "someone else")
    (refused,) = until(client.letters)
    assert (refused.consumer, refused.reason, refused.run_id) == ("orchestrator", "refused", "first")
    assert b"someone else" in cluster.sql("SELECT record FROM ns.letters")[0]["record"]
    assert [(run.id, run.status, run.generation) for run in client.runs()] == [("first", "succeeded", 1)]
    assert (tmp_path / "calls").read_text("utf-8") == "Zoë\n"
