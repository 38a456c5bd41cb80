"""What `check`, `graph` and `runbook` say about an app. Nothing here does any I/O."""

import re
import shlex
from collections.abc import Iterator
from typing import Any

from fanfold_consumers.app import App, ConsumerSpec
from fanfold_schemas.durations import spoken
from fanfold_schemas.graph import END, FAIL, INPUT, GraphSpec, NodeSpec
from fanfold_topics.names import ORCHESTRATOR, Names

RUN_TIME_SHARE = 0.3
CHANGES = 3
RULE = (
    "Each node counts once, for the step that follows it. An outside party decides that step at run time if the node "
    "is a wait for a signal, or a decision that an external consumer makes. Otherwise the graph decided it at design "
    "time. That includes a decision made by your code or a model, which can only pick from the graph's whitelist."
)


def decision_report(app: App, changes_in_30_days: dict[str, int] | None = None) -> dict[str, Any]:
    """`changes_in_30_days` is by workflow; None if it could not be looked up."""
    workflows = []
    for name, graph in app.graphs.items():
        steps = [_step(node, app.consumers[node.consumer]) for node in graph.nodes]
        run_time = sum(step["decided"] == "run time" for step in steps) / len(steps)
        changes = None if changes_in_30_days is None else changes_in_30_days.get(name, 0)
        workflows.append(
            {
                "workflow": name,
                "graph": graph.hash,
                "steps": steps,
                "design_time_share": 1 - run_time,
                "run_time_share": run_time,
                "changes_in_30_days": changes,
                "advice": list(_advice(run_time, changes or 0)),
            }
        )
    return {"rule": RULE, "workflows": workflows}


def _step(node: NodeSpec, consumer: ConsumerSpec) -> dict[str, Any]:
    is_signal = node.kind == "wait" and node.output_schema is not None
    is_outside = is_signal or (node.kind == "decision" and consumer.external)
    if is_signal:
        how = "a signal picks an edge" if node.edges else "a signal says whether and when the run goes on"
    elif node.kind == "decision":
        how = f"{'an external consumer' if is_outside else 'its handler'} picks from the whitelist"
    else:
        how = "a timer ends it" if node.kind == "wait" else "what follows is fixed"
    return {
        "node": node.name,
        "kind": node.kind,
        "decided": "run time" if is_outside else "design time",
        "by": "an outside party" if is_outside else "the graph",
        "how": how,
        "edges": {label: "END" if target == END else target for label, target in node.edges.items()},
    }


def _advice(run_time: float, changes: int) -> Iterator[str]:
    if run_time > RUN_TIME_SHARE:
        yield (
            f"Outside parties decide {run_time:.0%} of the steps, which is above {RUN_TIME_SHARE:.0%}. "
            "Consider moving the work that reacts to them to subscribers."
        )
    if changes > CHANGES:
        yield (
            f"The graph has changed {changes} times in 30 days, which is more than {CHANGES}. "
            "Consider moving the steps that keep changing to subscribers, which leave the graph alone."
        )


_SHAPES = {"task": "[%s]", "decision": "{%s}", "fanout": "[[%s]]", "children": "[[%s]]", "wait": "[/%s/]"}


def mermaid(graph: GraphSpec) -> str:
    """A flowchart. Unlabelled arrows are dependencies, and dotted ones are the routes that failures take."""
    links = [link for node in graph.nodes for link in _links(graph, node)]
    lines = [f"{_id(node.name)}{_SHAPES[node.kind] % _quoted(*_caption(node))}" for node in graph.nodes]
    ends = {end for source, _, target in links for end in (source, target)}
    terminals = {INPUT: "input", END: "END", FAIL: "fail"}
    lines += [f"{_id(name)}([{_quoted(text)}])" for name, text in terminals.items() if name in ends]
    lines += [f"{_id(source)} {arrow} {_id(target)}" for source, arrow, target in links]
    return "\n    ".join(["flowchart TD", *lines]) + "\n"


def _caption(node: NodeSpec) -> Iterator[str]:
    yield node.name
    if node.kind == "children":
        yield "child runs"
    if node.timeout:
        yield f"{'timer' if node.output_schema is None else 'timeout'} {spoken(node.timeout)}"
    if node.max_visits:
        yield f"at most {node.max_visits} visits"


