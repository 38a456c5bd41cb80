"""Names what keeps a service from reading or writing a topic."""

from typing import Literal

from confluent_kafka import KafkaError

from fanfold_foundation.failures import FORBIDDEN, MISSING_TOPIC, is_about_the_record
from fanfold_schemas.causes.faults import AclMissing, RecordRefused, TopicFailing, TopicGone
from fanfold_schemas.errors import Cause
from fanfold_schemas.limits import bounded


def obstacle(topic: str, access: Literal["read", "write"], error: KafkaError) -> Cause:
    text = bounded(error.str() or error.name(), 300)
    if error.code() in MISSING_TOPIC:
        return TopicGone(topic)
    if error.code() in FORBIDDEN:
        return AclMissing(topic, access, text)
    if access == "write" and is_about_the_record(error):
        return RecordRefused(topic, text)
    return TopicFailing(topic, access, text)
