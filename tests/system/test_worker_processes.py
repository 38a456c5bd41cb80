"""Isolation, the supervisor, the local stack and the health check, with real processes."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from harness import until

from fanfold import FanfoldError
from fanfold.services.stack import ServiceStack
from fanfold.workflow.loader import load_workflow
from fanfold_orchestrator.core.rules import work

APP = Path(__file__).parents[1] / "apps" / "worker_processes.py"


def alive(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True).stdout.strip()
    return state[:1] not in ("", "Z")


def live_workers(cluster):
    return [row["pid"] for row in cluster.sql("SELECT pid FROM ns.live_workers")]


def test_an_isolated_crash_or_timeout_ends_that_call_alone(cluster, tmp_path):
    flow = load_workflow(f"{APP}:apart")
    orders = ["exit", "segfault", "fork and exit", str(tmp_path / "pid"), *["fine"] * 20]
    pids = cluster.serve(flow).run(flow, orders, timeout=90)["act"]
    assert len(pids) == 20
    assert len(set(pids)) <= 2
    assert os.getpid() not in pids
    errors = [row["error"] for row in cluster.sql("SELECT error FROM ns.letters ORDER BY index")]
    assert [error.partition(":")[0] for error in errors] == ["Crash", "Crash", "Crash", "Timeout"]
    assert "status 3" in errors[0]
    assert "signal 11" in errors[1]
    until(lambda: not alive((tmp_path / "pid").read_text()))


@pytest.mark.slow
def test_an_item_that_kills_its_worker_is_the_only_one_to_fail(cluster):
    cluster.orchestrator()
    supervisor = cluster.spawn("worker", f"{APP}:fatal")
    until(lambda: live_workers(cluster))
    numbers = [*range(500), -1, *range(500, 999)]
    assert cluster.client.run("fatal", numbers, timeout=120) == {"total": sum(range(999))}
    assert cluster.sql("SELECT class, reason FROM ns.letters WHERE closed_at IS NULL") == [
        {"class": "exhausted", "reason": "crash"}
    ]
    supervisor.terminate()
    assert supervisor.wait(30) == 0
    assert live_workers(cluster) == []


def test_after_a_kill_only_the_unfinished_step_runs_again(cluster, tmp_path):
    cluster.orchestrator()
    supervisor = cluster.spawn("worker", f"{APP}:held")
    [pid] = until(lambda: live_workers(cluster))
    paths = [tmp_path / name for name in ("slow", *map(str, range(10)))]
    run_id = cluster.client.trigger("held", list(map(str, paths)))
    group, places = cluster.names.group("held.note"), cluster.admin.places([cluster.names.work("held.note")])
    until(lambda: cluster.sql("SELECT 1 FROM ns.visits WHERE succeeded = 10"))
    until(lambda: sum(cluster.admin.committed(group, places).values()) == 11)
    os.kill(pid, signal.SIGKILL)
    assert cluster.client.wait(run_id, timeout=60).status == "succeeded"
    assert [len(path.read_text().split()) for path in paths] == [2, *[1] * 10]
    only_login = f"FANFOLD_DATABASE_URL={cluster.settings.worker_database_url.get_secret_value()}"
    assert cluster.client.output(run_id, "note")[0] == [only_login]

    [pid] = live_workers(cluster)
    supervisor.kill()
    until(lambda: not alive(pid))


def test_a_worker_that_cannot_start_ends_the_command(cluster):
    done = cluster.cli("worker", APP, "nobody")
    assert done.returncode != 0
    assert "'nobody' is not in this app" in " ".join(done.stderr.split())


@pytest.mark.slow
def test_the_stack_serves_restarts_and_keeps_stdout_clean(cluster, tmp_path, capfd):
    app = tmp_path / "app.py"
    source = "from fanfold import Workflow\nflow = Workflow('mine')\n@flow.task\ndef say() -> int:\n    print('hi')\n"
    app.write_text(f"{source}    return 1\n")
    with ServiceStack(str(app), cluster.settings.model_copy(update={"owner": None})) as stack:
        assert cluster.client.run("mine", timeout=60) == {"say": 1}
        app.write_text("def broken(")
        with pytest.raises(FanfoldError, match="SyntaxError"):
            stack.restart_workers()
        with pytest.raises(FanfoldError, match="SyntaxError"):
            stack.check()
        app.write_text(f"{source}    return 22\n")
        stack.restart_workers()
        stack.check()
        assert cluster.client.run("mine", timeout=60) == {"say": 22}
    assert live_workers(cluster) == []
    printed = capfd.readouterr()
    assert (printed.out, printed.err.count("hi\n")) == ("", 2)


@pytest.mark.slow
def test_of_workers_that_differ_only_in_a_prompt_the_last_deployed_get_the_steps(cluster):
    def warnings():
        findings = json.loads(cluster.cli("doctor", "--json").stdout)["findings"]
        return [each["cause"]["code"] for each in findings if each["check"] == "versions" and each["cause"]]

    def checkout(prompt):
        (folder := cluster.folder / prompt).mkdir()
        (folder / "prompts.py").write_text(f"PROMPT = {prompt!r}")
        (folder / "app.py").write_text(
            "from fanfold import Workflow\nfrom prompts import PROMPT\n"
            "flow = Workflow('mine', input=list[int], owner='tests', respond_within='1h')\n"
            "@flow.fanout(over='input')\ndef say(number: int) -> str:\n    return PROMPT\n"
        )
        return folder

    def prompts_used(workers):
        sql = "SELECT jsonb_array_length(serving -> 'mine.say' -> 'partitions') AS count FROM ns.live_workers"
        until(lambda: [row["count"] for row in cluster.sql(sql)] == [2 // workers] * workers)
        orchestrator = cluster.orchestrator()  # a new one knows the workers as they are now
        said = cluster.client.run("mine", list(range(200)), timeout=60)["say"]
        orchestrator.stop()
        return set(said)

    old, new = checkout("old"), checkout("new")
    first = cluster.spawn("worker", "app.py", cwd=old)
    assert (prompts_used(1), warnings()) == ({"old"}, [])
    cluster.spawn("worker", "app.py", cwd=new)
    assert (prompts_used(2), warnings()) == ({"new"}, ["workers_differ"])

    first.terminate()
    first.wait(30)
    assert (prompts_used(1), warnings()) == ({"new"}, [])
    cluster.spawn("worker", "app.py", cwd=old)
    assert prompts_used(2) == {"new"}, "a restart undoes no deploy"
    assert "differ from those of 1 live worker" in cluster.cli("deploy", "app.py", cwd=old).stdout
    assert prompts_used(2) == {"old"}


@pytest.mark.slow
@pytest.mark.parametrize("options", ["", ", concurrency=7"], ids=["same version", "new version"])
def test_run_and_serve_use_their_own_prompt_beside_a_worker_with_another(cluster, options):
    def checkout(prompt, options=""):
        (folder := cluster.folder / prompt).mkdir()
        (folder / "app.py").write_text(
            "from fanfold import Workflow\nflow = Workflow('mine', input=list[int], owner='us', respond_within='1h')\n"
            f"@flow.fanout(over='input'{options})\ndef say(number: int) -> str:\n    return {prompt!r}\n"
        )
        return folder

    cluster.orchestrator()
    cluster.spawn("worker", "app.py", cwd=checkout("standing"))
    until(lambda: live_workers(cluster))
    numbers = list(range(20))
    assert set(cluster.client.run("mine", numbers, timeout=60)["say"]) == {"standing"}
    done = cluster.cli("run", "app.py", "--input", numbers, cwd=checkout("edited", options))
    assert set(json.loads(done.stdout)["say"]) == {"edited"}

    script = f"import app, fanfold; print(set(fanfold.serve(app.flow).run(app.flow, {numbers})['say']))"
    said = subprocess.check_output([sys.executable, "-c", script], cwd=checkout("served", options), env=cluster.env)
    assert said == b"{'served'}\n"


def test_suspects_share_one_process_unless_they_are_slow(cluster, monkeypatch):
    monkeypatch.setattr(work, "LOSSES_BEFORE_ISOLATION", 0)
    flow = load_workflow(f"{APP}:meeting")
    client = cluster.serve(flow)
    [pid] = set(client.run(flow, [""] * 8, timeout=60)["meet"])
    assert pid != os.getpid()
    assert len(set(client.run(flow, [str(cluster.folder / "guests")] * 2, timeout=60)["meet"])) == 2
