"""Why a run is not moving, and what to type next."""

from collections.abc import Iterator

from fanfold.queries.common import command, counted
from fanfold.queries.generations import Generation
from fanfold.queries.visits import VisitView
from fanfold.queries.waits import waits
from fanfold_foundation.postgres import Session
from fanfold_schemas.causes import decode_cause
from fanfold_schemas.durations import spoken

Cause = tuple[str, ...]
"""A sentence, then any commands that deal with it."""

_SLOW_SECONDS = 10
_SAMPLED_CHILDREN = 20
_QUOTA_NEWS_SECONDS = 2
_QUOTED_CHARS = 600
"""How much of an error a generation's reason holds."""


def diagnose(
    session: Session, generation: Generation, visits: list[VisitView], root: str | None, open_letters: int
) -> tuple[str, list[str]]:
    letters = _letters(session, generation.run_id) if open_letters else []
    others = list(_causes(session, generation, visits, root, open_letters))
    causes = [*(cause for _, _, cause in letters), *others]
    if not (generation.status == "waiting" and others):  # each wait has a fuller sentence of its own
        nodes = {node for node, _, _ in letters}
        told = [visit.error for visit in visits if visit.node in nodes and visit.failed and visit.error]
        told += [error for _, error, _ in letters] + [cause[0] for cause in others]
        causes[:0] = [(_untold(line, told, nodes),) for line in generation.reason.split("\n")]
    sentences = dict.fromkeys(cause[0] for cause in causes if cause[0])
    return "\n".join(sentences), list(dict.fromkeys(line for cause in causes for line in cause[1:]))


def _untold(line: str, told: list[str], nodes: set[str]) -> str:
    """A line of a generation's reason, less the error that it quotes if a fuller sentence gives that."""
    for quoted in filter(None, (error.partition("\n")[0][:_QUOTED_CHARS] for error in told)):
        if line == quoted:
            return ""
        if line.endswith(f": {quoted}"):
            rest = line.removesuffix(f": {quoted}").partition(" The last")[0].removesuffix(".")
            return "" if any(rest == f"{node!r} failed" for node in nodes) else f"{rest}."
    return line


def _causes(
    session: Session, generation: Generation, visits: list[VisitView], root: str | None, open_letters: int
) -> Iterator[Cause]:
    run_id, status = generation.run_id, generation.status
    if status == "paused":
        yield "", command("resume", run_id)
    elif status == "failed":
        broken = [visit.node for visit in visits if (visit.failed or visit.error) and not visit.node.startswith("@")]
        yield "", command("rerun", root or run_id, **{"from": broken[-1] if broken and not root else None})
    elif status == "blocked":
        yield from _holds(session, generation, visits, root or run_id, open_letters)
    if status in ("running", "waiting", "blocked") and not generation.shadow and any(v.waiting for v in visits):
        for wait in waits(session, run_id=run_id, limit=3):
            timer = f" It times out in {spoken(max(0, wait.seconds_left))}." if wait.seconds_left is not None else ""
            where = "" if wait.run_id == run_id else f" in {wait.run_id}"
            awaited = "a signal" if wait.command else "its timer"
            if wait.command and wait.signals_needed > 1:
                awaited = f"{wait.signals_needed:,} signals, and has {wait.signals:,}"
            yield f"{wait.node}{where} waits for {awaited}.{timer}", *filter(None, [wait.command])
    if status in ("running", "compensating"):
        yield from _stalls(session, generation, any(v.kind == "children" and v.running for v in visits))


def _letters(session: Session, run_id: str) -> list[tuple[str, str, Cause]]:
    """The largest groups, each with its node and its error."""
    groups: list[tuple[str, str, Cause]] = []
    sql = """SELECT class, node, count(*), min(id) FROM ns.letters
             WHERE (run_id = %s OR root = %s) AND closed_at IS NULL GROUP BY 1, 2, summary ORDER BY 3 DESC LIMIT 3"""
    for letter_class, node, count, example in session.rows(sql, [run_id, run_id]):
        error = session.value("SELECT split_part(error, E'\\n', 1) FROM ns.letters WHERE id = %s", [example])
        if letter_class == "exhausted":
            remedy = command("dlq", "redrive", run=run_id)
        else:
            remedy = command("dlq", "show", example)
        sentence = f"{counted(count, f'{letter_class} dead letter')}{f' at {node}' if node else ''}: {error}"
        groups.append((node, error, (sentence, command("dlq", "list", run=run_id), remedy)))
    return groups


