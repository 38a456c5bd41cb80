"""Provisioning topics, and reading and moving the offsets of groups."""

import logging
import time
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from itertools import accumulate
from typing import Any, NamedTuple

from confluent_kafka import IsolationLevel, KafkaError, KafkaException, Message, TopicCollection, TopicPartition
from confluent_kafka.admin import AdminClient, ClusterMetadata, NewTopic, OffsetSpec  # type: ignore[attr-defined]

from fanfold_foundation.failures import FORBIDDEN
from fanfold_foundation.settings import Settings
from fanfold_schemas.causes.setup import Misconfigured, TopicsNotCreated
from fanfold_schemas.errors import FanfoldError, Unavailable
from fanfold_topics.config import make_client, require_login
from fanfold_topics.group_offsets import Onlooker, through_elections
from fanfold_topics.group_offsets import Place as Place
from fanfold_topics.names import ORCHESTRATOR, Names
from fanfold_topics.ranges import read_range

log = logging.getLogger("fanfold.kafka")

Descriptions = Mapping[str, Future[Any]]

DEFAULT_REPLICAS = 3
IN_SYNC = "min.insync.replicas"
_SETTING_REFUSED = (KafkaError.POLICY_VIOLATION, KafkaError.INVALID_CONFIG, KafkaError.INVALID_REQUEST)
_ONLOOKERS = 16
_PARTITIONS_AT_A_TIME = 500
"""A controller refuses a request that would write over 10,000 records, and a broker needs time for each partition."""


class Topic(NamedTuple):
    name: str
    partitions: int
    retention: float | None
    """Seconds; None keeps records without limit."""
    is_only_copy: bool = True
    """False if what it loses is sent again from Postgres."""

    def config(self, replicas: int, sets_in_sync: bool = True) -> dict[str, str]:
        retention = -1 if self.retention is None else round(self.retention * 1000)
        config = {"retention.ms": str(retention)} | ({IN_SYNC: str(least_in_sync(replicas))} if sets_in_sync else {})
        if replicas == 1 and self.is_only_copy:
            config["flush.messages"] = "1"  # or a power cut would lose what Kafka has acknowledged
        return config


def consumer_topics(settings: Settings, consumer: str, partitions: int | None = None) -> list[Topic]:
    names = Names(settings.namespace)
    inputs = names.inbox if consumer == ORCHESTRATOR else (names.work(consumer),)
    # One DLQ partition, so that one offset marks the oldest open letter.
    dlq, repeatable = Topic(names.dlq(consumer), 1, None), (names.results, names.work(consumer))
    count = partitions or settings.partitions
    return [*(Topic(name, count, settings.topic_retention, name not in repeatable) for name in inputs), dlq]


def event_topic(settings: Settings, workflow: str) -> Topic:
    return Topic(Names(settings.namespace).events(workflow), settings.partitions, settings.topic_retention)


def least_in_sync(replicas: int) -> int:
    return max(1, replicas - 1)


def known_brokers(cluster: ClusterMetadata) -> set[int]:
    """Kafka lists only the brokers that are up, so those that hold a replica of anything are counted too."""
    partitions = (partition for topic in cluster.topics.values() for partition in topic.partitions.values())
    return {*cluster.brokers, *(broker for partition in partitions for broker in partition.replicas)}


def wanted_replicas(settings: Settings, cluster: ClusterMetadata) -> int:
    return settings.replication or min(DEFAULT_REPLICAS, len(known_brokers(cluster)))


def thin_topics(settings: Settings, cluster: ClusterMetadata, names: Iterable[str]) -> set[str]:
    """Those of these topics that have fewer replicas than a new one would get."""
    wanted = wanted_replicas(settings, cluster)
    return {name for name in names for each in cluster.topics[name].partitions.values() if len(each.replicas) < wanted}


def ids_in(answers: Descriptions) -> dict[str, str]:
    """Waits for the answers. Leaves out the topics that Kafka does not describe."""
    return {name: str(answer.result().topic_id) for name, answer in answers.items() if not answer.exception()}


