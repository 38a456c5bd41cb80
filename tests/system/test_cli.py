"""The `fanfold` command, as a process."""

import json
import os
import shlex
import signal
import subprocess

import pytest
from harness import until

from fanfold import Workflow, effect

APP = """
from pathlib import Path
from pydantic import BaseModel
from fanfold import END, Outputs, Retry, Workflow

print("importing")

class Job(BaseModel):
    words: list[str]
    suffix: str = ""
    review: bool = False

class Verdict(BaseModel):
    next: str

flow = Workflow("shout", input=Job, owner="ml", respond_within="1ms")

@flow.task()
def split(input: Job) -> list[str]:
    print("splitting")
    return input.words

@flow.fanout(over=split, retry=Retry(attempts=1))
def upper(word: str, input: Job) -> str:
    if word == "bad" and not Path(__file__).with_name("fixed").exists():
        raise ValueError("[red]\\x1b[2Jboom")
    return word.upper() + input.suffix

@flow.decision(edges={"ask": "review", "go": "join"})
def route(upper: Outputs[str], input: Job) -> str:
    return "ask" if input.review else "go"

flow.wait("review", payload=Verdict, edges={"yes": "join", "no": END})

@flow.task()
def join(upper: Outputs[str]) -> str:
    return " ".join(upper)
"""


@pytest.fixture
def fanfold(cluster):
    """Runs a command line in a folder that holds the app, and checks how it ends."""
    (cluster.folder / "app.py").write_text(APP)

    def run(line, status=0, **options):
        done = cluster.cli(*shlex.split(line.removeprefix("fanfold ")), **options)
        assert done.returncode == status, done.stderr
        assert "\x1b" not in done.stdout + done.stderr
        assert not status or "Traceback" not in done.stderr
        return done

    return run


def suggested(text, start):
    return next(line[line.index(start) :] for line in text.splitlines() if start in line)


@pytest.mark.slow
def test_a_blocked_run_is_finished_with_no_standing_services(fanfold, cluster):
    (cluster.folder / "in.json").write_text('{"words": ["é", "bad"]}\r\n', "utf-16")
    blocked = fanfold("run app.py --input @in.json --id 'my $run'", status=1)
    assert blocked.stdout == ""
    assert "ValueError: [red]\\x1b[2Jboom" in blocked.stderr
    assert "shout.upper (owner: ml)" in fanfold("dlq status --check", status=1).stderr
    (letter,) = json.loads(fanfold("dlq list --json").stdout)
    assert f"fanfold dlq redrive {letter['id']}" in fanfold(f"dlq show {letter['id']}").stdout
    assert "Say which" in fanfold("dlq discard", status=1).stderr

    (cluster.folder / "fixed").touch()
    redriven = fanfold(suggested(blocked.stderr, "fanfold dlq redrive"))
    assert "generation 1 succeeded" in redriven.stderr
    assert cluster.client.output("my $run") == {"join": "É BAD"}

    (cluster.folder / "suffix.txt").write_text("1", "utf-8-sig")
    sampled = fanfold("rerun 'my $run' --from upper --set suffix=@suffix.txt --sample 2")
    assert "sampled 2 of 2 items in upper" in sampled.stderr
    assert json.loads(fanfold("run app.py --id 'my $run'").stdout) == {"join": "É BAD"}
    assert '"BAD" -> "BAD1"' in fanfold("diff 'my $run' --export changes.jsonl").stdout
    assert len((cluster.folder / "changes.jsonl").read_text().splitlines()) == 3
    elsewhere = cluster.cli("promote", "my $run", cwd=cluster.folder.parent)
    assert (elsewhere.returncode, cluster.client.output("my $run")) == (0, {"join": "É1 BAD1"}), elsewhere.stderr


@pytest.mark.slow
def test_ctrl_c_stops_a_waiting_run_and_says_how_to_go_on(fanfold, cluster):
    log = cluster.folder / "stderr"
    with log.open("w") as stderr:
        process = cluster.spawn("run", "app.py", "--input", '{"words": ["a"], "review": true}', stderr=stderr)
    until(lambda: "fanfold signal" in log.read_text())
    os.killpg(process.pid, signal.SIGINT)
    assert process.wait(30) == 130
    said = log.read_text()
    assert "Traceback" not in said

    assert suggested(said, "fanfold signal") in fanfold("waits list").stdout
    mistyped = suggested(said, "fanfold signal").replace(" yes ", " yess ")
    assert "Did you mean 'yes'" in fanfold(mistyped, status=1).stderr
    fanfold(suggested(said, "fanfold signal"))
    assert json.loads(fanfold(suggested(said, "fanfold run")).stdout) == {"join": "A"}


