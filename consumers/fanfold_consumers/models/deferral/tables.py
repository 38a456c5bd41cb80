"""How the tables of deferred calls are entered."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager

from fanfold_foundation.postgres import Session

# These tables fill and empty within seconds, so their statistics are never right.
_BEGIN = """SET TRANSACTION ISOLATION LEVEL READ COMMITTED; SET LOCAL enable_seqscan = off;
    SET LOCAL enable_hashjoin = off; SET LOCAL enable_mergejoin = off; SET LOCAL enable_bitmapscan = off;
    SET LOCAL jit = off; SET LOCAL idle_in_transaction_session_timeout = '10s'"""
_LOCK = """
    SELECT pg_advisory_xact_lock('ns.batch_queues'::regclass::oid::int, lock)
    FROM (SELECT DISTINCT hashtext(root) AS lock FROM unnest(%s::text[]) root ORDER BY 1) locks"""

GOES = """(
    SELECT bool_or(NOT g.paused AND g.halt IS NULL) FROM ns.deferred_waits w
    JOIN ns.visits v ON v.id = w.visit AND v.state || '' = 'open'
    JOIN ns.generations g ON g.run_id = v.run_id AND g.number = v.generation
    WHERE w.call = c.id AND w.outcome IS NULL AND NOT w.is_guest)"""
"""Whether to submit the call `c`. Null if no step that defers waits for it, and false if all are paused or blocked."""


@contextmanager
def transaction(session: Session, roots: Collection[str] = ()) -> Iterator[None]:
    """The calls and waits of a tree of runs change only under its lock, so no step parks for what has just ended."""
    with session.transaction():
        session.execute(_BEGIN)
        if roots:
            session.execute(_LOCK, [list(roots)])
        yield