def _links(graph: GraphSpec, node: NodeSpec) -> Iterator[tuple[str, str, str]]:
    if node.over:
        yield node.over, f"==>|{_quoted('each')}|", node.name
    needed = (*(each.name for each in node.parameters if not each.carried), *node.after, node.show)
    for source in dict.fromkeys(needed):
        if source in graph.by_name and source not in (*node.gates, node.over):
            yield source, "-->", node.name
    routes = [("-->", label, target) for label, target in node.edges.items()]
    failures = {"error": node.on_error, "timeout": node.on_timeout, "max visits": node.on_max_visits}
    for arrow, label, to in (*routes, ("-->", "then", node.then), *(("-.->", *route) for route in failures.items())):
        if to:
            yield node.name, f"{arrow}|{_quoted(label)}|", to


def _id(name: str) -> str:
    # Bare names could be Mermaid's keywords, such as `end` and `graph`.
    return "finish" if name == END else f"n_{name}"


def _quoted(*lines: str) -> str:
    escaped = (re.sub(r"[^\w ,.-]", lambda found: f"#{ord(found[0])};", line) or " " for line in lines)
    return f'"{"<br>".join(escaped)}"'


def runbook(app: App, namespace: str = "fanfold", owner: str | None = None, respond_within: float | None = None) -> str:
    """Markdown. `owner` and `respond_within` are the orchestrator's."""
    sections = [
        "# Dead-letter runbook",
        "`fanfold dlq status --check` exits non-zero when a letter has been open for longer than its response time.",
    ]
    for consumer in (*app.consumers.values(), ConsumerSpec(ORCHESTRATOR, owner, respond_within)):
        sections += _section(app, consumer, Names(namespace))
    return "\n\n".join(sections) + "\n"


def _section(app: App, consumer: ConsumerSpec, names: Names) -> Iterator[str]:
    own = consumer.name == ORCHESTRATOR
    nodes = [
        f"`{graph.workflow}.{node.name}`"
        for graph in app.graphs.values()
        for node in graph.nodes
        if node.consumer == consumer.name
    ]
    redrive = f"{consumer.redrive_limit}, by a person"
    if consumer.redrive_after is not None:
        redrive = f"{consumer.redrive_limit}, automatically after {spoken(consumer.redrive_after)}"
    unowned = f"Nobody: set `{'FANFOLD_OWNER' if own else 'owner='}`"
    untimed = f"None: set `{'FANFOLD_RESPOND_WITHIN' if own else 'respond_within='}`"
    facts = {
        "Topic": f"`{names.dlq(consumer.name)}`",
        "Lag shows on the group": f"`{names.triage_group(consumer.name)}`",
        "Owner": _plain(consumer.owner) if consumer.owner else unowned,
        "Response time": spoken(consumer.respond_within) if consumer.respond_within else untimed,
        "Redrive limit": "Its letters are never redriven" if own else redrive,
        "Nodes": ", ".join(nodes),
    }
    yield f"## `{consumer.name}`"
    yield "\n".join(f"- {fact}: {value}" for fact, value in facts.items() if value)
    yield "\n".join(["| Class | Cause | Way out |", "|---|---|---|", *(_ORCHESTRATOR_ROWS if own else _ROWS)])
    which = f"--consumer {shlex.quote(consumer.name)}"
    commands = [f"list {which} --group-by error", "show LETTER"]
    if not own:
        commands += [f"redrive {which} --dry-run", f"redrive {which} --why REASON"]
    commands += ["resolve LETTER --retry --why REASON", "discard LETTER --why REASON"]
    yield "\n".join(["```sh", *(f"fanfold dlq {command}" for command in commands), "```"])


_ROWS = (
    "| `poison` | The record cannot be decoded | Fix its producer, then discard |",
    "| `invalid` | `Reject`, failed validation, missing ids or an unknown edge | Resolve with `--retry`, `--input` or "
    "`--output`, or discard |",
    "| `exhausted` | Out of attempts: errors, timeouts or crashes | Fix the cause, then redrive |",
)
_ORCHESTRATOR_ROWS = (
    _ROWS[0],
    "| `invalid` | A refused trigger or signal, or a stale or orphan result | Resolve a trigger or signal with "
    "`--retry`, or discard |",
)


def _plain(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&~!$])", r"\\\1", " ".join(text.split()))
