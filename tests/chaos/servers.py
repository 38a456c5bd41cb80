"""A Postgres and a Kafka cluster in a home of their own, reached through relays."""

import base64
import contextlib
import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

from chaos.network import Network, Relay
from chaos.reaper import Reaper, signal_group
from fanfold.local import Endpoints, kafka, postgres

_CLUSTER = """
node.id={number}
listeners=CLIENT://{client},INTERNAL://{internal},CONTROLLER://{controller}
advertised.listeners=CLIENT://{relay},INTERNAL://{internal}
listener.security.protocol.map=CLIENT:PLAINTEXT,INTERNAL:PLAINTEXT,CONTROLLER:SASL_PLAINTEXT
inter.broker.listener.name=INTERNAL
controller.quorum.voters={voters}
offsets.topic.replication.factor={brokers}
offsets.topic.num.partitions=3
min.insync.replicas={in_sync}
authorizer.class.name=org.apache.kafka.metadata.authorizer.StandardAuthorizer
allow.everyone.if.no.acl.found=true
# Until there is a quorum, only a super user may vote, and no ACL binds one. So controllers log in, and clients do not.
super.users=User:node
sasl.mechanism.controller.protocol=PLAIN
listener.name.controller.sasl.enabled.mechanisms=PLAIN
listener.name.controller.plain.sasl.jaas.config=org.apache.kafka.common.security.plain.PlainLoginModule required \
    username="node" password="node" user_node="node";
"""


def _quietly(_message):
    pass


class _Breakable:
    """What a local server needs in order to be broken, and to be cleaned up after."""

    def join(self, servers):
        self._servers = servers
        self.folder.mkdir(mode=0o700, parents=True)
        self._choose_ports(_quietly)
        self.relay = Relay(servers.network, lambda: self._ports()["client"])
        return self

    def _spawn(self, command, **options):
        super()._spawn(command, **options)
        self._servers.reaper.watch(self.folder.parent.name, self._recorded_pid())

    def start(self):
        super().start(_quietly)

    def stop(self):
        super().stop()
        self._servers.reaper.watch(self.folder.parent.name, None)

    def signal(self, number):
        if pid := self.pid():
            signal_group(pid, number)

    def kill(self):
        self.signal(signal.SIGKILL)
        self._await_exit()
        self._servers.reaper.watch(self.folder.parent.name, None)


class Postgres(_Breakable, postgres.Postgres):
    def relayed_url(self, role):
        return self.url(role).replace(self.address(), self.relay.address)


class Broker(_Breakable, kafka.Kafka):
    listeners = ("client", "internal", "controller")

    def _launch(self, notify):
        brokers = self._servers.brokers
        config = self.folder / "server.properties"
        # Of two values for one property, the later counts.
        config.write_text(
            (kafka.PROPERTIES + _CLUSTER).format(
                **{name: self.address(name) for name in self.listeners},
                number=brokers.index(self) + 1,
                relay=self.relay.address,
                voters=",".join(f"{n}@{broker.address('controller')}" for n, broker in enumerate(brokers, 1)),
                brokers=len(brokers),
                in_sync=max(1, len(brokers) - 1),
            )
        )
        if not self._data.exists():
            arguments = ["format", f"--cluster-id={self._servers.cluster_id}", f"--config={config.name}"]
            self._set_up(self.tool("kafka.tools.StorageTool", *arguments), "Kafka has no data.", cwd=self.folder)
        java, *arguments = self.tool("kafka.Kafka", config.name)
        options = [*kafka.BROKER_OPTIONS, "-Xmx512m"]
        self._spawn([java, *options, *arguments], cwd=self.folder, env={"LC_ALL": "C.UTF-8"})


class Servers(contextlib.ExitStack):
    """Leaving it ends the servers, and deletes all but their logs."""

    def __init__(self, home, brokers):
        super().__init__()
        self._home, self._count = home, brokers
        self.cluster_id = base64.urlsafe_b64encode(os.urandom(16)).decode().rstrip("=")

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            self.reaper = stack.enter_context(Reaper())
            self.network = stack.enter_context(Network())
            self.postgres = Postgres(self._home / "database").join(self)
            self.spare_postgres = Postgres(self._home / "standby").join(self)
            """It does not run until `standby.follow` starts it."""
            self.brokers = [Broker(self._home / f"broker-{n + 1}").join(self) for n in range(self._count)]
            everything = [self.postgres, *self.brokers]
            for server in (self.spare_postgres, *everything):
                stack.callback(shutil.rmtree, server.folder / "data", ignore_errors=True)
                stack.callback(server.stop if isinstance(server, Postgres) else server.kill)
            with ThreadPoolExecutor() as pool:
                list(pool.map(lambda server: server.start(), everything))
            self.push(stack.pop_all())
        roles = (postgres.OWNER, postgres.ORCHESTRATOR, postgres.WORKER)
        bootstrap = ",".join(broker.relay.address for broker in self.brokers)
        self.endpoints = Endpoints(bootstrap, *map(self.postgres.relayed_url, roles))
        return self
