"""What the ledger's SQL still decides: the fence, the comparison of versions, and what a worker may write."""

import contextlib
import json
import threading

import psycopg
import pytest
from harness import Cluster, namespace_on, until

from fanfold import Context, Workflow
from fanfold_consumers.effects import statements
from fanfold_consumers.ports.ledger import Completion
from fanfold_foundation.postgres import Database
from fanfold_schemas.effects import rules
from fanfold_schemas.effects.rows import Caller, CallReport, EffectRequest
from fanfold_schemas.ids import new_id


@pytest.fixture(scope="module")
def steps(servers, tmp_path_factory):
    """A worker's session, and the steps of two runs that are under way and of one that has ended."""
    flow, began, release = Workflow("flow", input=str, owner="tests", respond_within="1h"), {}, threading.Event()

    @flow.task()
    def stay(input: str, ctx: Context) -> None:
        began[input] = Caller(ctx.step_id, "worker", ctx.traceparent, "live", 1, 1)
        assert input == "ended" or release.wait(120)

    with (
        namespace_on(servers, worker_timeout=20) as settings,
        Cluster(settings, tmp_path_factory.mktemp("ledger")) as cluster,
        contextlib.closing(Database(settings, "worker")) as database,
        database.session() as session,
    ):
        client = cluster.serve(flow)
        client.run(flow, "ended", timeout=60)
        client.trigger(flow, "live", run_id="live"), client.trigger(flow, "other")
        until(lambda: len(began) == 3)
        yield session, began
        release.set()


def request(key=None):
    return EffectRequest("charge", key or new_id(), "", None, b"{}", False, False, "undo", None)


def claimed(session, caller):
    return statements.claim(session, [(caller, new_id(), request(), False)])[0].effect.row


def test_a_group_of_claims_gets_an_answer_each_and_is_safe_to_repeat(steps):
    session, callers = steps
    live, shared = callers["live"], request()
    claims = [(live, "a", shared), (callers["ended"], "b", request()), (live, "c", shared), (live, "d", request())]
    claims = [(*claim, False) for claim in claims]
    answers = statements.claim(session, claims)
    assert [(each.saved, each.allowed) for each in answers] == [
        (True, True),
        (False, False),
        (False, True),
        (True, True),
    ]
    again = statements.claim(session, claims)
    assert not any(each.saved for each in again)
    assert [each.effect and each.effect.row.holder for each in again] == ["a", None, "a", "d"]


def test_the_seed_of_a_run_from_the_first_release_is_derived_as_it_was_then(steps, servers):
    session, callers = steps
    with psycopg.connect(servers.database_url, autocommit=True) as owner:
        owner.execute(f"UPDATE {session.namespace}.runs SET created_at = created_at - 3600 WHERE id = 'live'")
    row = claimed(session, callers["live"])
    sql = """SELECT left(encode(sha256(convert_to(json_build_array(id, created_at, 'stay', 'charge', %s::text)::text,
                                                  'UTF8')), 'hex'), 32) FROM ns.runs WHERE id = 'live'"""
    assert row.seed == session.value(sql, [row.key])


def test_a_change_needs_the_version_and_a_current_step_of_the_same_tree(steps):
    session, callers = steps
    row = claimed(session, callers["live"])
    after = rules.note_other_arguments(row, request()._replace(arguments=b'{"text":"\\u0000"}'))
    changes = [(callers[name], row, after) for name in ("ended", "other", "live", "live")]
    answers = statements.change(session, [*changes, (callers["live"]._replace(mode="shadow"), row, after)])
    assert [each.saved for each in answers[:2] + answers[4:]] == [False] * 3
    [saved] = [each.effect.row for each in answers if each.saved]
    assert saved == after._replace(version=row.version + 1)
    assert not statements.change(session, changes[2:3])[0].saved


def test_a_group_of_completions_saves_those_that_are_not_stale(steps):
    session, callers = steps
    rows = [claimed(session, callers["live"]) for _ in range(3)]
    statements.change(session, [(callers["live"], rows[1], rows[1]._replace(error="changed"))])
    reports = [CallReport(row.holder, 0, "make", "succeeded", b"1") for row in rows]
    completions = [
        Completion(r.holder, row, rules.complete(row, r), True) for row, r in zip(rows, reports, strict=True)
    ]
    stale = statements.complete(session, completions)
    assert [each and each.row.error for each in stale] == [None, "changed", None]
    sql = "SELECT state, made_at >= claimed_at FROM ns.effects WHERE id = ANY (%s) ORDER BY id"
    assert session.rows(sql, [[row.id for row in rows]]) == [("made", True), ("claimed", None), ("made", True)]


def test_a_worker_can_neither_write_the_tables_nor_resolve_an_effect(steps):
    session, callers = steps
    live = callers["live"]
    for sql in ("DELETE FROM ns.effects", "UPDATE ns.effects SET state = 'made'", "UPDATE ns.runs SET status = ''"):
        with pytest.raises(psycopg.errors.InsufficientPrivilege):
            session.execute(sql)

    doubted, manual = claimed(session, live), claimed(session, live)
    changes = [
        (live, doubted, rules.escalate(doubted)),
        (live, manual, rules.leave_to_person(manual._replace(state="made"))),
    ]
    doubted, manual = (each.effect.row for each in statements.change(session, changes))
    verdicts = [(doubted, "not_made"), (doubted, "made"), (manual, "undone"), (manual, "kept")]
    for row, state in verdicts:
        after = row._replace(state=state, needs_person_since=None, resolved_by="a worker")
        assert not statements.change(session, [(live, row, after)])[0].saved
        assert statements.complete(session, [Completion(row.holder, row, after, False)])[0].row == row

    row = claimed(session, live)
    changed = {"resolved_by": "a worker", "seed": "another", "key": "another"}
    asked = {"id": row.id, "version": row.version, "step_id": live.step_id, "mode": "live", "seen_generation": 1}
    sql = "SELECT saved, (effect).resolved_by, (effect).seed, (effect).key FROM ns.change_effects(%s::json)"
    found = session.rows(sql, [json.dumps([{**asked, "request": "1", "changed": changed}])])
    assert found == [(True, None, row.seed, row.key)]
