"""Effects in real runs, counted where they arrive."""

import contextlib

import psycopg
import pytest
from apps.effects_desk import APP, job, open_desk, order
from harness import until

from fanfold import Refused, Workflow, effect
from fanfold.workflow.loader import load_app
from fanfold_consumers.worker.service import Worker
from fanfold_foundation.postgres import Database

tallied = []


@effect
async def tally(number: int) -> int:
    tallied.append(number)
    return number


@tally.undo
async def untally(result: int) -> None:
    tallied.append(-result)


@pytest.fixture(scope="module")
def shared_desk(servers, tmp_path_factory):
    with open_desk(servers, tmp_path_factory.mktemp("effects"), worker_timeout=20) as desk:
        worker = desk.cluster._start(Worker(load_app(str(APP)), desk.cluster.settings))
        until(worker.service.ready.is_set)
        yield desk


@pytest.fixture
def desk(shared_desk):
    yield shared_desk
    shared_desk.reset()


# Once


def test_a_retry_gets_the_recorded_results_and_its_other_arguments_are_reported(desk, caplog):
    desk.receiver.plan("pass on", 500)
    run = desk.run("shop", job(a="book x, charge try-ATTEMPT, pass on"))
    assert desk.receiver.writes == ["book x", "charge try-1"]
    assert len(desk.receiver.calls) == 2
    assert desk.client.output(run, "act") == [[1, 2, 0]]
    assert [each.differing_arguments for each in desk.client.effects(run)] == [None, {"value": "try-2"}]
    assert "already made with other arguments" in caplog.text


@pytest.mark.parametrize(
    ("workflow", "input", "owner"),
    [
        ("shop", job(a="book x same", b="book x same"), "belongs to the item"),
        ("shop", job(a="book x, book y"), "twice in one step"),
        ("looping", order("book x same"), "belongs to visit 1"),
        ("batched", job(a="book x same", b="", c="", d="", e="book y same"), "another batch"),
    ],
)
def test_a_shared_key_is_a_conflict(desk, workflow, input, owner):
    [error] = desk.errors(desk.run(workflow, input, "blocked"))
    assert error.startswith("EffectConflict") and owner in error
    assert desk.receiver.writes == ["book x"]


def test_each_lap_and_each_key_is_an_effect_of_its_own(desk):
    desk.run("looping", order("book x"))
    desk.run("shop", job(a=f"mail y {'k' * 5000}1, mail y {'k' * 5000}2, mail y \0"))
    assert desk.receiver.writes == ["book x"] * 2 + ["mail y"] * 3


@pytest.mark.parametrize(
    ("workflow", "line", "remedy"), [("shop", "stray x", "Add effects=[stray]"), ("batched", "book x", "with key=")]
)
def test_an_unlisted_effect_and_a_keyless_one_in_a_batch_are_refused(desk, workflow, line, remedy):
    [error] = desk.errors(desk.run(workflow, job(a=line), "blocked"))
    assert remedy in error
    assert desk.receiver.calls == []


def test_a_split_batch_repeats_nothing(desk):
    desk.receiver.plan("pass on", 500, 500, 500)
    desk.run("batched", job(a="book a a", b="book b of-b", c="book c c", d="book d of-d, pass on"))
    assert desk.receiver.writes == ["book a", "book b", "book c", "book d"]


def test_a_refused_call_is_made_again_and_an_idempotent_one_that_was_cut_off_keeps_its_key(desk):
    desk.receiver.plan("book x", 500)
    desk.receiver.plan("charge try-1", "drop")
    desk.run("shop", job(a="book x", b="charge try-ATTEMPT"))
    assert sorted(desk.receiver.writes) == ["book x", "charge try-1"]
    first, second = (call for call in desk.receiver.calls if call[0].startswith("charge"))
    assert first == second


