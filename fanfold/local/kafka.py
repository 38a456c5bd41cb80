"""One Apache Kafka node, both broker and controller, on loopback and behind a generated password."""

import base64
import json
import os
import secrets
import signal
import socket
import time
from pathlib import Path

from fanfold.local import programs
from fanfold.local.server import Server
from fanfold.local.system import LOOPBACK, Notify, to_stderr, write_private

# The data folder is relative because Kafka would split a full path at its commas.
PROPERTIES = """\
# Written at every start.
process.roles=broker,controller
node.id=1
listeners=PLAINTEXT://{client},CONTROLLER://{controller}
advertised.listeners=PLAINTEXT://{client}
controller.listener.names=CONTROLLER
controller.quorum.voters=1@{controller}
log.dirs=data
auto.create.topics.enable=false

# One node holds the only copy.
offsets.topic.replication.factor=1
offsets.topic.num.partitions=2
transaction.state.log.replication.factor=1
transaction.state.log.min.isr=1
transaction.state.log.num.partitions=1
share.coordinator.state.topic.replication.factor=1
share.coordinator.state.topic.min.isr=1
share.coordinator.state.topic.num.partitions=1

# Groups form quickly, under both protocols.
group.initial.rebalance.delay.ms=0
group.min.session.timeout.ms=1000
group.consumer.min.heartbeat.interval.ms=100
group.consumer.heartbeat.interval.ms=500
group.consumer.min.session.timeout.ms=1000
group.consumer.session.timeout.ms=10000
group.consumer.assignment.interval.ms=0
# A laptop may rest for longer than the default week, and its groups must keep their place.
offsets.retention.minutes=525600

# A broker serves after a few heartbeats; after a crash, once its old session has expired.
broker.heartbeat.interval.ms=500
broker.session.timeout.ms=6000

# A small footprint.
num.network.threads=2
num.io.threads=4
background.threads=2
log.cleaner.dedupe.buffer.size=8388608
log.segment.bytes=134217728
log.retention.check.interval.ms=30000
"""

_USER = "fanfold"
_JAAS = f'org.apache.kafka.common.security.plain.PlainLoginModule required username="{_USER}" password="{{password}}"'
_LOGIN_PROPERTIES = f"""
# Other users of the machine can reach both ports.
listener.security.protocol.map=PLAINTEXT:SASL_PLAINTEXT,CONTROLLER:SASL_PLAINTEXT
inter.broker.listener.name=PLAINTEXT
sasl.enabled.mechanisms=PLAIN
sasl.mechanism.inter.broker.protocol=PLAIN
sasl.mechanism.controller.protocol=PLAIN
listener.name.plaintext.plain.sasl.jaas.config={_JAAS} user_{_USER}="{{password}}";
listener.name.controller.plain.sasl.jaas.config={_JAAS} user_{_USER}="{{password}}";
"""
_CLIENT_PROPERTIES = f"security.protocol=SASL_PLAINTEXT\nsasl.mechanism=PLAIN\nsasl.jaas.config={_JAAS};\n"

JAVA_OPTIONS = (
    # The optimising compiler would take a core from a user's first runs, and a local broker seldom earns that back.
    "-XX:TieredStopAtLevel=1",
    "-XX:+UseSerialGC",
    "-XX:-UsePerfData",
    "-Djava.awt.headless=true",
    "-Djava.net.preferIPv4Stack=true",
    "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn",
)
BROKER_OPTIONS = (
    "-Xms256m",
    "-Xmx1g",
    "-XX:+ExitOnOutOfMemoryError",
    "-Dorg.slf4j.simpleLogger.showDateTime=true",
    "-Dorg.slf4j.simpleLogger.dateTimeFormat=yyyy-MM-dd'T'HH:mm:ss.SSSZ",
)
_PRODUCER_ID_SECONDS = 10


def _java(notify: Notify) -> list[str]:
    java = programs.java(notify)
    return [str(java), *JAVA_OPTIONS, "-cp", str(programs.kafka_jars(java, notify) / "*")]


class Kafka(Server):
    name = "Kafka"
    listeners = ("client", "controller")
    stop_signal = signal.SIGTERM

    def __init__(self, home: Path) -> None:
        super().__init__(home)
        self.client_properties = self.folder / "client.properties"
        """The login, as Kafka's own tools and kcat read it."""
        self._password_file = self.folder / "password"

    def login(self) -> dict[str, str]:
        """As librdkafka's properties. Empty if the broker was started without one."""
        if not self._password_file.exists():
            return {}
        mechanism = {"security.protocol": "SASL_PLAINTEXT", "sasl.mechanism": "PLAIN"}
        return mechanism | {"sasl.username": _USER, "sasl.password": self._password_file.read_text()}

    def tool(self, main_class: str, *args: str) -> list[str]:
        """The command line that runs one of Kafka's own tools."""
        return [*_java(to_stderr), main_class, *args]

    def _launch(self, notify: Notify) -> None:
        java = _java(notify)
        config = self.folder / "server.properties"
        properties = PROPERTIES.format_map({name: self.address(name) for name in self.listeners})
        write_private(config, properties + self._set_up_login())
        if not (self._data / "meta.properties").exists():
            cluster_id = base64.urlsafe_b64encode(os.urandom(16)).decode().rstrip("=")
            arguments = ["format", f"--cluster-id={cluster_id}", f"--config={config.name}"]
            self._set_up(
                [*java, "kafka.tools.StorageTool", *arguments],
                f"Kafka could not create its data in {self._data}. Fix the cause below and try again.",
                cwd=self.folder,
            )
        # An empty environment keeps JAVA_TOOL_OPTIONS from opening a JMX or debugger port.
        self._spawn([*java, *BROKER_OPTIONS, "kafka.Kafka", config.name], cwd=self.folder, env={"LC_ALL": "C.UTF-8"})

    def _set_up_login(self) -> str:
        """Returns the broker's properties that demand it."""
        password = self.login().get("sasl.password") or secrets.token_hex(24)
        write_private(self._password_file, password)
        write_private(self.client_properties, _CLIENT_PROPERTIES.format(password=password))
        return _LOGIN_PROPERTIES.format(password=password)

    def _serves(self) -> bool:
        # The broker opens its port last, once the controller has admitted it.
        with socket.socket() as probe:
            if probe.connect_ex((LOOPBACK, self._ports()["client"])):
                return False
        self._await_producer_ids()
        return True

    def _await_producer_ids(self) -> None:
        """A broker fetches its producer ids only when the first producer asks, and turns that one away meanwhile."""
        from confluent_kafka import Producer

        states: list[str] = []
        client = Producer(
            {
                "bootstrap.servers": self.address(),
                **self.login(),
                "enable.idempotence": True,
                "log_level": 0,
                "statistics.interval.ms": 20,
                "stats_cb": lambda text: states.append(json.loads(text)["eos"]["idemp_state"]),
            }
        )
        deadline = time.monotonic() + _PRODUCER_ID_SECONDS
        while "Assigned" not in states and time.monotonic() < deadline:
            client.poll(0.02)
