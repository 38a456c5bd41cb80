"""Every public name and member has a docstring in the source, which is where editors look for it."""

import ast
import dataclasses
import inspect
import runpy
import typing
from functools import cache
from itertools import pairwise
from pathlib import Path

import jedi
import pytest

import fanfold
import fanfold.testing
from fanfold.client import clients

ROOT = Path(__file__).parents[2]
STUB_TOOL = runpy.run_path(str(ROOT / "tools/client_stub.py"))


def is_ours(thing):
    return getattr(thing, "__module__", "").startswith("fanfold")


@cache
def classes_in(file):
    return {node.name: node for node in ast.parse(Path(file).read_text()).body if isinstance(node, ast.ClassDef)}


def assigned(statements):
    """Each name that is assigned, and whether a string follows."""
    for node, following in pairwise([*statements, None]):
        for target in getattr(node, "targets", [getattr(node, "target", None)] * isinstance(node, ast.AnnAssign)):
            for one in getattr(target, "elts", [target]):
                is_text = isinstance(following, ast.Expr) and isinstance(following.value, ast.Constant)
                yield ast.unparse(one), is_text


def undocumented(kind):
    """The public members that this class, or a base of ours, declares without a docstring."""
    members = {"": False}
    for base in filter(is_ours, kind.__mro__):
        node = classes_in(inspect.getfile(base))[base.__name__]
        found = [("", base is kind and ast.get_docstring(node)), *assigned(node.body)]
        for function in (each for each in node.body if isinstance(each, ast.FunctionDef | ast.AsyncFunctionDef)):
            found.append((function.name, ast.get_docstring(function)))
            if function.name == "__init__":
                found += [(name[5:], text) for name, text in assigned(function.body) if name.startswith("self.")]
        for name, text in found:
            members[name] = members.get(name) or bool(text)
    missing = (name for name, has in members.items() if not has and not name.startswith(("_", "model_config")))
    return [f"{kind.__name__}.{name}".removesuffix(".") for name in missing]


def types_within(annotation, found):
    """Adds our dataclasses and TypedDicts that `annotation` holds, at any depth."""
    if isinstance(annotation, type) and is_ours(annotation) and annotation not in found:
        if typing.is_typeddict(annotation):
            found[annotation] = None
        elif dataclasses.is_dataclass(annotation):
            found[annotation] = None
            for field in typing.get_type_hints(annotation).values():
                types_within(field, found)
    for argument in typing.get_args(annotation):
        types_within(argument, found)


PUBLIC = {name: getattr(package, name) for package in (fanfold, fanfold.testing) for name in package.__all__}


@pytest.mark.parametrize("name", PUBLIC)
def test_each_public_name(name):
    thing = PUBLIC[name]
    if isinstance(thing, type):
        assert undocumented(thing) == []
    elif inspect.isfunction(thing):
        assert thing.__doc__
    else:
        home = fanfold.__name__ if name in fanfold.__all__ else fanfold.testing.__name__
        [found] = editor(f"import {home}\n{home}.{name}").help()
        assert found.docstring(raw=True)


def test_the_clients_methods_with_their_options_and_results():
    assert [name for name, function in clients.METHODS.items() if not inspect.getdoc(function)] == []
    found = {}
    for function in clients.METHODS.values():
        for annotation in function.__annotations__.values():
            types_within(annotation, found)
    assert {"RunView", "VisitView", "RemedyView", "RerunOptions"} <= {kind.__name__ for kind in found}
    assert [name for kind in found for name in undocumented(kind)] == []


@pytest.mark.parametrize("module", ["node_options", "handler_options", "consumer"])
def test_each_option_of_a_declaration(module):
    options = [node for node in classes_in(ROOT / f"fanfold/workflow/{module}.py").values() if "Options" in node.name]
    documented = [each for node in options for each in assigned(node.body)]
    assert documented
    assert [name for name, has in documented if not has] == []


def test_the_clients_stub_is_up_to_date():
    assert STUB_TOOL["STUB"].read_text() == STUB_TOOL["stub_text"](), "Run: make stub"


def editor(source):
    return jedi.Script(source, environment=jedi.InterpreterEnvironment())


@pytest.mark.parametrize("client", ["Client", "AsyncClient"])
def test_an_editor_shows_a_method_s_own_signature_and_docstring(client):
    [signature] = editor(f"import fanfold\nfanfold.{client}().trigger(").get_signatures()
    names = ["workflow", "input", "run_id", "priority", "labels", "budget", "defer", "sample", "by", "why"]
    assert [parameter.name for parameter in signature.params] == names
    assert signature.docstring(raw=True).startswith("Start a run")