class Admin:
    """Its methods raise `Unavailable` when Kafka does not answer within `timeout`, or refuses."""

    def __init__(self, settings: Settings, timeout: float = 10) -> None:
        self._settings = settings
        self.timeout = timeout
        self.client = self._connect()
        self._doubts_leaders = False
        self._describer: AdminClient | None = None
        self._onlookers: dict[str, Onlooker] = {}

    def _connect(self) -> AdminClient:
        return make_client(AdminClient, self._settings, {"retry.backoff.ms": 20}, {"allow.auto.create.topics": False})

    @contextmanager
    def asking(self) -> Iterator[None]:
        try:
            yield
        except KafkaException as error:
            where, text = f"Kafka at {self._settings.kafka}", error.args[0].str().rstrip(".")
            if text.endswith(": "):  # the broker gave only a code
                text += error.args[0].name()
            if error.args[0].code() in FORBIDDEN:
                cause = Misconfigured(f"{where} refused a request: {text}.", "Give this login the ACLs that it needs.")
            else:
                cause = Misconfigured(f"{where}: {text}.", "Check FANFOLD_KAFKA and the FANFOLD_KAFKA_* variables.")
            raise Unavailable(cause) from error
        finally:
            self.client.poll(0)  # or its log queue grows

    def cluster(self) -> ClusterMetadata:
        with self.asking():
            return self.client.list_topics(timeout=self.timeout)

    def partition_counts(self) -> dict[str, int]:
        topics = self.cluster().topics
        return {name: len(topic.partitions) for name, topic in topics.items() if topic.error is None}

    def broker_count(self) -> int:
        return len(self.cluster().brokers)

    def describe(self, topics: Collection[str]) -> Descriptions:
        """It does not wait for the answers."""
        return self.client.describe_topics(TopicCollection(list(topics)), request_timeout=self.timeout)

    def topic_ids(self, topics: Collection[str]) -> dict[str, str]:
        """A topic that is made again has another."""
        if not topics:
            return {}
        with self.asking():
            return ids_in(self.describe(topics))

    def provision(self, topics: Iterable[Topic]) -> dict[str, int]:
        """Create those that are missing. Returns how many partitions each really has."""
        require_login(self._settings, self.timeout)
        wanted = {topic.name: topic for topic in topics}
        counts = self.partition_counts()
        missing = [topic for name, topic in wanted.items() if name not in counts]
        while missing:
            sizes = accumulate(topic.partitions for topic in missing)
            some = missing[: max(1, sum(size <= _PARTITIONS_AT_A_TIME for size in sizes))]
            self._create(some, tuple(topic.name for topic in missing))
            counts, missing = self._counts_once_listed({topic.name for topic in some}), missing[len(some) :]
        return {name: counts[name] for name in wanted}

    def _counts_once_listed(self, names: set[str]) -> dict[str, int]:
        began = time.monotonic()
        while absent := names - (counts := self.partition_counts()).keys():
            if time.monotonic() > began + 3 * self.timeout:
                raise Unavailable(
                    Misconfigured(f"Kafka created {min(absent)} but does not list it.", "Check this user's ACLs.")
                )
            time.sleep(0.01 + (time.monotonic() - began) / 5)
        return counts

    def _create(self, topics: Sequence[Topic], needed: tuple[str, ...]) -> None:
        """A broker that is down may hold nothing that we can see. The controller knows it, and gives it replicas."""
        fewest = wanted_replicas(self._settings, self.cluster())
        replicas, sets_in_sync = self._settings.replication or DEFAULT_REPLICAS, True
        while errors := self._try_to_create(topics, replicas, sets_in_sync):
            topics = [one for one in topics if one.name in errors]
            name, error = next(iter(errors.items()))
            if error.code() == KafkaError.INVALID_REPLICATION_FACTOR and replicas > fewest:
                replicas -= 1
            elif error.code() in _SETTING_REFUSED and sets_in_sync:  # a managed cluster may keep that to itself
                sets_in_sync = False
            else:
                raise FanfoldError(TopicsNotCreated(name, error.str(), needed))
        if not sets_in_sync:
            log.warning("Kafka refused to set %s, so topics such as %s have the cluster's own.", IN_SYNC, name)

    def _try_to_create(self, topics: Sequence[Topic], replicas: int, sets_in_sync: bool) -> dict[str, KafkaError]:
        """Returns the errors of those that still do not exist."""
        requests = [
            NewTopic(one.name, one.partitions, replicas, config=one.config(replicas, sets_in_sync)) for one in topics
        ]
        answers = self.client.create_topics(requests, request_timeout=3 * self.timeout)
        errors = {name: error.args[0] for name, answer in answers.items() if (error := answer.exception())}
        return {name: error for name, error in errors.items() if error.code() != KafkaError.TOPIC_ALREADY_EXISTS}

    def places(self, topics: Iterable[str]) -> list[Place]:
        counts = self.partition_counts()
        return [(topic, partition) for topic in topics for partition in range(counts.get(topic, 0))]

    def partitions_of(self, topic: str) -> set[Place]:
        """Raises if the topic is missing, or may not be seen."""
        with self.asking():
            found = self.client.list_topics(topic, self.timeout).topics[topic]
            if found.error:
                raise KafkaException(found.error)
        return {(topic, number) for number in found.partitions}

    def first_offsets(self, places: Iterable[Place]) -> dict[Place, int]:
        return self._offsets(places, OffsetSpec.earliest())  # type: ignore[no-untyped-call]

    def end_offsets(self, places: Iterable[Place]) -> dict[Place, int]:
        """As far as a reader can come now, which is the start of any open transaction."""
        return self._offsets(places, OffsetSpec.latest(), IsolationLevel.READ_COMMITTED)  # type: ignore[no-untyped-call]

    def written_offsets(self, places: Iterable[Place]) -> dict[Place, int]:
        """The ends, open transactions included."""
        return self._offsets(places, OffsetSpec.latest())  # type: ignore[no-untyped-call]

    def offsets_at(self, places: Iterable[Place], moment: float) -> dict[Place, int]:
        """The first offset written at or after `moment`; negative where there is none."""
        return self._offsets(places, OffsetSpec.for_timestamp(round(moment * 1000)))

    def _offsets(
        self, places: Iterable[Place], spec: OffsetSpec, level: IsolationLevel = IsolationLevel.READ_UNCOMMITTED
    ) -> dict[Place, int]:
        request = {TopicPartition(*place): spec for place in places}

        def ask(timeout: float) -> dict[Place, int]:
            answers = (
                self.client.list_offsets(request, isolation_level=level, request_timeout=timeout) if request else {}
            )
            return {(place.topic, place.partition): answer.result().offset for place, answer in answers.items()}

        def ask_present_leaders(timeout: float) -> dict[Place, int]:
            # The client goes on using the leaders that it has cached, whatever the brokers answer.
            if self._doubts_leaders:
                self.client.list_topics(timeout=timeout)
                self._doubts_leaders = False
            try:
                return ask(timeout)
            except KafkaException:
                self._doubts_leaders = True
                raise

        with self.asking():
            return through_elections(ask_present_leaders, self.timeout)

    def records(self, group: str, starts: Mapping[Place, int], ends: Mapping[Place, int]) -> Iterator[list[Message]]:
        """As `read_range` gives them."""
        with self.asking():
            yield from read_range(self._settings, group, starts, ends)

    def positions(self, group: str, places: Sequence[Place]) -> dict[Place, int]:
        """Where `group` reads next: its committed offset, or the first record that still exists."""
        first = self.first_offsets(places)
        committed = self.committed(group, places)
        return {place: max(offset, committed.get(place, 0)) for place, offset in first.items()}

    def has_read(self, group: str, ends: Mapping[Place, int]) -> bool:
        """Whether `group` has committed its way past everything before these offsets."""
        return all(position >= ends[place] for place, position in self.positions(group, list(ends)).items())

    def committed(self, group: str, places: Sequence[Place]) -> dict[Place, int]:
        """Leaves out the places where `group` has no offset."""
        if not places:
            return {}
        with self._looking_at(group) as onlooker:
            return onlooker.committed(places)

    def commit_metadata(self, group: str, places: Sequence[Place]) -> list[str]:
        if not places:
            return []
        with self._looking_at(group) as onlooker:
            return onlooker.metadata(places)

    def move(self, group: str, offsets: Mapping[Place, int]) -> None:
        """Set the offsets of a group, which must have no members."""
        with self._looking_at(group) as onlooker:
            onlooker.move(offsets)

    @contextmanager
    def _looking_at(self, group: str) -> Iterator[Onlooker]:
        onlooker = self._onlookers.pop(group, None) or Onlooker(self._settings, group, self.timeout)
        try:
            with self.asking():
                yield onlooker
        finally:
            self._onlookers[group] = onlooker
            for least_recent in list(self._onlookers)[:-_ONLOOKERS]:
                self._onlookers.pop(least_recent, None)

    def member_count(self, group: str) -> int:
        # A client whose request to a coordinator has failed is not kept: `onlooker` says why.
        client, self._describer = self._describer or self._connect(), None
        with self.asking():
            members = client.describe_consumer_groups([group], request_timeout=self.timeout)[group].result().members
        client.poll(0)
        self._describer = client
        return len(members)
