"""New generations of a run."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypedDict, Unpack

from fanfold.client.backend import Backend, encode, new_command
from fanfold.client.input_edits import edited
from fanfold.client.steps import Steps
from fanfold.client.triggers import check_input
from fanfold.queries.common import command, graph_of, loaded
from fanfold.queries.generations import Generation, find_generation, find_visit, stored_input
from fanfold_foundation.postgres import Session
from fanfold_schemas import values
from fanfold_schemas.commands import Body, EffectPolicy, build
from fanfold_schemas.errors import NotFound, Refused
from fanfold_schemas.graph import GraphSpec


class RerunOptions(TypedDict, total=False):
    start: str | None
    """The node to run from. `NODE.CHILD_NODE` reaches into child runs."""
    items: Sequence[str]
    """Only the items of `start` with these keys."""
    set: Mapping[str, Any] | None
    """Changes to the input, by dotted path."""
    reuse: Sequence[str]
    """Nodes that keep their outputs although the input has changed."""
    shadow: bool
    effects: EffectPolicy | None
    by: str | None
    why: str


@dataclass(frozen=True)
class Prepared:
    base: Generation
    graph: GraphSpec
    input: bytes | None
    """None if it is unchanged."""


@dataclass(frozen=True)
class RerunReport:
    started: dict[str, int]
    """The new generation, by run."""
    refused: dict[str, str]


def rerun(backend: Backend, run_id: str, **options: Unpack[RerunOptions]) -> Steps[int]:
    """Start a new generation of a run, and return its number."""
    body = yield from _body(backend, run_id, options)
    report = yield from _start(backend, {run_id: body}, options)
    if report.refused:
        raise Refused(report.refused[run_id])
    return report.started[run_id]


def rerun_many(backend: Backend, run_ids: Sequence[str], **options: Unpack[RerunOptions]) -> Steps[RerunReport]:
    """Rerun each of these runs. One that is refused does not stop the others."""
    bodies, refused = {}, {}
    for run_id in dict.fromkeys(run_ids):
        try:
            bodies[run_id] = yield from _body(backend, run_id, options)
        except (Refused, NotFound) as error:
            refused[run_id] = str(error)
        yield 0
    report = yield from _start(backend, bodies, options)
    return RerunReport(report.started, refused | report.refused)


def _start(backend: Backend, bodies: dict[str, Body], options: RerunOptions) -> Steps[RerunReport]:
    commands = [new_command(body, options.get("by"), options.get("why", "")) for body in bodies.values()]
    yield from backend.send(commands)
    answers = yield from backend.answers([each.id for each in commands], "rerun")
    report = RerunReport({}, {})
    for run_id, sent, (refusal, answer) in zip(bodies, commands, answers, strict=True):
        # A parent that still waits for the named children passes the rerun on to them.
        passed_on = yield from backend.answers([f"{sent.id}:{each}" for each in answer.get("children", ())], "rerun")
        if refusal := refusal or " ".join(each.refusal for each in passed_on if each.refusal):
            report.refused[run_id] = refusal
        else:
            report.started[run_id] = answer["generation"]
    return report


def _body(backend: Backend, run_id: str, options: RerunOptions) -> Steps[Body]:
    data = (yield from backend.read(lambda session: prepare(session, run_id, options))).input
    value = None if data is None else (yield from backend.stow(run_id, data))
    shadow, effects = options.get("shadow", False), options.get("effects")
    return build("rerun", run_id=run_id, scope=scope_of(options), input=value, shadow=shadow, effects=effects)


def scope_of(options: RerunOptions) -> dict[str, Any]:
    return {"start": options.get("start"), "items": options.get("items", ()), "reuse": options.get("reuse", ())}


def prepare(session: Session, run_id: str, options: RerunOptions) -> Prepared:
    if unknown := options.keys() - RerunOptions.__annotations__.keys():
        raise TypeError(f"{min(unknown)!r} is not an option of a rerun")
    base = find_generation(session, run_id)
    latest = session.value("SELECT graph FROM ns.workflows WHERE name = %s", [base.graph.workflow])
    graph = graph_of(session, latest) if latest else base.graph
    _check_items(session, base, options)
    if not options.get("shadow"):
        _check_ancestors(session, base)
    if not (changes := options.get("set")):
        return Prepared(base, graph, None)
    before = loaded(session, stored_input(session, run_id, base.number))
    unchanged = encode(before, "input")
    data = encode(edited(values.parse(unchanged), changes, graph.input_schema), "input")
    check_input(session, graph, data)
    return Prepared(base, graph, None if data == unchanged else data)


def _check_ancestors(session: Session, base: Generation) -> None:
    """Whatever is made under a compensated generation is undone as a late effect."""
    sql = """SELECT (ns.compensating_generation(r.parent, g.parent_generation)).run
             FROM ns.runs r JOIN ns.generations g ON g.run_id = r.id WHERE r.id = %s AND g.number = %s"""
    if ancestor := session.value(sql, [base.run_id, base.number]):
        raise Refused(
            f"Run {base.run_id!r} is part of {ancestor!r}, whose effects have been taken back, so any new ones would "
            f"be undone too. Run that again instead: {command('rerun', ancestor)}"
        )


def _check_items(session: Session, base: Generation, options: RerunOptions) -> None:
    """The orchestrator never reads a run's items by key, so it would start a generation that changes nothing."""
    node, keys = (options.get("start") or "").partition(".")[0], list(options.get("items", ()))
    spec = base.graph.by_name.get(node)
    if not (keys and spec and spec.is_wide):
        return
    visit = find_visit(session, base, node) or {}
    sql = """SELECT key, bool_or(serial IS NOT NULL) FROM ns.items WHERE key = ANY(%s) AND visit IN (
                 SELECT data FROM ns.visits WHERE run_id = %s AND generation = %s AND node = %s
             ) GROUP BY key"""
    passed_on = dict(session.rows(sql, [keys, base.run_id, base.number, node]))
    if unknown := set(keys) - passed_on.keys():
        raise Refused(f"The node {node!r} has no item {min(unknown)!r}. Name an item by its key, not its index.")
    awaited = spec.kind == "children" and visit.get("state") == "open"
    in_place = awaited and not (options.get("shadow") or options.get("set"))
    if in_place and (taken := [key for key in keys if passed_on[key]]):
        raise Refused(
            f"The fan-out over {node!r} has already taken the output of {taken[0]!r}, and would not see a new one. "
            f"Rerun it once {node!r} has ended."
        )
