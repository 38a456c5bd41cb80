"""Which edits to an app leave its workers able to serve older runs, and which nodes a rerun may then reuse."""

import dataclasses
from collections.abc import Iterator
from datetime import date
from enum import Enum
from typing import Annotated, Any, Literal

import pytest
from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, create_model

from fanfold import END, Consumer, Event, Outputs, Retry, Workflow, effect
from fanfold.workflow.loader import app_of
from fanfold_schemas.contracts import node_change, obstacle, output_obstacle, unservable_nodes
from fanfold_schemas.graph import UNDO, parse_graph
from fanfold_schemas.schema_changes import meaning_of, schema_changes


def model(name="Row", /, extra=None, doc=None, **fields):
    return create_model(name, __config__=ConfigDict(extra=extra), __doc__=doc, **fields)


def tagged(tag, **fields):
    return model(tag.title(), kind=(Literal[tag], tag), **fields)


def tree(name, **fields):
    return model(name, children=(list[name], []), **fields)


TOTAL, AMOUNT, NOTED = model(total=(int, 0)), model(amount=(int, 0)), model(total=(int, 0), note=(str, ""))

SAME = {
    "a class's name and docstring": (TOTAL, model("Line", doc="One line.", total=(int, 0))),
    "descriptions and examples": (TOTAL, model(total=(int, Field(0, description="Sum", examples=[3], title="T")))),
    "a field named like a keyword": (model(title=str, default=int), model("Other", default=int, title=str)),
    "the order of fields": (model(a=int, b=str), model(b=str, a=int)),
    "a nested class's name": (model(rows=list[TOTAL]), model(rows=list[model("Line", total=(int, 0))])),
    "the order of a union": (int | str | None, None | str | int),
    "the order of a union of models": (model("A", a=int) | model("B", b=int), model("B", b=int) | model("A", a=int)),
    "an enum for a literal": (Literal["a", "b"], Enum("Grade", {"B": "b", "A": "a"}, type=str)),
    "a dataclass for a model": (model(a=int), dataclasses.make_dataclass("Row", [("a", int)])),
    "a rename under the old alias": (TOTAL, model(amount=(int, Field(0, alias="total")))),
    "a recursive model's name": (tree("Tree"), tree("Branch")),
    "a discriminator": (tagged("a") | tagged("b"), Annotated[tagged("a") | tagged("b"), Field(discriminator="kind")]),
}
EXTENDED = {
    "an optional field": (TOTAL, NOTED),
    "in a list": (list[TOTAL], list[NOTED]),
    "in a mapping": (dict[str, TOTAL], dict[str, NOTED]),
    "in a tuple": (tuple[int, TOTAL], tuple[int, NOTED]),
    "in a model that may be absent": (model(row=TOTAL | None), model(row=NOTED | None)),
    "in a tagged union": (tagged("a") | tagged("b"), tagged("a", note=(str, "")) | tagged("b")),
    "in a recursive model": (tree("Tree"), tree("Tree", note=(str, ""))),
}
BROKEN = {
    "a renamed optional field": (TOTAL, AMOUNT, "total is removed"),
    "a renamed field named like a keyword": (model(title=(str, "")), model(description=(str, "")), "title is removed"),
    "a nested rename": (model(rows=list[TOTAL | None]), model(rows=list[AMOUNT | None]), "rows.*.total is removed"),
    "a rename in a recursive model": (tree("Tree", a=(int, 0)), tree("Tree", b=(int, 0)), "a is removed"),
    "a new alias": (TOTAL, model(total=(int, Field(0, alias="sum"))), "total is removed"),
    "a required field": (TOTAL, model(total=(int, 0), note=str), "note is new, and required"),
    "a field that becomes required": (TOTAL, model(total=int), "total is now required"),
    "a wider type": (model(a=int), model(a=float), "a was integer and is now number"),
    "a new member of a union": (int, int | None, "was integer and is now integer or null"),
    "a format": (str, date, "format"),
    "a bound": (int, Annotated[int, Field(gt=0)], "exclusiveMinimum"),
    "a new choice": (Literal["a", "b"], Literal["a", "b", "c"], "enum"),
    "a default": (TOTAL, model(total=(int, 1)), "total has its default changed from 0 to 1"),
    "a longer tuple": (tuple[int], tuple[int, int], "maxItems"),
    "a type where there was none": (Any, int, "was anything"),
    "forbidding other fields": (TOTAL, model(extra="forbid", total=(int, 0)), "now forbids other fields"),
    "an optional field where others are forbidden": (
        model(extra="forbid", a=int),
        model(extra="forbid", a=int, b=(int, 0)),
        "forbids other fields",
    ),
    "an optional field that could move a value to another member": (
        model("A", a=int) | model("B", a=int, b=int),
        model("A", a=int, b=(int, 0)) | model("B", a=int, b=int),
        "no tag",
    ),
    "swapped tags": (tagged("a", x=int) | tagged("b", y=int), tagged("b", x=int) | tagged("a", y=int), "is removed"),
}


