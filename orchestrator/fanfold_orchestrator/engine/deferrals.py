"""Holds back the commands that came before their run, and lets them through, in order, as soon as it starts."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from fanfold_orchestrator.core.messages import CommandMessage, DeferralDue, Message
from fanfold_orchestrator.core.rules.deferrals import run_needed_by
from fanfold_orchestrator.core.unit_of_work import UnitOfWork
from fanfold_orchestrator.store.protocol import DeferredCommands
from fanfold_schemas.commands import StartChild, Trigger


class Deferrals:
    """For one transaction."""

    def __init__(self, table: DeferredCommands, unit: UnitOfWork, messages: Sequence[Message]) -> None:
        self._table, self._unit = table, unit
        self._waiting: defaultdict[str, dict[str, CommandMessage]] = defaultdict(dict)
        """By run, and then by the command's id."""
        named = set()
        for message in messages:
            if isinstance(message, DeferralDue):
                named.add(message.run_id)
            elif isinstance(message, CommandMessage):
                body = message.command.body
                if run_id := run_needed_by(unit.registry.token_secret, body):
                    named.add(run_id)
                elif isinstance(body, Trigger | StartChild) and table.may_hold_any:
                    named.add(body.run_id)
        for run_id, message in table.lock(named) if named else ():
            self._waiting[run_id][message.command.id] = message
        self.stored = [message for waiting in self._waiting.values() for message in waiting.values()]

    def in_order(self, messages: Sequence[Message]) -> Iterator[Message]:
        """The messages to apply. Each must be applied before the next is asked for, because it may start a run."""
        unit = self._unit
        for run_id in list(self._waiting):
            yield from self._release(run_id)
        for message in messages:
            if isinstance(message, DeferralDue):
                waiting = self._waiting[message.run_id]
                yield from [waiting.pop(each) for each in list(waiting) if each in message.in_vain]
            elif not isinstance(message, CommandMessage):
                yield message
            elif (
                (needed := run_needed_by(unit.registry.token_secret, message.command.body))
                and not self._has_started(needed)
                and message.command.id not in unit.known_commands
            ):
                self._waiting[needed].setdefault(message.command.id, message)
                unit.next_due = unit.now  # the sweeper finds out whether the run is coming
            else:
                yield message
                if self._waiting and isinstance(body := message.command.body, Trigger | StartChild):
                    yield from self._release(body.run_id)

    def _has_started(self, run_id: str) -> bool:
        return run_id in self._unit.runs or run_id in self._unit.deleted_runs

    def _release(self, run_id: str) -> Iterator[CommandMessage]:
        if self._has_started(run_id):
            yield from self._waiting.pop(run_id, {}).values()

    def save(self) -> None:
        if self._waiting or self.stored:
            before = {message.command.id for message in self.stored}
            left = [(run_id, message) for run_id, waiting in self._waiting.items() for message in waiting.values()]
            self._table.remove(before - {message.command.id for _, message in left})
            self._table.add([each for each in left if each[1].command.id not in before], self._unit.now)
