"""APP names a file or a module, and an app's locator finds it again from anywhere."""

import subprocess
import sys

import pytest

from fanfold import WorkflowError
from fanfold.workflow.loader import app_of, load_app, load_workflow

FAMILY = """
from fanfold import Workflow
child, flow = Workflow("child"), Workflow("parent")
child.wait("ask")
flow.fanout("each", over="input", run=child)
"""
SECOND = "other = Workflow('second')\nother.wait('ask')\n"


@pytest.fixture(autouse=True)
def write(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def write(name, text=FAMILY):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)

    yield write
    for name, module in list(sys.modules.items()):
        places = [vars(module).get("__file__"), *vars(module).get("__path__", ())]
        if any(str(place).startswith(str(tmp_path)) for place in places):
            del sys.modules[name]


def workflows_seen_elsewhere(locator):
    code = "import sys; from fanfold.workflow.loader import load_app; print(*load_app(sys.argv[1]).graphs)"
    return subprocess.check_output([sys.executable, "-c", code, locator], cwd="/", text=True).split()


@pytest.mark.parametrize(
    ("app", "importing"),
    [
        ("jobs/flows.py", "import beside"),
        ("jobs.flows:flow", "from . import beside"),
        ("jobs/flows.py:parent", "from . import beside"),
    ],
)
def test_a_locator_works_from_another_folder(write, app, importing):
    write("jobs/flows.py", importing + FAMILY)
    write("jobs/beside.py", "")
    if app.endswith(":parent"):
        write("jobs/__init__.py", "")
    assert load_workflow(app).name == "parent"
    assert workflows_seen_elsewhere(load_app(app).locator) == ["child", "parent"]


def test_files_of_one_name_stay_apart_and_hide_no_module(write):
    write("a/json.py")
    write("b/json.py", FAMILY + SECOND)
    app = app_of(load_workflow("a/json.py:child"), load_workflow("b/json.py:other"))
    assert hasattr(sys.modules["json"], "dumps")
    assert workflows_seen_elsewhere(app.locator) == ["child", "second"]


@pytest.mark.parametrize(
    ("app", "text", "message"),
    [
        ("flows.py", FAMILY + SECOND, "'parent', 'second'. Say which, as in flows.py:parent"),
        ("flows.py:parnet", FAMILY, "Did you mean 'parent'"),
        ("flow.py", FAMILY, "There is no file .*Did you mean 'flows.py'"),
        ("flowz", FAMILY, "There is no module 'flowz'"),
        ("some/folder", FAMILY, "is not an APP"),
        ("flows.py", "x = 1", "has no workflow"),
        ("flows", "\nimport not_installed", r"(?s)flows.py\", line 2.*No module named 'not_installed'"),
        ("flows.py", "def (", r"(?s)flows.py\", line 1.*SyntaxError"),
    ],
)
def test_errors_name_the_cause(write, app, text, message):
    write("flows.py", text)
    with pytest.raises(WorkflowError, match=message):
        load_workflow(app)