def changes(old, new):
    return schema_changes(TypeAdapter(old).json_schema(), TypeAdapter(new).json_schema())


@pytest.mark.parametrize(("old", "new"), SAME.values(), ids=SAME)
def test_what_only_people_read_is_no_change(old, new):
    assert changes(old, new) == changes(new, old) == []


@pytest.mark.parametrize(("old", "new"), EXTENDED.values(), ids=EXTENDED)
def test_a_new_optional_field_extends_a_schema_and_its_removal_does_not(old, new):
    assert {change.kind for change in changes(old, new)} == {"extended"}
    assert {change.kind for change in changes(new, old)} == {"removed"}


@pytest.mark.parametrize(("old", "new", "said"), BROKEN.values(), ids=BROKEN)
def test_any_other_change_is_named(old, new, said):
    assert said in " ".join(str(change) for change in changes(old, new) if change.kind != "extended")
    assert any(change.kind != "extended" for change in changes(new, old))
    assert meaning_of(TypeAdapter(old).json_schema()) != meaning_of(TypeAdapter(new).json_schema())


def function(returns=Any, /, **parameters):
    scope = {}
    exec(f"def call({', '.join(parameters)}): ...", scope)
    scope["call"].__annotations__ = {**parameters, "return": returns}
    return scope["call"]


def an_effect(name, /, **parameters):
    call = function(None, **parameters)
    call.__name__ = name
    return effect(keep="a test")(call)


def quote(row=TOTAL, reads=None, input=int, bill=None, **options):
    """`estimate` gives a row, and `bill` reads it."""
    flow = Workflow("quote", input=input)
    flow.task(name="rate")(function(int, input=input))
    flow.task(name="estimate")(function(row))
    flow.task(name="bill", **options)(bill or function(int, estimate=reads or row))
    return graph_of(flow)


def graph_of(flow):
    return app_of(flow).graphs[flow.name]


def as_0_1_0_stored_it(graph):
    nodes = (
        dataclasses.replace(
            node,
            parameters=tuple(dataclasses.replace(each, schema=None) for each in node.parameters),
            item_schema=None,
            effect_schemas={},
        )
        for node in graph.nodes
    )
    return parse_graph(dataclasses.replace(graph, nodes=tuple(nodes), fingerprint="").json)


def changed(old, new):
    return {node.name for node in new.nodes if node_change(old, new, node.name)}


@pytest.mark.parametrize("stored", [lambda graph: graph, as_0_1_0_stored_it])
@pytest.mark.parametrize("reads", [None, dict, Any, dict[str, Any]])
def test_a_rename_strands_both_the_writer_and_the_reader_however_it_is_annotated(stored, reads):
    old = stored(quote(TOTAL, reads))
    assert unservable_nodes(old, quote(AMOUNT, reads)).keys() == {"estimate", "bill"}
    assert unservable_nodes(old, quote(NOTED, reads)) == unservable_nodes(old, quote(TOTAL, reads)) == {}
    assert changed(old, quote(TOTAL, reads)) == set()
    assert changed(old, quote(NOTED, reads)) == {"estimate", "bill"}
    assert unservable_nodes(stored(quote(NOTED, reads)), quote(TOTAL, reads)).keys() == {"estimate", "bill"}


def test_a_reader_of_other_fields_is_not_stranded_by_a_rename():
    old, new = (quote(model(id=int, **{name: (int, 0)}), model(id=int)) for name in ("total", "amount"))
    assert unservable_nodes(old, new).keys() == {"estimate"}


def test_a_new_optional_field_must_not_reach_a_reader_that_forbids_it():
    strict = model(extra="forbid", total=(int, 0))
    assert "bill forbids other fields" in obstacle(quote(TOTAL, strict), quote(NOTED, strict), "estimate")


def test_a_default_counts_only_where_a_value_may_lack_the_field():
    other = model(total=(int, 5))
    assert unservable_nodes(quote(TOTAL), quote(other)) == {}
    assert unservable_nodes(quote(input=TOTAL), quote(input=other)).keys() == {"rate"}
    assert unservable_nodes(quote(dict, TOTAL), quote(dict, other)).keys() == {"bill"}


@pytest.mark.parametrize(
    ("edited", "said"),
    [
        ({"estimate": TOTAL, "rate": int}, "its parameter rate is new"),
        ({"estimate": TOTAL, "rate": int | None}, "its parameter rate is new"),
        ({"rate": int}, "its parameter estimate is removed"),
        ({"estimate": TOTAL | None}, "whether it is optional"),
    ],
)
def test_other_parameters_are_another_contract(edited, said):
    new = quote(bill=function(int, **edited))
    assert said in unservable_nodes(quote(), new)["bill"]
    assert changed(quote(), new) == {"bill"}