def _holds(
    session: Session, generation: Generation, visits: list[VisitView], top: str, open_letters: int
) -> Iterator[Cause]:
    sql = "SELECT halt FROM ns.generations WHERE run_id = %s AND number = %s"
    halt = str(decode_cause(session.value(sql, [generation.run_id, generation.number])))
    sql = "SELECT error FROM ns.items WHERE visit = %s AND state <> 'succeeded' AND state = 'held' LIMIT 1"
    errors = [halt] if halt else [session.value(sql, [visit.id]) for visit in visits if visit.held]
    for error in filter(None, errors):
        if "--budget" in error:
            yield error, command("resume", top, budget="AMOUNT")
        elif "--keep-effects" in error:
            yield error, command("resume", top, keep_effects=True), command("resume", top, redo_effects=True)
        elif "effects resolve" in error:
            yield error, command("effects", "list")
        else:
            yield error, command("resume", top)
    if not errors and not open_letters:
        yield "", command("dlq", "list", run=top), command("resume", top)


def _stalls(session: Session, generation: Generation, has_children: bool) -> Iterator[Cause]:
    sql = f"SELECT id FROM ns.runs WHERE parent = %s AND status = 'running' LIMIT {_SAMPLED_CHILDREN}"
    children = [row[0] for row in session.rows(sql, [generation.run_id])] if has_children else []
    sql = """
        SELECT DISTINCT ON (r.workflow, v.node) v.id, v.node, v.consumer, v.running, v.delayed, v.parked, v.ready,
               coalesce(k.paused, false) AS paused, c.external_slots IS NOT NULL AS external, w.live, w.able
        FROM ns.visits v JOIN ns.runs r ON r.id = v.run_id
        LEFT JOIN ns.consumers c ON c.name = v.consumer
        LEFT JOIN ns.consumer_controls k ON k.name = v.consumer,
        LATERAL (SELECT count(*) AS live,
                        count(*) FILTER (WHERE serving -> v.consumer -> 'nodes' ? (r.workflow || '/' || v.node)) AS able
                 FROM ns.workers WHERE NOT stopped AND expires_at > ns.now() AND serving ? v.consumer) w
        WHERE v.run_id = ANY(%s) AND (v.run_id <> %s OR v.generation = %s)
          AND v.state = 'open' AND v.kind NOT IN ('wait', 'children')
        ORDER BY r.workflow, v.node, v.started_at"""
    for visit in session.dicts(sql, [[generation.run_id, *children], generation.run_id, generation.number]):
        node, consumer = visit["node"], visit["consumer"]
        if visit["paused"]:
            yield f"{node}: the consumer {consumer} is paused.", command("resume", consumer=consumer)
        elif not visit["able"] and not visit["external"]:
            lack = "no compatible worker: those that are live lack this node" if visit["live"] else "no live worker"
            yield f"{node}: the consumer {consumer} has {lack}.", command("worker", "APP", consumer)
        elif visit["running"]:
            yield from _held_back(session, node, consumer)
            # Items are dispatched in order, so the oldest is among the first.
            age = session.value(f"SELECT ns.now() - min(queued_at) FROM {_first('running')}", [visit["id"]])
            if age is not None and age >= _SLOW_SECONDS:
                yield (f"{node}: the oldest step has been in flight for {spoken(age)}.",)
        if visit["delayed"]:
            sql = f"SELECT due_at - ns.now(), split_part(error, E'\\n', 1) FROM {_first('delayed')} ORDER BY 1 LIMIT 1"
            for left, error in session.rows(sql, [visit["id"]]):
                backoff = (
                    f"{counted(visit['delayed'], 'item')} in retry backoff, the next due in {spoken(max(0, left))}"
                )
                yield (f"{node}: {backoff}, after {error}",)
        if visit["parked"] and not visit["running"] + visit["ready"]:
            yield (f"{node}: {counted(visit['parked'], 'item')} behind others with the same concurrency key.",)


def _held_back(session: Session, node: str, consumer: str) -> Iterator[Cause]:
    sql = "SELECT until - ns.now(), reason FROM ns.model_slowdowns WHERE consumer = %s AND until > ns.now()"
    for left, reason in session.rows(sql, [consumer]):
        yield (f"{node}: the consumer {consumer} holds back its model calls for another {spoken(left)}. {reason}",)
    sql = "SELECT name FROM ns.model_quotas WHERE (waiting ->> %s::text)::float8 > ns.now() - %s ORDER BY name"
    for (quota,) in session.rows(sql, [consumer, _QUOTA_NEWS_SECONDS]):
        yield (f"{node}: model calls of the consumer {consumer} wait for the quota {quota!r}.",)


def _first(state: str) -> str:
    return f"(SELECT * FROM ns.items WHERE visit = %s AND state = '{state}' ORDER BY index LIMIT 2000) i"
