"""What a rerun or a deploy has at stake among subscribers' effects, as far as graphs and subscriptions can tell."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from fanfold.client.effect_plans import STANDS, Outlook, PlannedEffects
from fanfold_consumers.app import App
from fanfold_foundation.catalog import current_graph, graph_by_hash
from fanfold_foundation.postgres import Session
from fanfold_schemas.effects.places import key_sources
from fanfold_schemas.graph import GraphSpec
from fanfold_schemas.subjects import first_name

_ASKS = "A call that may repeat one blocks and asks."
_IN_WORDS: dict[Outlook, str] = {
    "compared": "They are not made again. One whose arguments or item have changed is updated, or its delivery asks.",
    "rekeyed": f"The items of their events get other keys. {_ASKS}",
    "unlisted": f"The subscriber no longer lists them or reads their events, or the events' node is gone. {_ASKS}",
}
_SELECTIONS = """
    SELECT k.identity, s.name, s.workflow, s.types, s.node, k.effects, s.consumer
    FROM ns.subscriptions s JOIN ns.known_subscribers k USING (name)"""
_COUNTS = f"""
    SELECT s.subscriber, e.name, s.workflow, s.type, s.nodes, count(*)
    FROM ns.subjects s JOIN ns.effects e ON e.subject = s.id WHERE {STANDS} AND ({{which}})
    GROUP BY 1, 2, 3, 4, 5 ORDER BY 1, 2"""


class _Reads(NamedTuple):
    """Which events a subscriber reads, and which effects it lists."""

    name: str
    workflow: str | None
    types: list[str]
    node: str | None
    effects: list[str]
    consumer: str


class _Group(NamedTuple):
    """A subscriber's effects of one name, for events that differ only in their runs, laps and items."""

    subscriber: str
    name: str
    workflow: str
    type: str
    nodes: Sequence[tuple[str, GraphSpec]]
    effects: int


def plan_subscriber_effects(session: Session, run_id: str, is_child: bool, graph: GraphSpec) -> list[PlannedEffects]:
    """For a rerun on `graph`."""
    selections, counts = _selections(session), Counter[tuple[str, str, Outlook]]()
    for group in _groups(session, "e.cause = %s" if is_child else "s.tree = %s", [run_id]):
        reads = selections.get(group.subscriber)
        own = group._replace(nodes=group.nodes[-1:]) if is_child else group
        counts[reads.name if reads else group.subscriber, group.name, _outlook(own, graph, reads)] += group.effects
    return [PlannedEffects(node, name, count, how, _IN_WORDS[how]) for (node, name, how), count in counts.items()]


def subscriber_effects_put_at_stake(session: Session, app: App) -> dict[str, list[PlannedEffects]]:
    """By the subscriber's workflow if the app has it, and otherwise by that of the causing runs."""
    before = _selections(session)
    deployed = {consumer.name for declared in app.declarations.values() for consumer in declared.consumers}
    after = {identity: reads for identity, reads in before.items() if reads.consumer not in deployed}
    for each in app.subscriptions.values():
        effects = sorted(app.graphs[each.name].nodes[0].effects)
        after[each.identity] = _Reads(each.name, each.workflow, sorted(each.types), each.node, effects, each.consumer)
    reselected = [identity for identity, reads in before.items() if reads != after.get(identity)]
    reshaped = [
        name for name, graph in app.graphs.items() if before and _is_reshaped(current_graph(session, name), graph)
    ]
    which = "s.subscriber = ANY (%s) OR s.nodes -> 0 ->> 1 IN (SELECT hash FROM ns.graphs WHERE workflow = ANY (%s))"
    counts = Counter[tuple[str, str, str, Outlook]]()
    # Counting reads every subject, which most deploys are spared.
    for group in _groups(session, which, [reselected, reshaped]) if reselected or reshaped else ():
        top = group.nodes[0][1].workflow
        previous, reads = current_graph(session, top), after.get(group.subscriber)
        if previous and _outlook(group, previous, before.get(group.subscriber)) == "compared":
            name = (reads or before[group.subscriber]).name
            if (outlook := _outlook(group, app.graphs.get(top, previous), reads)) != "compared":
                counts[name if name in app.graphs else top, name, group.name, outlook] += group.effects
    found: dict[str, list[PlannedEffects]] = {}
    for (workflow, node, name, outlook), count in counts.items():
        found.setdefault(workflow, []).append(PlannedEffects(node, name, count, outlook, _IN_WORDS[outlook]))
    return found


def _selections(session: Session) -> dict[str, _Reads]:
    return {
        identity: _Reads(name, workflow, sorted(types), node, sorted(effects), consumer)
        for identity, name, workflow, types, node, effects, consumer in session.rows(_SELECTIONS)
    }


def _groups(session: Session, which: str, params: Sequence[object]) -> Iterator[_Group]:
    for subscriber, name, workflow, kind, nodes, count in session.rows(_COUNTS.format(which=which), params):
        named = [(node, graph) for node, each in nodes if (graph := graph_by_hash(session, each))]
        yield _Group(subscriber, name, workflow, kind, named, count)


def _is_reshaped(previous: GraphSpec | None, graph: GraphSpec) -> bool:
    def shape(top: GraphSpec) -> list[object]:
        return [
            (each.workflow, node.name, node.formerly, key_sources(each, node.name))
            for each in top.tree()
            for node in each.nodes
        ]

    return previous is not None and shape(previous) != shape(graph)


def _outlook(group: _Group, graph: GraphSpec, reads: _Reads | None) -> Outlook:
    if reads is None or group.name not in reads.effects:
        return "unlisted"
    outlook: Outlook = "compared"
    now = ""
    for depth, (node, before) in enumerate(group.nodes, 1):
        now = next((name for name in graph.by_name if first_name([before, graph], name) == node), "")
        is_last = depth == len(group.nodes)
        if (node and not now) or not (is_last or now in graph.children):
            return "unlisted"
        if (not is_last or group.type.startswith("item.")) and key_sources(before, node) != key_sources(graph, now):
            outlook = "rekeyed"
        graph = graph if is_last else graph.children[now]
    is_read = reads.workflow == group.workflow and group.type in reads.types and reads.node in (None, now)
    return outlook if is_read else "unlisted"