def test_commands_drive_and_show_the_runs_of_standing_services(fanfold, cluster):
    assert json.loads(fanfold("migrate app.py --json").stdout)["registered"] == ["shout"]
    services = [cluster.spawn(*words, stderr=subprocess.DEVNULL) for words in (["orchestrator"], ["worker", "app.py"])]
    until(lambda: cluster.admin.member_count(cluster.names.group("orchestrator")))
    client = cluster.client
    typed = '{"words": ["a", "b"], "review": true}'
    run_id = fanfold("trigger shout --input @- --label team=a --budget '2M tokens'", input=typed).stdout.strip()
    assert client.wait(run_id, until="waiting").budget_tokens == 2_000_000

    fanfold(f"tune {run_id} --priority 3 --concurrency upper=2")
    assert json.loads(fanfold(f"pause {run_id} --json").stdout)["priority"] == 3
    fanfold(suggested(fanfold(f"runs show {run_id}").stdout, "fanfold resume"))
    assert run_id in fanfold("runs list --label team=a --status waiting").stdout
    assert json.loads(fanfold(f"runs output {run_id} upper").stdout) == ["A", "B"]
    assert '"B"' in fanfold(f"runs items {run_id} upper").stdout
    assert "shout.upper" in fanfold("stats").stdout
    assert "would be read again" in fanfold("replay shout.upper --to earliest --dry-run").stdout
    assert "is now cancelled" in fanfold(f"cancel {run_id}").stdout

    assert "Say which" in fanfold("rerun --from upper", status=1).stderr
    (plan,) = json.loads(fanfold("rerun --workflow shout --from upper --dry-run --json").stdout)["plans"]
    assert (plan["run_id"], plan["reused"], client.get(run_id).generation) == (run_id, ["split"], 1)
    assert "no run 'nope'" in fanfold("runs show nope", status=1).stderr
    assert "--input is not JSON" in fanfold("trigger shout --input {words}", status=1).stderr
    for service in services:
        service.terminate()
    assert [service.wait(30) for service in services] == [0, 0]


@pytest.mark.slow
def test_a_manual_undo_is_listed_counted_and_resolved(fanfold, cluster):
    flow = Workflow("mail", owner="ml", respond_within="1h")

    @effect(manual="Apologise")
    def send(to: str) -> None: ...

    @flow.task(effects=[send])
    def notify() -> None:
        send("ada")

    flow.wait("hold", payload=str, after=notify)
    client = cluster.serve(flow)
    client.wait(client.trigger(flow, run_id="r"), until="waiting")
    assert [each.state for each in client.item("r", "notify").effects] == ["made"]
    assert "--undo" in fanfold("cancel r", status=1).stderr
    fanfold("cancel r --undo")
    (queue,) = until(client.dlq_status)
    assert (queue.letter_class, queue.open, queue.owner) == ("manual", 1, "ml")

    (listed,) = json.loads(fanfold("effects list --json").stdout)
    assert listed["what_to_do"].startswith("Apologise")
    fanfold(f"effects resolve {listed['id']} undone --why called")
    assert [(each.state, each.why) for each in client.effects("r")] == [("undone", "called")]
    assert (client.wait("r").status, client.dlq_status()) == ("cancelled", [])


def test_describing_needs_no_servers_and_services_never_start_them(fanfold, cluster):
    home = cluster.folder / "home"
    env = {name: value for name, value in os.environ.items() if not name.startswith("FANFOLD_")}
    env["FANFOLD_HOME"] = str(home)
    (report,) = json.loads(fanfold("check app.py --json", env=env).stdout)["workflows"]
    assert (report["run_time_share"], report["changes_in_30_days"]) == (0.2, None)
    assert "Changes to the graph in 30 days: 0" in fanfold("check app.py").stdout
    assert fanfold("graph app.py", env=env).stdout.startswith("flowchart")
    assert "`shout.upper`" in fanfold("runbook app.py", env=env).stdout
    assert "never falls back" in fanfold("worker app.py", status=1, env=env).stderr
    half = {**env, "FANFOLD_KAFKA": cluster.settings.kafka}
    assert "FANFOLD_DATABASE_URL is not" in fanfold("runs list", status=1, env=half).stderr
    assert not json.loads(fanfold("local status --json", env=env).stdout)["kafka"]["running"]


SLOW = """
import time
from pathlib import Path
from fanfold import Workflow

flow = Workflow("slow", input=list[int])

@flow.fanout(over="input", concurrency=1)
def echo(number: int) -> int:
    Path(f"began-{number}").touch()
    while number == 1 and not Path("go").exists():
        time.sleep(0.01)
    return number
"""


@pytest.mark.slow
def test_an_interrupted_run_is_left_alone_until_its_id_is_given_again(cluster):
    (cluster.folder / "slow.py").write_text(SLOW)
    process = cluster.spawn("run", "slow.py", "--input", "[1, 2]", "--id", "first", stderr=subprocess.DEVNULL)
    until((cluster.folder / "began-1").exists)
    os.killpg(process.pid, signal.SIGINT)
    assert process.wait(30) == 130
    (cluster.folder / "go").touch()

    assert json.loads(cluster.cli("run", "slow.py", "--input", "[3]").stdout) == {"echo": [3]}
    assert cluster.client.get("first").status == "paused"
    assert not (cluster.folder / "began-2").exists()
    assert json.loads(cluster.cli("run", "slow.py", "--id", "first").stdout) == {"echo": [1, 2]}