def test_tuning_changes_neither_contract_nor_wiring():
    tuned = quote(retry=Retry(attempts=9), deadline="1h", timeout="1m")
    assert (unservable_nodes(quote(), tuned), changed(quote(), tuned)) == ({}, set())
    assert (unservable_nodes(quote(), quote(after="rate")), changed(quote(), quote(after="rate"))) == ({}, {"bill"})


def test_the_same_list_may_be_read_whole_or_streamed_and_an_item_singly_or_in_batches():
    def graph(outputs, each, **options):
        flow = Workflow("rows", input=list[TOTAL])
        flow.fanout(name="each", over="input", **options)(each)
        flow.task(name="total")(function(int, each=outputs))
        return graph_of(flow)

    old = graph(Outputs[int], function(int, row=TOTAL))
    for new in (
        graph(list[int], function(int, line=TOTAL)),
        graph(Iterator[int], function(list[int], rows=list[TOTAL]), batch=4),
    ):
        assert (unservable_nodes(old, new), changed(old, new)) == ({}, set())
    assert "in its item, total is removed" in obstacle(old, graph(Outputs[int], function(int, row=AMOUNT)), "each")
    assert "a list for each item" in obstacle(old, graph(Outputs[int], function(Iterator[int], row=TOTAL)), "each")
    moved = graph(Outputs[int], function(int, row=TOTAL), consumer="elsewhere")
    assert unservable_nodes(old, moved) == {"each": "its consumer rows.each is removed"}


def test_a_decision_must_choose_among_the_same_labels():
    def graph(**edges):
        flow = Workflow("triage")
        flow.decision(name="sort", edges=edges)(function(str))
        flow.task(name="answer")(function(str))
        return graph_of(flow)

    old, swapped = graph(yes="answer", no=END), graph(no="answer", yes=END)
    assert "now chooses among yes, no, maybe" in obstacle(old, graph(yes="answer", no=END, maybe=END), "sort")
    assert (unservable_nodes(old, swapped), changed(old, swapped)) == ({}, {"sort"})


def test_effects_are_part_of_a_contract_and_an_undo_needs_all_of_them():
    charge, mail = an_effect("charge", row=TOTAL), an_effect("mail")
    old = quote(effects=[charge])
    assert unservable_nodes(old, quote(effects=[an_effect("charge", row=NOTED)])) == {}
    for effects in ([], [an_effect("pay", row=TOTAL)], [an_effect("charge", row=AMOUNT)]):
        assert unservable_nodes(old, quote(effects=effects)).keys() == {"bill", UNDO}
    more = quote(effects=[mail, charge])
    assert unservable_nodes(old, more) == {"bill": "its effect mail is new"}
    assert obstacle(old, more, "bill", replay=True) is None


def test_a_parent_reads_the_contract_of_its_childs_output():
    def parent(row, effects=(), **options):
        child = Workflow("child", input=int)
        child.task(name="estimate", effects=effects, **options)(function(row))
        flow = Workflow("parent", input=list[int])
        flow.fanout("each", over="input", run=child)
        flow.task(name="total")(function(int, each=Outputs[dict]))
        return graph_of(flow)

    old, renamed, extended = parent(TOTAL), parent(AMOUNT), parent(NOTED)
    assert "child.estimate, total is removed" in unservable_nodes(old, renamed)["total"]
    assert output_obstacle(old.children["each"], renamed.children["each"])
    assert not output_obstacle(old.children["each"], extended.children["each"])
    assert changed(old, extended) == {"each", "total"}
    assert changed(old, parent(TOTAL, deadline="1h")) == set()
    assert unservable_nodes(parent(TOTAL, [an_effect("charge")]), old).keys() == {UNDO}


def test_a_subscribers_contract_holds_the_type_of_its_events():
    def graph(payload):
        audit = Consumer("audit")
        audit.subscribe(Workflow("quote").events("run.started"), name="log")(function(None, event=Event[payload]))
        return app_of(audit).graphs["audit.log"]

    assert obstacle(graph(TOTAL), graph(NOTED), "log") is None
    assert "in its event's payload, total is removed" in obstacle(graph(TOTAL), graph(AMOUNT), "log")


def test_a_model_that_holds_many_others_of_its_kind_is_compared_quickly():
    names = [f"Part{number}" for number in range(25)]
    scope = {"BaseModel": BaseModel}
    for name in names:
        exec(
            f"class {name}(BaseModel):\n" + "".join(f"  {other.lower()}: '{other} | None'\n" for other in names), scope
        )
    scope["Part0"].model_rebuild(_types_namespace=scope)
    schema = scope["Part0"].model_json_schema()
    assert schema_changes(schema, scope["Part0"].model_json_schema()) == []
    assert len(meaning_of(schema)) < 100_000
