"""Which errors are waited out, and for how long."""

import psycopg
import pytest
from confluent_kafka import KafkaError, KafkaException
from psycopg import errors

from fanfold_foundation.failures import Backoff, PostgresTries, is_passing
from fanfold_schemas.errors import Unavailable


def from_kafka(code, **options):
    error = Unavailable("Kafka said no.")
    error.__cause__ = KafkaException(KafkaError(code, **options))
    return error


PASSING = [
    psycopg.OperationalError("the connection is lost"),
    errors.AdminShutdown(),
    errors.DeadlockDetected(),
    errors.DiskFull(),
    errors.ReadOnlySqlTransaction(),
    errors.LockNotAvailable(),
    KafkaError(KafkaError._TRANSPORT),
    KafkaException(KafkaError(KafkaError.NOT_LEADER_FOR_PARTITION)),
    from_kafka(KafkaError._TIMED_OUT),
    Unavailable("Nobody answers."),
]
LASTING = [
    errors.CheckViolation(),
    errors.InsufficientPrivilege(),
    KafkaError(KafkaError.MSG_SIZE_TOO_LARGE),
    KafkaException(KafkaError(KafkaError.TOPIC_AUTHORIZATION_FAILED)),
    from_kafka(KafkaError.UNKNOWN_TOPIC_OR_PART),
    from_kafka(KafkaError.OUT_OF_ORDER_SEQUENCE_NUMBER, fatal=True),
    KeyError("a bug"),
]


def test_an_outage_is_passing_however_long_it_lasts_and_a_refusal_never_is():
    assert [error for error in PASSING if not is_passing(error, times=10_000)] == []
    assert [error for error in LASTING if is_passing(error)] == []


@pytest.mark.parametrize("overrun", [errors.QueryCanceled(), errors.IdleInTransactionSessionTimeout()])
def test_a_request_that_takes_too_long_is_tried_three_times_whatever_comes_between(overrun):
    patience = PostgresTries(lambda: False)
    pauses = [patience.pause_after(error) for error in (overrun, errors.AdminShutdown(), overrun, overrun)]
    assert pauses == [0.05, 0.1, 0.2, None]


def test_whoever_gives_up_learns_the_cause():
    with pytest.raises(Unavailable, match="no space left"):
        PostgresTries(lambda: True).pause_after(errors.DiskFull("no space left"))


def test_pauses_double_up_to_a_limit_and_begin_again_after_a_success():
    backoff = Backoff(1, 5)
    assert [backoff.fail() for _ in range(2000)][:5] == [1, 2, 4, 5, 5]
    assert not backoff.is_due
    backoff.reset()
    assert backoff.is_due and backoff.fail() == 1