@pytest.mark.parametrize(("turn", "verdict", "calls"), [("drop", "made", 1), (504, "not_made", 2)])
def test_a_call_that_was_cut_off_waits_for_a_person(desk, turn, verdict, calls):
    desk.receiver.plan("book x", turn)
    run = desk.run("shop", job(a="book x"), "blocked")
    [doubt] = desk.client.effects(run, needs_person=True)
    assert f"fanfold effects resolve {doubt.id} made" in desk.client.get(run).reason
    assert desk.cluster.sql("SELECT ns.effects_pending(ARRAY[%s, 'other']) AS run", run) == [{"run": run}]
    desk.client.resume(run)
    desk.reach(run, "blocked")
    with pytest.raises(Refused, match="made or not_made"):
        desk.client.resolve_effect(doubt.id, "undone")

    desk.client.resolve_effect(doubt.id, verdict, 1 if verdict == "made" else None)
    desk.reach(run, "succeeded")
    assert desk.client.output(run, "act") == [[1]]
    assert (desk.receiver.writes, len(desk.receiver.calls)) == (["book x"], calls)
    assert desk.cluster.sql("SELECT ns.effects_pending(ARRAY[%s])", run) == []


def test_a_result_that_does_not_fit_can_be_given_again(desk):
    desk.receiver.plan("book x", "drop")
    run = desk.run("shop", job(a="book x"), "blocked")
    desk.resolve(run, "made")
    desk.reach(run, "blocked")
    assert "made --result JSON" in desk.client.get(run).reason
    desk.client.resolve_effect(desk.client.effects(run)[0].id, "made", 7)
    assert desk.client.output(desk.reach(run, "succeeded"), "act") == [[7]]


def test_a_timeout_does_not_cut_an_effect_and_the_retry_waits_for_it_off_the_clock(desk):
    gate = desk.receiver.gate("charge x")
    run = desk.client.trigger("hasty", job(a="charge x, charge y y"))
    waited = """SELECT 1 FROM ns.items i JOIN ns.visits v ON v.id = i.visit
                WHERE v.run_id = %s AND i.attempt = 2 AND i.state = 'running' AND i.queued_at < ns.now() - 1"""
    until(lambda: desk.cluster.sql(waited, run))
    assert desk.receiver.writes == ["charge x"]
    gate.opened.set()
    desk.reach(run, "succeeded")
    assert [request for request, _ in desk.receiver.calls] == ["charge x", "charge y"]


def test_a_call_that_hangs_is_at_last_treated_as_lost(desk):
    desk.receiver.gate("charge x")
    run = desk.client.trigger("hasty", job(a="charge x"))
    until(lambda: desk.receiver.writes)
    desk.cluster.sql("UPDATE ns.effects SET held_since = held_since - 601 WHERE run_id = %s", run)
    desk.reach(run, "succeeded")
    assert (desk.receiver.writes, len(desk.receiver.calls)) == (["charge x"], 2)


@pytest.mark.parametrize("name", ["insert", "append"])
def test_a_transactional_effect_commits_with_its_record_or_not_at_all(desk, name):
    desk.receiver.plan("inserting x", "drop")
    gate = desk.receiver.gate("inserting x")
    desk.receiver.plan("pass on", 500)
    run = desk.client.trigger("shop", job(a=f"{name} x, pass on"))
    gate.wait()
    assert desk.rows() == []
    its_own = "SELECT pg_terminate_backend(pid, 5000) FROM pg_locks WHERE relation = 'ns.shop_rows'::regclass"
    assert len(desk.cluster.sql(its_own)) == 1
    gate.opened.set()
    desk.reach(run, "succeeded")
    assert desk.rows() == ["x"]


def test_a_worker_can_neither_write_the_ledger_nor_claim_for_a_step_that_is_over(desk):
    run = desk.run("shop", job(a="book x"))
    [made] = desk.client.effects(run)
    visit, index, attempt = made.step_id.split(".")
    claim = f"""[{{"intent": "claim", "mode": "live", "visit": {visit}, "index": {index}, "attempt": {attempt},
                   "name": "book", "key": "another"}}]"""
    with contextlib.closing(Database(desk.cluster.settings, "worker")) as database, database.session() as session:
        assert session.rows("SELECT granted, allowed FROM ns.change_effects(%s::json)", [claim]) == [(False, False)]
        for sql in ("DELETE FROM ns.effects", "SELECT ns.resolve_effect(1, 'run', 'made', NULL, 'me', '')"):
            with pytest.raises(psycopg.errors.InsufficientPrivilege):
                session.execute(sql)


