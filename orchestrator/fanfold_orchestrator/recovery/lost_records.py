"""Decides what becomes of the records that were read, or sent, between a backup and its recovery.

What starts or stops work is applied again. What a person said about a result is not, since that result will be computed
anew: it becomes a dead letter. Results are dropped, because their steps run again.
"""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress

from fanfold_foundation import catalog
from fanfold_foundation.postgres import Session
from fanfold_orchestrator.core.messages import CommandMessage, Received, RefusalMessage, ResultMessage, Unusable
from fanfold_orchestrator.core.rules.children import start_command_id
from fanfold_orchestrator.core.rules.signals import grant_of
from fanfold_orchestrator.store import doubts
from fanfold_orchestrator.store.restores import holding
from fanfold_orchestrator.store.tables import as_json, selecting
from fanfold_schemas import commands
from fanfold_schemas.errors import Refused
from fanfold_schemas.ids import child_run_id, parse_step_id
from fanfold_topics.names import Names

_BETWEEN_RUNS = commands.StartChild | commands.SteerChild | commands.ChildChanged
_ABOUT_NO_RESULT = commands.Pause | commands.Cancel | commands.Tune | commands.ControlConsumer | commands.Delete

_IS_SETTLED = """EXISTS (SELECT FROM ns.commands WHERE id = c0) OR ns.is_deleted(c1)
                 OR EXISTS (SELECT FROM ns.deferred_commands WHERE id = c0)"""
# A parent sends these again when it gets there again. Only those that it had sent by the time of the backup count.
_PARENT_SENT_IT = """EXISTS (
    SELECT FROM ns.visits v JOIN ns.generations g ON g.run_id = v.run_id AND g.number = v.generation,
                ns.item_step(v.id, c3, v.made) i
    WHERE v.id = c2 AND v.run_id = c1 AND i.attempt >= c4 AND CASE c5
        WHEN 'cancel' THEN v.state <> 'open' OR g.ending IS NOT NULL OR i.state NOT IN ('running', 'waiting')
        WHEN 'pause' THEN g.paused WHEN 'resume' THEN NOT g.paused ELSE true END)"""
_ITEMS = f"""
    SELECT c0, v.run_id, v.node, v.number, i.key FROM ({selecting(["text", "int8", "int4"])}) w, ns.visits v,
    LATERAL (SELECT key FROM ns.all_items WHERE visit = c1 AND index = c2 LIMIT 1) i WHERE v.id = c1"""
# A start that was refused is reported without a generation.
_CHILD_SENT_IT = """CASE WHEN EXISTS (SELECT FROM ns.generations WHERE run_id = c1 AND parent_step = c2)
                         THEN (SELECT version FROM ns.runs WHERE id = c1) >= c3
                         ELSE EXISTS (SELECT FROM ns.commands WHERE id = c4) END"""
# After a command that was set aside, such as a rerun, a signal may be for another question.
_QUESTION_STANDS = """
    EXISTS (SELECT FROM ns.visits v JOIN ns.runs r ON r.id = v.run_id AND r.generation = v.generation
            WHERE v.run_id = c1 AND v.node = c2 AND v.number = c3 AND v.state = 'open' AND c4 IN (0, v.generation))
    AND NOT EXISTS (SELECT FROM ns.letters WHERE run_id = c1 AND starts_with(origin, c5)
                    AND created_at > (SELECT max(noticed_at) FROM ns.restores))"""


def to_apply(session: Session, messages: Sequence[Received], takes_in: bool, counts: Counter[str]) -> list[Received]:
    """The messages to apply in place of these. It adds to `counts` how many triggers, commands and letters they are."""
    if replayed := {one.ids.run_id for one in messages if isinstance(one, ResultMessage) and one.result["replay"]}:
        doubts.doubt_whole(session, replayed)  # a replay makes effects too, and no new work record shows it
    sent = [one for one in messages if isinstance(one, CommandMessage)]
    settled = holding(session, _IS_SETTLED, ["text", "text"], ((one.command.id, one.ids.run_id) for one in sent))
    sent = [one for one in sent if one.command.id not in settled]
    still_true = _still_true(session, sent)
    kept: list[Received] = [one for one in messages if takes_in and _is_worth_a_letter(one)]
    for message in sent:
        body = message.command.body
        if isinstance(body, _BETWEEN_RUNS):
            kept += [message] * (message.command.id in still_true)
        elif not takes_in:
            counts["dropped"] += 1
        elif message.command.id in still_true or _holds_whatever_happens(body):
            counts["triggers" if isinstance(body, commands.Trigger) else "commands"] += 1
            message.command.awaited = False  # so that a refusal leaves an open letter
            kept.append(message)
        else:
            counts["letters"] += 1
            error = (
                f"This {body.kind} was sent after the backup from which Postgres was restored. What its sender had "
                "seen may now come out differently, so it was not applied again."
            )
            kept.append(Unusable(message.ids, message.origin, message.record, "refused", error))
    return kept


def _is_worth_a_letter(message: Received) -> bool:
    return isinstance(message, Unusable) or (
        isinstance(message, RefusalMessage) and message.refusal["reason"] != "orphan"
    )


def _holds_whatever_happens(body: commands.Body) -> bool:
    if isinstance(body, commands.Resume):
        return not (body.effects or body.identity)
    return isinstance(body, commands.Trigger | _ABOUT_NO_RESULT)


def _still_true(session: Session, messages: Sequence[CommandMessage]) -> set[str]:
    """The ids of the commands that are about a step, a child's state or a question that the backup holds."""
    steps, answers, reports = [], [], {}
    secret, commands_topic = catalog.token_secret(session), Names(session.namespace).commands
    for command in (message.command for message in messages):
        body = command.body
        if isinstance(body, commands.Signal):
            with suppress(Refused):
                grant = grant_of(secret, body)
                answers.append((command.id, grant.run_id, grant.node, grant.visit, grant.generation, commands_topic))
        elif isinstance(body, _BETWEEN_RUNS) and (step := parse_step_id(body.parent_step)):
            if isinstance(body, commands.ChildChanged):
                reports[command.id] = body, step
            else:
                steps.append((command.id, body.parent, *step, getattr(body, "action", "start")))
    children = []
    for each, *item in session.rows(_ITEMS, [as_json((each, *step[:2]) for each, (_, step) in reports.items())]):
        report = reports[each][0]
        start = start_command_id(report.parent_step)
        children.append((each, child_run_id(*item), report.parent_step, report.version, start))
    return (
        holding(session, _PARENT_SENT_IT, ["text", "text", "int8", "int4", "int4", "text"], steps)
        | holding(session, _CHILD_SENT_IT, ["text", "text", "text", "int8", "text"], children)
        | holding(session, _QUESTION_STANDS, ["text", "text", "text", "int4", "int4", "text"], answers)
    )
