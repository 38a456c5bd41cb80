"""Where a service notes the lasting faults that it is waiting out, for the doctor, the metrics and the runs to show."""

import logging
import math
import time
from contextlib import suppress
from typing import NamedTuple

import psycopg

from fanfold_foundation.postgres import Database
from fanfold_schemas.errors import Cause

log = logging.getLogger("fanfold.faults")

EVERY_CONSUMER = "*"

_RENEWAL_SECONDS = 3.0
_LIFE_SECONDS = 15.0
"""A fault that is not reported again for this long is over, as when its service has ended."""

_REPORT = f"""
    INSERT INTO ns.faults AS old VALUES (%s, %s, %s, %s, ns.now(), ns.now() + {_LIFE_SECONDS})
    ON CONFLICT (subject, consumer, run_id) DO UPDATE SET cause = excluded.cause, expires_at = excluded.expires_at,
        began_at = CASE WHEN old.expires_at < ns.now() THEN ns.now() ELSE old.began_at END"""
_CLEAR = """UPDATE ns.faults SET expires_at = least(expires_at, ns.now())
            WHERE (subject, consumer, run_id) = (%s, %s, %s)"""


class FaultSite(NamedTuple):
    subject: str
    """What is failing, such as `write fanfold.results`."""
    consumer: str = ""
    """The one whose steps it holds up, if any. Their deadlines stand still meanwhile."""
    run_id: str = ""
    """If it holds up only that run's."""


class FaultLog:
    """Thread-safe. It never raises, and costs nothing while there is no fault."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._reported_at: dict[FaultSite, float] = {}

    def report(self, site: FaultSite, cause: Cause) -> None:
        """Call it at each failure, and at least every ten seconds while the fault lasts."""
        now, last = time.monotonic(), self._reported_at.get(site, -math.inf)
        if now - last > _LIFE_SECONDS:
            log.warning("%s", cause)
        if now - last > _RENEWAL_SECONDS:
            self._reported_at[site] = now
            self._write(_REPORT, *site, cause.encode())

    def clear(self, site: FaultSite) -> None:
        if self._reported_at.pop(site, None) is not None:
            log.info("A fault is over: %s", site.subject)
            self._write(_CLEAR, *site)

    def _write(self, sql: str, *params: str) -> None:
        with suppress(psycopg.Error), self._database.session() as session:
            session.execute(sql, params)


class FaultSet:
    """The faults of one loop, which says at each turn which it still has."""

    def __init__(self, faults: FaultLog) -> None:
        self._faults = faults
        self._sites: set[FaultSite] = set()

    def update(self, current: dict[FaultSite, Cause]) -> None:
        for site, cause in current.items():
            self._faults.report(site, cause)
        for site in self._sites - current.keys():
            self._faults.clear(site)
        self._sites = set(current)
