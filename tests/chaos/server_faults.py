"""Faults of the servers as others run them: a failover of Postgres, and offsets that Kafka forgets."""

import subprocess
import sys
import time

from chaos import standby
from chaos.jobs import SLOTS
from fanfold_topics.names import ORCHESTRATOR

# In a process of its own, because this call can crash its process when the group's coordinator moves.
_DELETE_GROUP = """
import sys, confluent_kafka.admin
client = confluent_kafka.admin.AdminClient({"bootstrap.servers": sys.argv[1]})
client.delete_consumer_groups([sys.argv[2]], request_timeout=2)[sys.argv[2]].result(3)
"""


class ServerFaults:
    """A part of `Faults`, whose helpers it uses."""

    def fail_over_postgres(self, random):
        """The address moves to the promoted standby, as a proxy or a DNS name would move it."""
        servers = self._servers
        with self._postgres:
            old, new = servers.postgres, servers.spare_postgres
            standby.follow(old, new)
            self._sleep(random.uniform(0.5, 2))
            at = time.time()
            old.kill()
            servers.postgres, servers.spare_postgres = new, old
            new.relay, old.relay = old.relay, new.relay
            new.relay.port = lambda: new._ports()["client"]
            self._sleep(random.uniform(0, 3))  # the services find it read-only
            standby.promote(new)
            return "postgres", at

    def _forget(self, consumer, topics):
        """To a reader, a deleted group is the same as one whose offsets have expired. Kafka deletes only empty ones."""
        admin, group = self._movers[consumer], self._cluster.names.group(consumer)
        if admin.member_count(group):
            return False
        subprocess.run([sys.executable, "-c", _DELETE_GROUP, self._cluster.settings.kafka, group], capture_output=True)
        return not admin.committed(group, admin.places(topics))

    def expire_work_offsets(self, random):
        consumer = random.choice(list(SLOTS))
        with self._groups[consumer]:
            at = time.time()
            self._step_out(consumer, 3600)
            self._until(lambda: self._forget(consumer, [self._cluster.names.work(consumer)]))
            self._step_out(consumer, 0)
            return consumer, at

    def expire_inbox_offsets(self, _random):
        first, second = self._fleet.orchestrators
        with self._holding([first]), self._holding([second]):
            at = time.time()
            self._stop(first)
            self._stop(second)
            self._until(lambda: self._forget(ORCHESTRATOR, self._cluster.names.inbox))
            return ORCHESTRATOR, at
