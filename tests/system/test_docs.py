"""The README and the manual: their code runs, their commands parse, and their links lead somewhere."""

import asyncio
import contextlib
import functools
import json
import os
import re
import shlex
import signal
import subprocess
import sys
import types
from pathlib import Path
from unittest.mock import create_autospec

import psycopg
import pytest
from cyclopts import MissingArgumentError
from harness import until
from model_server import ModelServer, Reply

from fanfold import Context, Event
from fanfold.cli import COMMANDS, build_app
from fanfold.testing import in_turn, simulate
from fanfold.workflow.loader import app_of

ROOT = Path(__file__).parents[2]
MANUAL = {path.relative_to(ROOT / "docs").as_posix()[:-3]: path for path in sorted(ROOT.glob("docs/**/*.md"))}
PAGES = {"README": ROOT / "README.md", "CHANGELOG": ROOT / "CHANGELOG.md", **MANUAL}
FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)

PRELUDE = """
from collections.abc import Iterator
from types import SimpleNamespace
from unittest.mock import AsyncMock
import fanfold, psycopg
from fanfold import Consumer, Context, Workflow, effect
from pydantic import BaseModel, create_model

Job = Brief = create_model("Job", path=str)
Doc = create_model("Doc", id=int, text=str)
Order = create_model("Order", id=int, total=int)
Case = create_model("Case", id=int, title=str)
Critique = create_model("Critique", next=str)
Request = create_model("Request", region=str)
payments = AsyncMock(**{"charge.return_value": "ch_1"})

class LocalModel:
    name = "tiny"
    def generate(self, text):
        return SimpleNamespace(text=text[:5], read=2, written=1)

@fanfold.resource
def model() -> LocalModel:
    return LocalModel()

flow = Workflow("intake", input=Job, owner="ml", respond_within="1h")

@flow.task()
def split(input: Job) -> list[Doc]:
    return [Doc(id=1, text=input.path)]

@flow.task()
def orders() -> list[Order]:
    return [Order(id=1, total=30)]
"""
"""The names that the fragments assume."""

AFTER_THE_LOOP = """
@flow.task()
def publish(draft: str) -> str:
    return draft

@flow.task()
def give_up() -> str:
    return "gave up"
"""
A_NODE = """
@flow.task()
def region(input: Request) -> str:
    return input.region
"""
ENDINGS = {("how-to/write-a-workflow", 1): AFTER_THE_LOOP, ("how-to/schedule-runs", 0): A_NODE}
"""What makes a whole graph of a fragment."""

JOB = {"path": "march.csv"}


def blocks(page, language):
    return [text for marked, text in FENCED.findall(PAGES[page].read_text()) if marked == language]


def prose(page):
    return FENCED.sub("", PAGES[page].read_text())


def program(page, number):
    """A whole workflow stands alone, tests follow their page's workflow, and a fragment follows the prelude."""
    first, block = blocks(page, "python")[0], blocks(page, "python")[number]
    if re.search(r"^from fanfold import .*\bWorkflow\b", block, re.MULTILINE):
        return block
    if "def test_" in block:
        return first + block
    return PRELUDE + block + ENDINGS.get((page, number), "")


@pytest.fixture
def execute(monkeypatch):
    def run(source):
        module = types.ModuleType("manual")
        monkeypatch.setitem(sys.modules, module.__name__, module)
        exec(compile(source, "<manual>", "exec"), vars(module))
        return module

    return run


@pytest.mark.parametrize(
    ("page", "number"), [(page, number) for page in PAGES for number in range(len(blocks(page, "python")))]
)
def test_each_python_block_runs_and_loads(page, number, execute, request, monkeypatch):
    source = program(page, number)
    if "Client()" in source:
        cluster = request.getfixturevalue("cluster")
        cluster.serve(execute(PRELUDE).flow)
        for name, value in cluster.settings.environment().items():
            monkeypatch.setenv(name, value)
        assert execute(source).output["split"] == [{"id": 1, "text": "march.csv"}]
        return
    module = execute(source)
    assert module.flow.name in app_of(module.flow).graphs
    for name, test in vars(module).items():
        if name.startswith("test_"):
            test()


def test_the_readmes_commands_run_its_workflow(cluster):
    (cluster.folder / "words.py").write_text(program("README", 0))
    sample, promote, refresh, compare, output, letters, dev = blocks("README", "sh")[1].splitlines()

    def typed(line):
        done = cluster.cli(*shlex.split(line, comments=True)[1:])
        assert done.returncode == 0, done.stderr
        return done.stdout

    for line in (sample, promote, refresh):
        typed(line)
    assert [node.unchanged for node in cluster.client.get("first").nodes if node.node == "count"] == [2]
    assert re.search(r"^3 .* 0\.667 \(3\) .* refresh$", typed(compare), re.MULTILINE)
    assert json.loads(typed(output)) == json.loads(output.partition("#")[2])
    assert "empty sentence" in typed(letters)
    serving = cluster.spawn(*shlex.split(dev, comments=True)[1:], "--port=0")
    run_id = cluster.client.trigger("words", "One.")
    until(lambda: serving.poll() is not None or cluster.client.runs(status="succeeded")[0].id == run_id)
    serving.send_signal(signal.SIGINT)
    assert serving.wait(30) == 0