# Compensation


def test_a_failed_run_undoes_in_reverse_order_each_with_its_own_retries(desk):
    for undo in ("unbook x", "refund x", "unfile x"):
        desk.receiver.plan(undo, 500, 500)
    run = desk.run("shop", job(True, a="book x, insert x, ship x, charge x, mail x, file x"), "failed")
    assert desk.receiver.writes[5:] == ["unfile x", "refund x", "unbook x"]
    assert desk.rows() == []
    assert (desk.states(run)["ship x"], desk.states(run)["mail x"]) == ("manual", "made")
    [manual] = desk.client.effects(run, needs_person=True)
    assert manual.what_to_do.startswith(f"Call the courier. Then: fanfold effects resolve {manual.id} undone")
    desk.resolve(run, "undone")
    assert desk.client.effects(run, needs_person=True) == []


def test_an_undo_that_keeps_failing_holds_back_the_earlier_ones_until_it_is_settled(desk, monkeypatch):
    monkeypatch.setattr("fanfold_consumers.effects.undoing._BACKOFFS", ())
    desk.receiver.plan("refund x", *[500] * 20)
    run = desk.client.trigger("shop", job(True, a="book x, charge x"))
    failures = "SELECT error FROM ns.attempts WHERE visit IN (SELECT id FROM ns.visits WHERE run_id = %s AND node = %s)"
    error = until(lambda: desk.cluster.sql(failures, run, "@undo"))[0]["error"]
    stuck = desk.client.effects(run)[1]
    assert f"fanfold effects resolve {stuck.id} undone" in error
    assert desk.receiver.writes == ["book x", "charge x"]

    def settled():
        with contextlib.suppress(Refused):  # while the next attempt is under way
            return desk.client.resolve_effect(stuck.id, "kept")

    until(settled)
    assert desk.states(desk.reach(run, "failed")) == {"book x": "undone", "charge x": "kept"}


def test_an_undo_that_rejects_goes_to_a_person_and_the_others_go_on(desk):
    run = desk.run("shop", job(True, a="charge x, book final"), "failed")
    assert desk.states(run) == {"charge x": "undone", "book final": "manual"}
    assert desk.client.effects(run, needs_person=True)[0].error == "Reject: it cannot be unbooked"


def test_cancel_needs_a_choice_once_there_is_something_to_undo(desk):
    for undo in (False, True):
        gate = desk.receiver.gate("pass on")
        run = desk.client.trigger("shop", job(a=f"book {undo}, pass on, book never never"))
        gate.wait()
        with pytest.raises(Refused, match="--undo"):
            desk.client.cancel(run)
        desk.client.cancel(run, undo=undo)
        gate.opened.set()
        desk.reach(run, "cancelled")
    assert desk.receiver.writes == ["book False", "book True", "unbook True"]


def test_compensation_waits_for_a_call_that_is_under_way(desk):
    gate = desk.receiver.gate("book last", after_write=False)
    run = desk.client.trigger("shop", job(a="charge first, book last"))
    gate.wait()
    desk.client.cancel(run, undo=True)
    until(lambda: desk.cluster.sql("SELECT 1 FROM ns.effects WHERE owed_run = %s", run))
    gate.opened.set()
    desk.reach(run, "cancelled")
    assert desk.receiver.writes == ["charge first", "book last", "unbook last", "refund first"]


def test_compensation_settles_an_idempotent_doubt_and_leaves_any_other_to_a_person(desk):
    desk.receiver.plan("book x", "drop")
    desk.receiver.plan("charge x", "drop", "drop", "drop")
    run = desk.run("shop", job(a="book x", b="charge x"), "blocked")
    desk.client.cancel(run, undo=True)
    assert desk.states(desk.reach(run, "cancelled")) == {"book x": "in_doubt", "charge x": "undone"}
    desk.resolve(run, "made", 1)
    until(lambda: desk.states(run)["book x"] == "undone")
    assert desk.receiver.writes[2:] == ["refund x", "unbook x"]
    assert desk.cluster.sql("SELECT * FROM ns.late_effects") == []


