"""Rules about the source that import-linter cannot state."""

import ast
import functools
import re
from collections import defaultdict
from pathlib import Path

import pytest

from fanfold.cli import COMMANDS, build_app

ROOT = Path(__file__).parents[2]
PACKAGES = [ROOT / "fanfold", *ROOT.glob("*/fanfold_*/")]

WORDS = [words.split() for section in COMMANDS.values() for words, *_ in section]
COMMAND = re.compile(rf"\bfanfold (?:{'|'.join({first for first, *_ in WORDS})})\b")
# These name a thread, or start another program whose options may be spelt like ours.
THREAD_NAMES = {"fanfold console", "fanfold diff"}
RUNS_OTHER_PROGRAMS = "fanfold/local/"


@functools.cache
def trees():
    paths = (path for package in PACKAGES for path in package.rglob("*.py"))
    return {path.relative_to(ROOT).as_posix(): ast.parse(path.read_text()) for path in paths}


@pytest.fixture(scope="module")
def option():
    names = set()
    for words in WORDS:
        app = build_app()
        for word in words:
            app = app[word]
        names |= {name for argument in app.assemble_argument_collection() for name in argument.names}
    return re.compile(rf"(?<![\w-])(?:{'|'.join(name for name in names if name.startswith('--'))})(?![\w-])")


@functools.cache
def nodes(tree):
    return list(ast.walk(tree))


def texts(tree):
    """The strings that a module works with. Docstrings are left out."""
    docstrings = {node.value for node in nodes(tree) if isinstance(node, ast.Expr)}
    constants = (node for node in nodes(tree) if isinstance(node, ast.Constant) and node not in docstrings)
    return [node.value for node in constants if isinstance(node.value, str) and node.value not in THREAD_NAMES]


def calls(tree, name):
    return [node for node in nodes(tree) if isinstance(node, ast.Call) and getattr(node.func, "id", "") == name]


def spelt_out(path, tree, option):
    patterns = [COMMAND] if path.startswith(RUNS_OTHER_PROGRAMS) else [COMMAND, option]
    found = [text for text in texts(tree) if any(pattern.search(text) for pattern in patterns)]
    return found + [ast.unparse(call) for call in calls(tree, "command")]


def test_only_the_cli_and_the_presentation_spell_out_commands(option):
    below = {
        path: tree for path, tree in trees().items() if not path.startswith(("fanfold/cli/", "fanfold/presentation/"))
    }
    found = {path: spelt_out(path, tree, option) for path, tree in below.items()}
    schema = re.sub(r"-- .*", "", (ROOT / "schemas/fanfold_schemas/schema.sql").read_text())
    for name, text in [
        ("schema.sql", schema),
        *((path.name, path.read_text()) for path in ROOT.glob("fanfold/**/*.html")),
    ]:
        found[name] = COMMAND.findall(text) + option.findall(text)
    assert {path: lines for path, lines in found.items() if lines} == {}


@pytest.mark.parametrize(
    "line",
    ['raise Refused(f"Run: fanfold resume {run}")', 'if "--budget" in error: pass', 'text = command("dlq", "list")'],
)
def test_the_check_notices_a_command(option, line):
    assert spelt_out("fanfold/client/new.py", ast.parse(line), option)


def test_remedies_are_made_only_in_the_catalogue_where_they_are_tested():
    allowed = ("schemas/fanfold_schemas/causes/", "fanfold/presentation/")
    assert [path for path, tree in trees().items() if calls(tree, "Remedy") and not path.startswith(allowed)] == []


def test_no_two_classes_share_a_name():
    homes = defaultdict(list)
    for path, tree in trees().items():
        for node in nodes(tree):
            if isinstance(node, ast.ClassDef):
                homes[node.name.lstrip("_")].append(path)
    assert len(PACKAGES) == 6
    assert {name: paths for name, paths in homes.items() if len(paths) > 1} == {}
