"""`fanfold dev` and `fanfold console`, as processes."""

import re
import signal
import threading

import httpx2
import pytest
from harness import until

APP = """
from fanfold import Workflow

flow = Workflow("greet")

@flow.task()
def hello() -> str:
    return {}
"""


def started(cluster, *arguments):
    log = cluster.folder / "log.txt"
    with log.open("w") as file:
        process = cluster.spawn(*arguments, "--port=0", stderr=file)

    def says(pattern, times=1):
        return until(lambda: process.poll() is None and re.findall(pattern, log.read_text())[times - 1 :])[0]

    return process, says


@pytest.fixture
def busy_log(cluster):
    """A file beside the app that never stops changing."""
    done = threading.Event()

    def write():
        while not done.wait(0.02):
            (cluster.folder / "busy.log").write_text("a line")

    writer = threading.Thread(target=write)
    writer.start()
    yield
    done.set()
    writer.join()


@pytest.mark.slow
def test_dev_reloads_on_a_save_and_outlives_an_app_that_does_not_load(cluster, busy_log):
    app = cluster.folder / "greet.py"
    app.write_text(APP.format("("))
    process, says = started(cluster, "dev", "greet.py", "--processes=2")
    url = says(r"The console is at (http://127\.0\.0\.1:\d+)")
    says(r"SyntaxError.*\nWaiting for the next save")

    app.write_text(APP.format('"one"'))
    says("Serving greet.py")
    assert cluster.client.run("greet", run_id="first", timeout=60) == {"hello": "one"}
    app.write_text("import nowhere")
    says(r"nowhere.*\nWaiting for the next save")
    assert "first" in httpx2.get(url, trust_env=False).text
    app.write_text(APP.format('"two"'))
    says("Reloaded greet.py")
    assert cluster.client.run("greet", timeout=60) == {"hello": "two"}
    assert [row["stopped"] for row in cluster.sql("SELECT * FROM ns.workers ORDER BY started_at")] == [1, 1, 0, 0]

    process.send_signal(signal.SIGINT)
    assert process.wait(30) == 0
    assert cluster.sql("SELECT id FROM ns.workers WHERE NOT stopped") == []


def test_the_console_serves_with_only_a_workers_login(cluster):
    cluster.env["FANFOLD_DATABASE_URL"] = cluster.env.pop("FANFOLD_WORKER_DATABASE_URL")
    del cluster.env["FANFOLD_ORCHESTRATOR_DATABASE_URL"]
    cluster.env["FANFOLD_CONSOLE_TOKEN"] = "operator-" * 3
    process, says = started(cluster, "console")
    url = says(r"The console is at (\S+)")
    assert [httpx2.get(url + path, trust_env=False).status_code for path in ("/healthz", "/api/runs")] == [200, 401]
    process.terminate()
    assert process.wait(30) == 0
