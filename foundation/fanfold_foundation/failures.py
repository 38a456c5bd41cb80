"""The failure policy: which errors of Postgres and Kafka pass by themselves, and how long to pause between tries.

A passing error is waited out. After a lasting one the same request would fail again, so its sender must set it aside,
split it or give it up, and go on with the rest.
"""

import logging
import time
from collections.abc import Callable

import psycopg
from confluent_kafka import KafkaError, KafkaException

from fanfold_schemas.errors import Unavailable
from fanfold_schemas.limits import bounded

log = logging.getLogger("fanfold.postgres")

OVERRUNS_IN_A_ROW = 3

# A lost connection, a deadlock, a full disk, a shutdown, an I/O error, a read-only server, or somebody else's lock.
_POSTGRES_OUTAGES = ("08", "40", "53", "57", "58", "25006", "55P03")
# Once, the server was busy or this process was frozen. Again and again, the request itself takes that long.
_POSTGRES_OVERRUNS = ("57014", "25P03", "25P04")

# A right, a table, a column, a function or the schema is missing.
_POSTGRES_SET_UP = ("42501", "42P01", "42703", "42883", "3F000")

_RECORD_REFUSALS = (
    KafkaError.MSG_SIZE_TOO_LARGE,
    KafkaError.RECORD_LIST_TOO_LARGE,
    KafkaError.INVALID_RECORD,
    KafkaError.INVALID_MSG,
    KafkaError.INVALID_TIMESTAMP,
)
MISSING_TOPIC = (KafkaError.UNKNOWN_TOPIC_OR_PART, KafkaError._UNKNOWN_TOPIC, KafkaError._UNKNOWN_PARTITION)
FORBIDDEN = (
    KafkaError.TOPIC_AUTHORIZATION_FAILED,
    KafkaError.GROUP_AUTHORIZATION_FAILED,
    KafkaError.CLUSTER_AUTHORIZATION_FAILED,
)
_KAFKA_REFUSALS = (*_RECORD_REFUSALS, *MISSING_TOPIC, *FORBIDDEN, KafkaError.TOPIC_EXCEPTION, KafkaError._FATAL)


def is_passing(error: BaseException | KafkaError | None, times: int = 1) -> bool:
    """Whether waiting can cure `error`, which the same request has now met `times` in a row."""
    if isinstance(error, psycopg.Error):
        if error.sqlstate is None:
            return isinstance(error, psycopg.OperationalError | psycopg.InterfaceError)
        return times < OVERRUNS_IN_A_ROW if is_overrun(error) else error.sqlstate.startswith(_POSTGRES_OUTAGES)
    if refusal := kafka_error(error):
        return not refusal.fatal() and refusal.code() not in _KAFKA_REFUSALS
    return isinstance(error, Unavailable)


def is_overrun(error: BaseException | None) -> bool:
    """Whether Postgres ended a request because it took too long."""
    return isinstance(error, psycopg.Error) and error.sqlstate in _POSTGRES_OVERRUNS


def is_about_the_set_up(error: BaseException | None) -> bool:
    """Whether a lasting error of Postgres is no fault of the request, which is good again once a person has acted."""
    return isinstance(error, psycopg.Error) and error.sqlstate in _POSTGRES_SET_UP


def is_about_the_record(error: KafkaError) -> bool:
    """Whether Kafka may well take other records for the same topic."""
    return error.code() in _RECORD_REFUSALS


def kafka_error(error: BaseException | KafkaError | None) -> KafkaError | None:
    """What Kafka's client said, if that is what `error` is or was raised from."""
    if isinstance(error, Unavailable):
        error = error.__cause__
    found = error.args[0] if isinstance(error, KafkaException) and error.args else error
    return found if isinstance(found, KafkaError) else None


def describe(error: BaseException | None) -> str:
    """On one line, and short enough to store."""
    return bounded(f"{type(error).__name__}: {' '.join(str(error).split())}", 500)


class Backoff:
    """Pauses that double, for one thing that keeps failing."""

    def __init__(self, first: float = 0.25, longest: float = 5.0) -> None:
        self._first, self._longest = first, longest
        self.failures = 0
        self.due_at = 0.0
        """When to try again, on the monotonic clock."""

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self.due_at

    def fail(self) -> float:
        """Returns how long to pause."""
        pause: float = min(self._longest, self._first * 2 ** min(self.failures, 32))
        self.failures, self.due_at = self.failures + 1, time.monotonic() + pause
        return pause

    def reset(self) -> None:
        self.failures, self.due_at = 0, 0.0


class PostgresTries:
    """The tries of one request to Postgres."""

    def __init__(self, give_up: Callable[[], bool], overruns: int = 0) -> None:
        """`overruns` are counted as if they had already happened."""
        self._give_up, self._overruns = give_up, overruns
        self._backoff = Backoff(0.05, 1.0)

    def pause_after(self, error: BaseException, regardless: bool = False) -> float | None:
        """How long to pause before the next try, or None if `error` is lasting. Raises `Unavailable` to give up.

        A caller that has no way around a lasting error waits for it to be mended `regardless`.
        """
        self._overruns += is_overrun(error)
        if not isinstance(error, psycopg.Error) or not (regardless or is_passing(error, self._overruns)):
            return None
        cause = " ".join(str(error).split())
        if self._give_up():
            raise Unavailable(f"Postgres did not answer: {cause}") from None
        if self._backoff.failures == 1:
            log.warning("Waiting for Postgres: %s", cause)
        return self._backoff.fail()
