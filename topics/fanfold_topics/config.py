"""librdkafka's configuration: our defaults, then the user's properties, then what correctness needs."""

import logging
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from confluent_kafka import KafkaException

from fanfold_foundation.settings import Settings
from fanfold_schemas.errors import FanfoldError

log = logging.getLogger("fanfold.kafka")
T = TypeVar("T")


class _WithoutChatter(logging.Filter):
    """One set of user properties serves every kind of client, and each kind warns about the others'."""

    def filter(self, record: logging.LogRecord) -> bool:
        return "CONFWARN" not in record.getMessage()


log.addFilter(_WithoutChatter())


def make_client(
    kind: Callable[[dict[str, Any]], T],
    settings: Settings,
    defaults: Mapping[str, Any],
    required: Mapping[str, Any],
) -> T:
    if not settings.kafka:
        raise FanfoldError(
            "FANFOLD_KAFKA is not set. Set it and FANFOLD_DATABASE_URL, "
            'or use the local servers: eval "$(fanfold local env)"'
        )
    config = {
        "bootstrap.servers": settings.kafka,
        "client.id": settings.namespace,
        "reconnect.backoff.max.ms": 1000,
        "enable.metrics.push": False,
        "logger": log,
        "log_level": 4,
        **defaults,
        **{name: value.get_secret_value() for name, value in settings.librdkafka.items()},
        **required,
    }
    try:
        return kind(config)
    except KafkaException as error:
        raise FanfoldError(
            f"Wrong Kafka settings: {error.args[0].str()}. Check the FANFOLD_KAFKA_* variables."
        ) from None
