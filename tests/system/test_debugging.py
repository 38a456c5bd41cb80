"""`fanfold debug`, breakpoints in a worker, and what failed attempts printed."""

import json
import shlex
from pathlib import Path

import httpx2
import pytest
from harness import Cluster, namespace_on
from model_server import ModelServer, Reply

from fanfold.console.server import serving
from fanfold.http_api.access import Access

APP = Path(__file__).parents[1] / "apps/debugged.py"
TEXTS = ["good", "bad one", "bad two"]


@pytest.fixture(scope="module")
def ran(servers, tmp_path_factory):
    with (
        namespace_on(servers) as settings,
        Cluster(settings, tmp_path_factory.mktemp("debugged")) as cluster,
        ModelServer(lambda request: Reply(f"answer to {request.prompt}")) as cluster.model,
    ):
        cluster.env["MODEL_URL"] = f"{cluster.model.url}/v1/chat/completions"
        cluster.done = cluster.cli("run", APP, "--id=r", "--input", json.dumps(TEXTS))
        assert cluster.done.returncode == 0, cluster.done.stderr
        cluster.keys = {item.input: item.key for item in cluster.client.items("r", "ask")}
        yield cluster


def stored(cluster):
    tables = cluster.sql("SELECT tablename FROM pg_tables WHERE schemaname = %s", cluster.settings.namespace)
    everything = " UNION ALL ".join(f"SELECT md5(t::text) FROM ns.{row['tablename']} t" for row in tables)
    return sorted(row["md5"] for row in cluster.sql(everything)), (cluster.folder / "effects").read_text()


def test_each_failed_attempt_has_its_own_output(ran):
    def printed(node, key):
        return [(each.outcome, each.printed) for each in ran.client.item("r", node, key).attempts]

    assert printed("ask", 0) == [("succeeded", "")]
    for index, text in enumerate(TEXTS):
        assert printed("hang", index) == [("timeout", f"{text}\n" * 3)]
        if index:
            [(_, lines)] = printed("ask", index)
            own = [line for line in lines.splitlines() if "breakpoint()" not in line]
            assert own == [f"asking {text}", f"INFO app: got answer to {text}"]
    assert printed("crash", "") == [("crash", "last words\n")]
    assert "INFO app: got answer to bad two" in ran.cli("runs", "items", "r", "ask", "--index=2").stdout
    with serving(ran.settings, Access(), "127.0.0.1", 0) as url:
        item = {"run_id": "r", "node": "ask", "index": 2}
        assert "asking bad two" in httpx2.get(f"{url}/api/run/item", params=item).text
        assert "asking bad two" in httpx2.get(f"{url}/item", params=item).text


@pytest.mark.slow
def test_debugging_stops_at_the_breakpoint_and_changes_nothing(ran):
    before = stored(ran)
    [advice] = [line for line in ran.done.stderr.splitlines() if "does not stop at breakpoint()" in line]
    assert shlex.split(advice.partition("To stop there: ")[2])[:5] == ["fanfold", "debug", str(APP), "r", "ask"]

    done = ran.cli("debug", APP, "r", "ask", "--pdb", input="p answer\nc\np text * 2\nq\n")
    assert done.returncode == 1
    assert "'answer to bad one'" in done.stdout
    assert "'bad onebad one'" in done.stdout
    assert "ValueError: answer to bad one" in done.stderr

    def debug(text, *options, **variables):
        env = ran.env | {"PYTHONBREAKPOINT": "0", **variables}
        return ran.cli("debug", APP, "r", "ask", "--key", ran.keys[text], *options, env=env)

    assert '"noted": "noted"' in debug("good").stdout
    assert "--pay" in debug("good", SUFFIX="!").stderr
    assert len(ran.model.requests) == len(TEXTS)
    paid = debug("bad two", "--pay", SUFFIX="!", FIXED="1").stderr
    assert "1 new model call" in paid
    assert "stopped before an effect" in paid
    assert [request.prompt for request in ran.model.requests[len(TEXTS) :]] == ["bad two!"]
    assert stored(ran) == before