def read_invoice(request):
    """The tutorial's model. It files cleaning and repairs under services only when the prompt says to."""
    prompt, text = (message["content"] for message in request.body["messages"])
    if request.body["response_format"]["json_schema"]["name"] == "Invoice":
        vendor, _, purchase, due = text.splitlines()
        *_, total, currency = due.split()
        answer = {"vendor": vendor, "purchase": purchase, "total": float(total), "currency": currency}
    elif re.search("cleaning|repairs", text) and "Cleaning" in prompt:
        answer = {"category": "services"}
    else:
        answer = {"category": "technology" if re.search("server|cables", text) else "office"}
    reply = json.dumps(answer)
    return Reply(reply, input_tokens=60 + len(prompt + text) // 4, output_tokens=len(reply) // 4)


def steady_lines(output):
    """The lines, without what differs from run to run: times, the letter's id, the worker's name and padding."""
    varying = r"\b[\d.]+m?s\b|(?<=dlq show )\d+|^\d+(?= +invoices\.)|\S+-\d+-[0-9a-f]{6}\b"
    return [" ".join(re.sub(varying, "_", line).split()) for line in output.replace("\ufeff", "").splitlines() if line]


@pytest.mark.slow
def test_the_tutorial_goes_as_written(cluster):
    """From where Fanfold is installed, which test_install.py covers. A `text` block is the last commands' output."""
    _install, _openai, other_server, *_ = blocks("tutorial", "sh")
    lesson = PAGES["tutorial"].read_text().partition(other_server + "```")[2]
    env = cluster.env | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    statuses, paid = [], []
    with ModelServer(read_invoice) as server:
        exports = other_server.replace("http://localhost:8080", server.url)
        assert server.url in exports
        for block in FENCED.finditer(lesson):
            language, text = block.groups()
            if language == "sh":
                command = ["bash", "-ec", f"exec 2>&1\n{exports}{text}"]
                done = subprocess.run(command, cwd=cluster.folder, env=env, capture_output=True, text=True, timeout=120)
                statuses.append(done.returncode)
                paid.append(len(server.requests))
            elif language == "text":
                printed = steady_lines(done.stdout)  # in any order, since the rows of an export have none
                assert [line for line in steady_lines(text) if line not in printed] == [], done.stdout
            else:
                name = re.search(r"Save this as `(\S+)`:\s+\Z", lesson[: block.start()])[1]
                (cluster.folder / name).write_text(text)
    assert statuses == [0, 0, 1, *[0] * 8]  # The promotion blocks.
    assert paid == [0, 4, 6, 6, 8, 8, 12, 12, 12, 12, 14]


def test_the_workflow_takes_both_branches(execute):
    flow = execute(program("how-to/write-a-workflow", 0)).flow
    assert simulate(flow, ["one", "three"]).output == {"total": 8}
    assert simulate(flow, ["x" * 1001], signals={"review": "approve"}).output == {"total": 1001}
    assert "total" not in simulate(flow, ["x" * 1001]).advance("2d").path


def test_the_loop_ends_either_way(execute):
    flow = execute(program("how-to/write-a-workflow", 1)).flow
    stubs = {"draft": "text", "critique": in_turn({"next": "again"}, {"next": "good"})}
    assert simulate(flow, JOB, stubs=stubs).output_of("publish") == "text"
    run = simulate(flow, JOB, stubs={**stubs, "critique": {"next": "again"}})
    assert (run.path.count("critique"), run.output_of("give_up")) == (3, "gave up")


def test_each_item_gets_a_child_run(execute):
    run = simulate(execute(program("how-to/write-a-workflow", 2)).flow, JOB)
    assert run.children("each")["1"].output == {"length": len("march.csv")}


def test_the_charge_is_refunded_if_its_run_fails(execute):
    module = execute(program("how-to/write-effects", 0))

    @module.flow.task(after="settle", on_error="fail")
    def ship() -> None:
        raise ValueError("out of stock")

    run = simulate(module.flow, JOB)
    assert (run.status, [(made.result, made.state) for made in run.effects]) == ("failed", [("ch_1", "undone")])
    assert module.payments.refund.await_args.args == ("ch_1",)


def test_the_grant_suffices_for_the_transactional_effect(execute, settings):
    module = execute(program("how-to/write-effects", 1))
    case = module.Case(id=1, title="Lost parcel")
    with psycopg.connect(settings.database_url.get_secret_value()) as owner, owner.transaction(force_rollback=True):
        owner.execute("CREATE TABLE public.cases (id int, title text)")
        owner.execute(blocks("how-to/write-effects", "sql")[0])
        owner.execute("SET LOCAL ROLE fanfold_worker")
        module.insert_case(case, connection=owner)
        assert owner.execute("SELECT * FROM public.cases").fetchall() == [(1, "Lost parcel")]
        module.delete_case(case, connection=owner)
        assert owner.execute("SELECT * FROM public.cases").fetchall() == []


def test_a_worker_may_run_the_query_of_costs(settings):
    with psycopg.connect(settings.worker_database_url.get_secret_value()) as worker:
        costs = worker.execute(blocks("reference/database", "sql")[0].replace("fanfold.", f"{settings.namespace}."))
        assert [column.name for column in costs.description] == ["workflow", "node", "cost"]


def test_both_kinds_of_model_answer(execute, monkeypatch):
    assert simulate(execute(program("how-to/call-a-model", 1)).flow, JOB).output_of("summarise") == ["march"]

    async def ask(llm):
        async with llm:
            await llm.chat.completions.create(model="gpt-4o-mini", messages=[{"role": "user", "content": "Hello"}])

    with ModelServer() as server:
        monkeypatch.setenv("OPENAI_BASE_URL", f"{server.url}/v1")
        monkeypatch.setenv("OPENAI_API_KEY", "unused")
        asyncio.run(ask(execute(program("how-to/call-a-model", 0)).llm()))
        assert [request.prompt for request in server.requests] == ["Hello"]


def test_the_subscribers_load_and_send(execute):
    module, ctx = execute(program("how-to/add-a-subscriber", 0)), create_autospec(Context, instance=True)
    assert {"billing.charge", "billing.invoice"} <= app_of(module.flow, module.billing).graphs.keys()
    module.charge(Event.of("run.succeeded", {}, run_id="march"), ctx)
    ctx.emit.assert_called_once_with("billing.due", {"run": "march"}, key="march")
    asyncio.run(module.invoice(order := module.Order(id=1, total=30), ctx))
    ctx.trigger.assert_called_once_with("invoicing", order)
    module = execute(program("reference/subscribers", 0))
    assert "audit.count" in app_of(module.flow, module.audit).graphs


parser = functools.cache(build_app)


def parse(line):
    """Gives the line to the real parser, without running it."""
    parser().parse_args(line, print_error=False, exit_on_error=False)


@pytest.mark.parametrize("page", [page for page in PAGES if "fanfold " in PAGES[page].read_text()])
def test_commands_parse(page):
    for block in blocks(page, "sh"):
        for line in re.findall(r"(?:^|\$\()fanfold ([^|>)\n]*)", block, re.MULTILINE):
            parse(shlex.split(line, comments=True))
    mentions = re.findall(r"`fanfold ([a-z][^`]*)`", prose(page))
    mentions += re.findall(r"`((?:dlq|runs|rerun|replay|cancel) [^`]*)`", prose(page))
    if page == "reference/cli":
        mentions += [mention for first, _ in command_rows() for mention in first]
    for mention in mentions:
        for line in spellings(mention):
            with contextlib.suppress(MissingArgumentError):  # A mention may leave out the arguments.
                parse(line)


def spellings(mention):
    """The command lines that a synopsis such as `cancel RUN [--undo\\|--keep]` stands for."""
    lines = [[]]
    for word in re.sub(r"[\[\]\\]", "", mention).split():
        choices = ["1" if choice in ("A", "B", "ID", "N") else choice for choice in word.split("|")]
        lines = [[*line, "made" if choice == "VERDICT" else choice] for line in lines for choice in choices]
    return lines


def command_rows():
    """From the table of commands: those of each row, and what it says of them."""
    table = prose("reference/cli").partition("| Command | What it does |")[2].partition("\n\n")[0]
    return [(re.findall(r"`(.*?)`", first), rest) for first, rest in re.findall(r"^\| (.*?) \| (.*)", table, re.M)]


def test_the_table_has_every_command_and_only_real_options():
    app, listed = parser(), set()
    for mentions, description in command_rows():
        options = set()
        for line in (line for mention in mentions for line in spellings(mention)):
            words, apps, _ = app.parse_commands(line)
            listed.add(" ".join(words))
            options |= {name for argument in apps[-1].assemble_argument_collection() for name in argument.names}
        assert set(re.findall(r"(?<=[` ])--[a-z-]+", description)) <= options, mentions
    assert listed == {words for commands in COMMANDS.values() for words, *_ in commands}


def anchors(path):
    headings = re.findall(r"^#+ (.*)", FENCED.sub("", path.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    return [target for target in re.findall(r"\]\(([^)\s]+)\)", prose(page)) if "://" not in target]


def test_links_resolve():
    broken = []
    for page, path in PAGES.items():
        for link in links(page):
            file, _, anchor = link.partition("#")
            target = path.parent / file if file else path
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page}: {link}")
    assert broken == []


def test_the_readme_lists_every_page():
    assert {f"docs/{page}.md" for page in MANUAL} <= set(links("README"))
