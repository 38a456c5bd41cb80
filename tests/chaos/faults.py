"""The faults. Each takes a seeded `Random`, holds what it breaks, and has mended it when it returns."""

import contextlib
import os
import signal
import threading
import time
from pathlib import Path
from typing import NamedTuple

from chaos.jobs import SLOTS
from chaos.server_faults import ServerFaults
from fanfold.client.backend import new_command
from fanfold_schemas.commands import ControlConsumer
from fanfold_schemas.errors import Unavailable
from fanfold_schemas.ids import Ids, complete
from fanfold_topics.admin import Admin
from fanfold_topics.names import ORCHESTRATOR
from fanfold_topics.records import command_record

_STOP_SECONDS = 90


class Fault(NamedTuple):
    kind: str
    target: str
    at: float
    mended_at: float


class Closing(Exception):
    """The experiment is over."""


class Faults(ServerFaults):
    def __init__(self, cluster, servers, fleet, closing, client, jobs, trigger):
        self.dealt = []
        self.skipped_records = self.reread_records = 0
        self._cluster, self._servers, self._fleet, self._closing = cluster, servers, fleet, closing
        self._client, self._jobs, self._trigger = client, jobs, trigger
        self.runs_across_rollouts = 0
        self._brokers, self._postgres, self._deploy = threading.Lock(), threading.Lock(), threading.Lock()
        self._groups = {consumer: threading.Lock() for consumer in SLOTS}
        # A request whose connection is cut takes its whole timeout, and all that while its group reads nothing.
        self._movers = {consumer: Admin(cluster.settings, timeout=2) for consumer in (*SLOTS, ORCHESTRATOR)}

    def deal(self, kind, random):
        with contextlib.suppress(Closing):
            target, at = getattr(self, kind)(random)
            self.dealt.append(Fault(kind, target, at, time.time()))

    def _sleep(self, seconds):
        if self._closing.wait(seconds):
            raise Closing

    def _until(self, condition):
        while True:
            with contextlib.suppress(Unavailable):
                if value := condition():
                    return value
            self._sleep(0.1)

    @contextlib.contextmanager
    def _holding(self, members):
        """The first of `members` that no other fault has, once it is serving."""
        member = self._until(lambda: next((one for one in members if one.lock.acquire(blocking=False)), None))
        try:
            self._until(member.revive)
            yield member
        finally:
            member.lock.release()

    def _any_of(self, members, random):
        return self._holding(random.sample(members, len(members)))

    # Processes

    def _kill(self, members, random, down_seconds):
        with self._any_of(members, random) as member:
            at = time.time()
            member.kill()
            self._sleep(down_seconds)
            return member.life, at

    def kill_worker(self, random):
        return self._kill(self._fleet.workers, random, random.uniform(0, 2))

    def kill_worker_alone(self, random):
        return self._kill(self._fleet.workers, random, random.choice([0, 12]))

    def kill_orchestrator(self, random):
        return self._kill(self._fleet.orchestrators, random, random.uniform(0, 2))

    def kill_worker_under_supervisor(self, random):
        with self._any_of(self._fleet.workers, random) as member:
            threads = Path(f"/proc/{member.process.pid}/task")
            children = self._until(lambda: " ".join(each.read_text() for each in threads.glob("*/children")).split())
            os.kill(int(children[0]), signal.SIGKILL)
            return member.life, time.time()

    def kill_orchestrator_before_publishing(self, random):
        while True:
            with self._any_of(self._fleet.orchestrators, random) as member:
                if member.end_by(signal.SIGUSR1, 10):
                    return member.life, time.time()

    def _freeze(self, victim, seconds):
        at = time.time()
        victim.signal(signal.SIGSTOP)
        try:
            self._sleep(seconds)
        finally:
            victim.signal(signal.SIGCONT)
        return at

    def _freeze_one(self, members, random):
        with self._any_of(members, random) as member:
            seconds = self._cluster.settings.worker_timeout + random.uniform(2, 5)
            return member.life, self._freeze(member, seconds)

    def freeze_worker(self, random):
        return self._freeze_one(self._fleet.workers, random)

    def freeze_orchestrator(self, random):
        return self._freeze_one(self._fleet.orchestrators, random)

    def _stop(self, member):
        if not member.end_by(signal.SIGTERM, _STOP_SECONDS) and not self._closing.is_set():
            self._fleet.crashes.append(f"{member.life} had not ended {_STOP_SECONDS} s after SIGTERM")

    def rolling_deploy(self, random):
        with self._deploy:
            at = time.time()
            self._fleet.release += 1
            for member in random.sample(self._fleet.members, len(self._fleet.members)):
                with self._holding([member]):
                    self._stop(member)
                    self._until(member.revive)
            return f"release {self._fleet.release}", at

    def incompatible_rollout(self, random):
        """One worker keeps the old code, and is restarted with it, until no run needs it."""
        with self._deploy:
            at, old = time.time(), self._current_version().version
            *first, last = random.sample(self._fleet.workers, len(self._fleet.workers))
            edition = last.edition + 1
            # Whatever else the load is doing, both versions have a run while both have workers.
            held = self._trigger().name
            self._client.wait(held, until=("running", "waiting", "blocked"), timeout="10m")
            self._client.pause(held)
            for member in first:
                self._replace(member, edition)
                if member is first[0]:
                    self.runs_across_rollouts += self._version(old).stranded_runs
                    self._client.resume(held)
                self._trigger()
            earlier = [job.name for job in self._jobs]
            self._replace(last, last.edition)
            if self._current_version().version == old:
                self._fleet.crashes.append(f"the restart of {last.life} made its version current again")
            started = "SELECT count(*) FROM ns.runs WHERE id = ANY (%s)"  # a trigger may still be on its way
            self._until(lambda: self._cluster.sql(started, earlier) == [{"count": len(earlier)}])
            self._until(lambda: not any(each.stranded_runs for each in self._client.versions("intake")))
            self._replace(last, edition)
            return f"edition {edition}", at

    def _replace(self, member, edition):
        with self._holding([member]):
            self._stop(member)
            member.edition = edition
            self._until(member.revive)

    def _current_version(self):
        return next(each for each in self._client.versions("intake") if each.current)

    def _version(self, version):
        return next(each for each in self._client.versions("intake") if each.version == version)

    # Servers

    def _restart(self, server, end, random):
        at = time.time()
        end()
        self._sleep(random.uniform(0, 3))
        server.start()
        return at

    def restart_postgres(self, random):
        with self._postgres:
            return "postgres", self._restart(self._servers.postgres, self._servers.postgres.stop, random)

    def kill_postgres(self, random):
        with self._postgres:
            return "postgres", self._restart(self._servers.postgres, self._servers.postgres.kill, random)

    def _is_replicated(self):
        admin = self._cluster.admin
        with admin.asking():
            topics = admin.client.list_topics(timeout=3).topics.values()
        return all(len(one.isrs) == len(one.replicas) for topic in topics for one in topic.partitions.values())

    def _break_broker(self, random, damage):
        # One at a time, which is what three replicas promise to survive.
        with self._brokers:
            self._until(self._is_replicated)
            broker = random.choice(self._servers.brokers)
            return broker.folder.parent.name, damage(broker)

    def kill_broker(self, random):
        return self._break_broker(random, lambda broker: self._restart(broker, broker.kill, random))

    def restart_broker(self, random):
        return self._break_broker(random, lambda broker: self._restart(broker, broker.stop, random))

    def freeze_broker(self, random):
        return self._break_broker(random, lambda broker: self._freeze(broker, random.uniform(7, 10)))

    def cut_postgres(self, random):
        self._servers.postgres.relay.cut(random)
        return "postgres", time.time()

    def cut_kafka(self, random):
        broker = random.choice(self._servers.brokers)
        broker.relay.cut(random)
        return broker.folder.parent.name, time.time()

    # Offsets

    def _move(self, consumer, topics, back):
        """Move an empty group `back` records in each partition, or if that is 0, to the end."""
        admin, group = self._movers[consumer], self._cluster.names.group(consumer)
        if admin.member_count(group):
            return False
        places = admin.places(topics)
        before = admin.positions(group, places)
        after = {place: max(0, at - back) for place, at in before.items()} if back else admin.end_offsets(places)
        admin.move(group, after)
        moved = sum(after.values()) - sum(before.values())
        self.skipped_records += max(0, moved)
        self.reread_records += max(0, -moved)
        return True

    def _step_out(self, consumer, seconds):
        command = new_command(ControlConsumer(consumer=consumer, step_out_seconds=seconds), "chaos")
        record = command_record(self._cluster.names, command, complete(Ids("", "", ""), command.id), consumer)
        self._cluster.producer.deliver([record], give_up=self._closing.is_set)

    def _move_work(self, random, back):
        consumer = random.choice(list(SLOTS))
        with self._groups[consumer]:
            at = time.time()
            self._step_out(consumer, 3600)
            self._until(lambda: self._move(consumer, [self._cluster.names.work(consumer)], back))
            self._step_out(consumer, 0)
            return consumer, at

    def rewind_work(self, random):
        return self._move_work(random, random.randint(1, 500))

    def skip_work(self, random):
        return self._move_work(random, 0)

    def _move_inbox(self, topics, back):
        first, second = self._fleet.orchestrators
        with self._holding([first]), self._holding([second]):
            at = time.time()
            self._stop(first)
            self._stop(second)
            self._until(lambda: self._move(ORCHESTRATOR, topics, back))
            return ORCHESTRATOR, at

    def rewind_inbox(self, random):
        return self._move_inbox(self._cluster.names.inbox, random.randint(1, 2000))

    def skip_results(self, _random):
        # A command that is skipped was never received, so only results can be.
        return self._move_inbox([self._cluster.names.results], 0)