def test_what_was_undone_is_made_again_under_a_new_idempotency_key(desk):
    run = desk.run("shop", job(True, a="charge x"), "failed")
    assert desk.rerun(run, {"fail": False}, start="close") == ["charge x"]
    assert desk.receiver.writes == ["charge x", "refund x", "charge x"]


def test_discarding_a_letter_undoes_none_of_many_effects_and_failing_undoes_them_all(desk):
    flow = Workflow("many", input=list[int], owner="shop", respond_within="1h")

    @flow.fanout(over="input", effects=[tally])
    async def count(number: int) -> int:
        return await tally(number) if number else 1 // number

    flow.wait("end", after=count, payload=str, edges={"end": "@end"})
    desk.cluster.worker(flow)
    run = desk.run("many", list(range(2501)), "blocked")
    desk.client.discard(run_id=run)
    desk.client.wait(run, until="waiting", timeout=60)
    assert sorted(tallied) == list(range(1, 2501))
    desk.client.cancel(run, undo=True)
    desk.reach(run, "cancelled")
    assert sorted(tallied[2500:]) == list(range(-2500, 0))


# Running again


def test_a_rerun_writes_only_what_changed_and_its_shadow_writes_nothing(desk):
    before = {f"d{number}": f"file {number}, book {number}" for number in range(20)}
    after = job(**before | {"d3": "file three, book 3", "new": "file new"})
    run = desk.run("shop", job(**before))
    assert desk.rerun(run) == []

    ledger = desk.cluster.sql("SELECT * FROM ns.effects ORDER BY id")
    assert desk.rerun(run, after, shadow=True) == []
    assert desk.cluster.sql("SELECT * FROM ns.effects ORDER BY id") == ledger
    nodes = desk.client.diff(run, 2, 3).nodes
    assert (nodes["orders"].changed, nodes["act"].same, nodes["act"].not_evaluated) == (1, 19, 2)

    assert sorted(desk.rerun(run, after)) == ["file new", "refile 3 as three"]
    assert desk.rerun(run) == []


def test_changed_arguments_without_an_update_wait_for_keep_or_redo(desk):
    run = desk.run("shop", job(a="charge old, mail old"))
    assert desk.rerun(run, job(a="charge new, mail new"), "blocked") == []
    assert f"fanfold resume {run} --keep-effects" in desk.client.get(run).reason
    desk.client.resume(run, effects="keep")
    desk.reach(run, "succeeded")
    assert desk.rerun(run) == []
    assert len(desk.receiver.writes) == 2
    assert desk.rerun(run, effects="redo") == ["refund old", "charge new", "mail new"]


@pytest.mark.parametrize(("verdict", "writes"), [("undone", ["ship old", "ship new"]), ("kept", ["ship old"])])
def test_redoing_a_manual_effect_waits_for_its_undo(desk, verdict, writes):
    run = desk.run("shop", job(a="ship old"))
    assert desk.rerun(run, job(a="ship new"), "blocked", effects="redo") == []
    desk.resolve(run, verdict)
    desk.reach(run, "succeeded")
    assert desk.receiver.writes == writes


def test_an_update_that_was_cut_off_is_in_doubt(desk):
    run = desk.run("shop", job(a="file old"))
    desk.receiver.plan("refile old as new", "drop")
    desk.rerun(run, job(a="file new"), "blocked")
    desk.resolve(run, "made")
    assert desk.states(desk.reach(run, "succeeded")) == {"file new": "made"}
    assert len(desk.receiver.calls) == 2


def test_a_new_signal_token_is_no_change_and_a_skipped_node_leaves_its_effects_over(desk):
    run = desk.run("asking", order("book link/TOKEN"))
    assert desk.rerun(run) == []
    [undo] = desk.rerun(run, {"do": []}, effects="redo")
    assert undo.startswith("unbook link/fft_")


