"""Sends the records that were set aside, in order, as soon as their topic takes them again."""

import time
from collections import defaultdict
from collections.abc import Callable

from fanfold_foundation.failures import Backoff
from fanfold_foundation.fault_log import FaultLog, FaultSet, FaultSite
from fanfold_foundation.postgres import Session
from fanfold_foundation.settings import Settings
from fanfold_orchestrator.store import outbox, unsent
from fanfold_schemas.causes.faults import RecordRefused
from fanfold_schemas.errors import Cause, Unavailable
from fanfold_topics.names import Names
from fanfold_topics.outlet import Outlet, writing

_PAGE = 200
_SECONDS_FOR_A_TOPIC = 1.0
_SECONDS_FOR_A_PAGE = 6.0


class Resender:
    def __init__(
        self, settings: Settings, closed: dict[str, Cause], faults: FaultLog, stopping: Callable[[], bool]
    ) -> None:
        """`closed` holds the topics whose new records must queue behind those that wait. This opens them again."""
        self._settings, self._closed, self._stopping = settings, closed, stopping
        self._work = Names(settings.namespace).work("")
        self._shown = FaultSet(faults)
        self._backoffs: defaultdict[str, Backoff] = defaultdict(Backoff)
        self._refusing: dict[str, Cause] = {}
        self._outlets: dict[bool, Outlet] = {}

    def __call__(self, session: Session) -> None:
        if heads := self._survey(session):
            unsent.drop_needless_work(session)
        for head in heads:
            if self._backoffs[head.topic].is_due and not self._stopping():
                self._drain(session, head.topic)
                self._survey(session)

    def _survey(self, session: Session) -> list[unsent.Head]:
        was_closed, heads = set(self._closed), unsent.heads(session)
        closed = {head.topic: head.cause for head in heads if not head.alone}
        self._closed.update(closed)
        for topic in was_closed - closed.keys():
            del self._closed[topic]
        self._shown.update({self._site(head): head.cause for head in heads if head.was_sent_alone or not head.alone})
        if not heads:
            self._outlets.clear()
            self._backoffs.clear()
        return heads

    def _site(self, head: unsent.Head) -> FaultSite:
        if not head.topic.startswith(self._work):
            return writing(head.topic)
        return writing(head.topic, head.topic.removeprefix(self._work), head.run_id if head.alone else "")

    def _drain(self, session: Session, topic: str) -> None:
        backoff, until = self._backoffs[topic], time.monotonic() + _SECONDS_FOR_A_TOPIC
        while time.monotonic() < until:
            with unsent.next_in_line(session, topic, 1 if backoff.failures else _PAGE) as page:
                if not page:
                    return
                if not self._send(session, page):
                    backoff.fail()
                    return
            backoff.reset()

    def _send(self, session: Session, page: list[unsent.UnsentRecord]) -> bool:
        """Whether the topic takes records."""
        singly, records = any(each.alone for each in page), [each.record for each in page]
        self._refusing.clear()
        outlet = self._outlets.get(singly) or Outlet(self._settings, self._refusing, singly)
        self._outlets[singly], deadline = outlet, time.monotonic() + _SECONDS_FOR_A_PAGE
        try:
            outcomes = outlet.deliver(records, lambda: self._stopping() or time.monotonic() > deadline)
        except Unavailable:
            del self._outlets[singly]  # and with it the records that it still has
            return False
        outbox.place_letters(session, records, outcomes)
        refused = [(each.id, cause) for each, cause in zip(page, outcomes, strict=True) if isinstance(cause, Cause)]
        sent = [each.id for each, offset in zip(page, outcomes, strict=True) if isinstance(offset, int)]
        unsent.settle(session, sent, refused)
        return all(isinstance(cause, RecordRefused) for _, cause in refused)
