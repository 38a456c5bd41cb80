"""One job on the chart's pods, each a process on a host of its own. `slow_hosts.py` runs it, in new namespaces.

A loop stands for KEDA and the kubelet. It asks what the ScaledObject asks, and starts and stops workers to match.
"""

import contextlib
import itertools
import sys
import time
from pathlib import Path

from fanfold import Client
from fanfold.local import postgres
from fanfold_foundation.settings import Settings
from kube import app, charts
from kube.hosts import Kafka, Postgres, Switch

PAGES = 900
CUT_SECONDS = 60
began = time.monotonic()


def say(text):
    print(f"{time.monotonic() - began:4.0f} s  {text}", flush=True)


class Pod:
    def __init__(self, site, workload, name):
        self.workload, self.host, self.stopped_at = workload, site.switch.add(name), None
        command, env = charts.process_of(workload, site.secrets)
        self.process = self.host.spawn(command, env, site.folder / "home", site.folder / f"{name}.log")

    def passes(self, probe):
        return charts.passes(self.workload, probe, self.host.address)

    def stop(self):
        self.stopped_at = time.monotonic()
        self.process.terminate()

    def has_ended(self):
        """It may end only when it is told to, cleanly, and within its grace period."""
        status, grace = self.process.poll(), self.workload["spec"]["template"]["spec"]["terminationGracePeriodSeconds"]
        if status is None:
            assert not self.stopped_at or time.monotonic() < self.stopped_at + grace, f"{self.host.name} did not stop"
        else:
            assert self.stopped_at and status == 0, f"{self.host.name} exited with {status}"
        return status is not None


class Site:
    def __init__(self, folder):
        self.folder, self.switch = folder, Switch()
        (folder / "home").mkdir()
        database = Postgres(folder).start_on(self.switch.add("postgres"))
        broker = Kafka(folder).start_on(self.switch.add("kafka"))
        urls = [database.url(role) for role in (postgres.OWNER, postgres.ORCHESTRATOR, postgres.WORKER)]
        self.secrets = {"fanfold-database": charts.database_secret(urls), "fanfold-console": {"token": "t" * 16}}
        settings = Settings(kafka=broker.address(), librdkafka=broker.login(), database_url=urls[-1])
        self.secrets["kafka-login"] = {name: text for name, text in settings.environment().items() if "_KAFKA_" in name}
        self.client = Client(settings)
        scaling = {"enabled": True, "maxReplicas": 4, "pollingSeconds": 1, "cooldownSeconds": 5}
        group = {"autoscaling": scaling, "env": {"READ_SECONDS": "2"}}
        values = charts.REQUIRED | {"app": app.__file__, "kafka": settings.kafka, "workers": {"all": group}}
        values["pods"] = values["pods"] | {"envFromSecrets": ["kafka-login"]}
        self._objects = charts.rendered(folder, values)
        self.scaled = self._objects["ScaledObject", "fanfold-worker-all"]
        self.workers, self.sizes, self._leaving = [], [0], []
        self._names, self._wanted = (f"worker{n}" for n in itertools.count(1)), []

        assert Pod(self, self._objects["Job", "fanfold-migrate"], "migrate").process.wait(300) == 0
        orchestrator = self._objects["Deployment", "fanfold-orchestrator"]
        self.orchestrators = [
            Pod(self, orchestrator, f"orchestrator{n + 1}") for n in range(orchestrator["spec"]["replicas"])
        ]
        self.services = [*self.orchestrators, Pod(self, self._objects["Deployment", "fanfold-console"], "console")]

    def scale_until(self, condition, timeout):
        deadline = time.monotonic() + timeout
        while not condition():
            assert time.monotonic() < deadline, f"still waiting after {timeout} s"
            assert not any(pod.has_ended() for pod in (*self.services, *self.workers))
            self._leaving = [pod for pod in self._leaving if not pod.has_ended()]
            self._scale()
            time.sleep(self.scaled["spec"]["pollingInterval"])

    def _scale(self):
        """It grows at once, and shrinks to the most that was wanted during the cooldown."""
        for pod in self.orchestrators:
            with contextlib.suppress(OSError):
                wanted, now = charts.wanted_replicas(self.scaled, pod.host.address), time.monotonic()
                self._wanted.append((now, wanted))
                since = now - self.scaled["spec"]["cooldownPeriod"]
                return self._resize(max(size for at, size in self._wanted if at > since))
        return None

    def _resize(self, size):
        if size != len(self.workers):
            self.sizes.append(size)
            say(f"{len(self.workers)} -> {size} workers")
        while len(self.workers) < size:
            self.workers.append(Pod(self, self._objects["Deployment", "fanfold-worker-all"], next(self._names)))
        while len(self.workers) > size:
            self._leaving.append(self.workers.pop())
            self._leaving[-1].stop()

    def is_at_zero(self):
        return not (self.workers or self._leaving)


def main(folder, victim):
    site = Site(folder)
    client = site.client
    site.scale_until(lambda: all(pod.passes("startupProbe") for pod in site.services), 240)
    assert charts.wanted_replicas(site.scaled, site.orchestrators[0].host.address) == 0 and site.sizes == [0]
    run = client.trigger("scans", PAGES)
    say(f"started a job of {PAGES} files")

    def done():
        return sum(node.succeeded for node in client.get(run).nodes if node.node == "read")

    def hosts():
        return {item.output["host"] for item in client.items(run, "read", state="succeeded", limit=PAGES)}

    site.scale_until(lambda: done() and len(hosts()) == 4, 300)
    pod, before, cut_at = (site.workers if victim == "worker" else site.orchestrators)[0], done(), time.monotonic()
    pod.host.cut_off()
    say(f"cut off {pod.host.name}, with {before} files done")
    site.scale_until(lambda: time.monotonic() > cut_at + CUT_SECONDS, 2 * CUT_SECONDS)
    assert not pod.passes("readinessProbe")
    after = done()
    assert before + 100 < after < PAGES, "the job must go on during the cut, and outlast it"
    pod.host.connect()
    say(f"connected it again, with {after} files done")
    site.scale_until(lambda: pod.stopped_at or pod.passes("readinessProbe"), 120)
    say("it has been scaled away" if pod.stopped_at else "it is ready again")
    site.scale_until(lambda: client.get(run).status != "running", 400)
    say(f"the run has {client.get(run).status}")
    site.scale_until(site.is_at_zero, 120)

    assert client.get(run).status == "succeeded"
    assert client.read_file(client.output(run, "report")) == app.expected_report(PAGES)
    assert (done(), max(site.sizes), site.sizes[-1]) == (PAGES, 4, 0)
    # The steps that a worker held when it was cut off have run elsewhere, and its late results are kept as letters.
    late = [letter.reason for letter in client.letters()]
    assert set(late) <= ({"stale"} if victim == "worker" else set()), late
    assert not list((folder / "home").iterdir())
    for each in site.services:
        each.stop()
    while not all(each.has_ended() for each in site.services):
        time.sleep(0.1)
    say(f"the report is right, {len(late)} results came late, and the workers numbered {site.sizes}")


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