def test_a_rerun_that_fails_leaves_the_earlier_generations_effects_alone(desk):
    run = desk.run("shop", job(a="book old, ship old, charge old"))
    changed = job(True, a="book old, ship old, charge new", b="book new")
    writes = desk.rerun(run, changed, "failed", effects="redo")
    assert sorted(writes) == ["book new", "charge new", "refund old", "unbook new"]
    assert desk.client.effects(run, needs_person=True) == []


def test_effects_that_a_rerun_no_longer_makes_wait_for_keep_or_redo(desk):
    run = desk.run("shop", job(a="book a, charge a", b="book b, mail b", c="book c"))
    assert desk.rerun(run, job(a="book a", c="book c"), "blocked") == []
    assert "no longer makes 2 effects" in desk.client.get(run).reason
    desk.client.resume(run, effects="redo")
    desk.reach(run, "succeeded")
    assert sorted(desk.receiver.writes[5:]) == ["refund a", "unbook b"]
    assert desk.rerun(run, job(a="book a"), effects="keep") == []
    assert desk.rerun(run) == []
    assert desk.states(run)["book c"] == "kept"


@pytest.mark.parametrize("workflow", ["lenient", "batched"])
def test_reused_and_carried_items_leave_nothing_over(desk, workflow):
    run = desk.run(workflow, job(a="book a a", b="book b of-b"))
    assert desk.rerun(run, start="close", effects="redo") == []
    assert desk.rerun(run, start="act", items=["a"], effects="redo") == []
    assert desk.rerun(run, job(a="book a a"), effects="redo") == ["unbook b"]


@pytest.mark.parametrize("workflow", ["lenient", "piped"])
def test_an_item_that_fails_in_a_rerun_leaves_nothing_over(desk, workflow):
    run = desk.run(workflow, job(a="book a", b="book b"))
    assert desk.rerun(run, job(a="book a", b="reject"), effects="redo") == []
    assert desk.rerun(run, job(a="book a"), effects="redo") == ["unbook b"]


def test_rerunning_a_parent_repeats_no_childs_effect_and_finds_the_children_that_are_gone(desk):
    run = desk.run("chain", job(a="book a, charge a", b="book b"))
    assert desk.rerun(run) == []
    assert desk.rerun(run, start="close", effects="redo") == []
    assert desk.rerun(run, start="act", items=["a"], effects="redo") == []
    assert desk.rerun(run, job(a="book a, charge a"), "blocked") == []
    assert desk.rerun(run, job(a="book a"), effects="redo") == ["refund a", "unbook b"]


def test_a_failed_parent_undoes_what_its_children_first_made(desk):
    run = desk.run("chain", job(a="book a"))
    writes = desk.rerun(run, job(True, a="book a, charge a", b="book b"), "failed")
    assert (sorted(writes[:2]), sorted(writes[2:])) == (["book b", "charge a"], ["refund a", "unbook b"])
    assert sorted(desk.rerun(run, {"fail": False}, start="act.wrap")) == ["book b", "charge a"]


def test_a_replay_makes_only_missing_effects_and_none_after_compensation(desk):
    def repeats():
        return desk.cluster.sql("SELECT sum(repeats) AS n FROM ns.node_stats WHERE workflow = 'strict' AND minute = 0")

    desk.receiver.plan("book a", 500)
    good = desk.run("strict", job(a="book a", b="book b"))
    failed = desk.run("strict", job(True, c="book c"), "failed")
    desk.run("strict", job(d="book d, reject"), "failed")
    desk.cluster.sql("DELETE FROM ns.effects WHERE run_id = %s AND key = 'b' OR run_id = %s", good, failed)
    before, letters = len(desk.receiver.writes), desk.cluster.sql("SELECT id FROM ns.letters")
    desk.client.replay("strict", "earliest")
    until(lambda: repeats()[0]["n"] >= 4)
    desk.run("strict", job())
    assert desk.receiver.writes[before:] == ["book b"]
    assert desk.cluster.sql("SELECT id FROM ns.letters") == letters
