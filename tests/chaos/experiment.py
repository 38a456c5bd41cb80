"""One experiment: start everything, deal the faults under load, let the load finish, and check."""

import contextlib
import statistics
import threading
import time
import traceback
from collections import Counter
from dataclasses import dataclass, field, replace
from random import Random

from harness import Cluster, until
from model_server import ModelServer

from chaos import checker, lasting, recoveries, sabotage
from chaos.checker import Problem
from chaos.faults import Faults
from chaos.fleet import Fleet
from chaos.jobs import SLOTS, Job
from chaos.oncall import Operator
from chaos.outside import Outside
from chaos.servers import Servers
from fanfold import Client
from fanfold.environment import set_up
from fanfold_foundation.settings import Settings

RECOVERY_LIMIT = 20
_LEAD_SECONDS, _WAVE_SECONDS = 2, 6

_PROGRESS = """SELECT (SELECT count(*) FROM ns.runs WHERE parent IS NULL AND ended_at IS NOT NULL) AS ended,
                      (SELECT sum(succeeded + failed) FROM ns.visits) AS settled"""
_SERVING = """SELECT count(*) FROM ns.live_workers, jsonb_each(serving) share
              WHERE share.key = ANY(%s) AND share.value -> 'partitions' <> '[]'"""
_TAKEN = """SELECT consumer AS place, calls FROM ns.loads WHERE calls <> 0
            UNION ALL SELECT run_id || ' ' || node, calls FROM ns.visits WHERE calls <> 0
            UNION ALL SELECT worker, count(*) FROM ns.claims JOIN ns.live_workers w ON w.id = worker GROUP BY worker"""


@dataclass(frozen=True)
class Plan:
    brokers: int
    waves: int
    """Each has its share of the faults, all within a few seconds."""
    runs_per_wave: int
    size: int
    faults: dict[str, int]
    lone_kills: int = 0
    """Workers that are killed first, with no other fault about."""
    judges_speed: bool = False
    """Whether the recovery from every kill of a worker is held to the limit."""
    lasting: tuple[str, ...] = ()
    """The faults that stay until they are lifted. They come last, one at a time."""
    patience: float = 60
    """A load that makes no progress for this long, with nothing broken, is stuck."""
    settings: dict = field(default_factory=dict)


FULL = Plan(
    brokers=3,
    waves=13,
    runs_per_wave=11,
    size=300,
    lone_kills=3,
    lasting=lasting.KINDS,
    judges_speed=True,
    faults={
        "kill_worker": 26,
        "kill_worker_under_supervisor": 12,
        "freeze_worker": 12,
        "rolling_deploy": 4,
        "incompatible_rollout": 2,
        "kill_orchestrator": 12,
        "kill_orchestrator_before_publishing": 10,
        "freeze_orchestrator": 6,
        "kill_broker": 6,
        "restart_broker": 2,
        "freeze_broker": 3,
        "cut_kafka": 42,
        "kill_postgres": 4,
        "restart_postgres": 4,
        "cut_postgres": 40,
        "rewind_work": 7,
        "skip_work": 7,
        "rewind_inbox": 3,
        "skip_results": 3,
        "fail_over_postgres": 2,
        "expire_work_offsets": 3,
        "expire_inbox_offsets": 2,
    },
)
SHORT = Plan(
    brokers=1,
    waves=1,
    runs_per_wave=12,
    size=100,
    patience=30,
    faults={
        "kill_worker": 1,
        "freeze_worker": 1,
        "kill_orchestrator_before_publishing": 1,
        "kill_postgres": 1,
        "cut_postgres": 2,
        "cut_kafka": 2,
        "rewind_work": 1,
        "skip_work": 1,
    },
    settings={"worker_timeout": 4, "librdkafka": {"session.timeout.ms": "3000", "heartbeat.interval.ms": "500"}},
)
LASTING = Plan(brokers=3, waves=1, runs_per_wave=2, size=100, faults={}, lasting=lasting.KINDS)
SHORT_ROLLOUT = replace(SHORT, size=300, faults=SHORT.faults | {"incompatible_rollout": 1})


class ThreadGroup(contextlib.AbstractContextManager):
    """Threads whose errors end the experiment."""

    def __init__(self):
        self.closing = threading.Event()
        self.errors = []

    def start(self, action, *arguments):
        def guarded():
            try:
                action(*arguments)
            except Exception:
                if not self.closing.is_set():
                    self.errors.append(traceback.format_exc())

        thread = threading.Thread(target=guarded, daemon=True)
        thread.start()
        return thread

    def sleep_until(self, moment):
        self.closing.wait(max(0, moment - time.time()))
        assert not self.errors, self.errors[0]

    def __exit__(self, *_):
        self.closing.set()


class Experiment:
    def __init__(self, plan, seed, home, without="", say=lambda line: None):
        self.problems = []
        self.figures = {}
        self._plan, self._seed, self._home, self._without, self._say = plan, seed, home, without, say
        self._random = Random(seed)
        self._jobs, self._accepted = [], []
        self._numbering = threading.Lock()
        self._fault_threads = []

    def run(self):
        began = time.time()
        with contextlib.ExitStack() as stack:
            self._open(stack)
            self._say(f"Everything is up after {time.time() - began:.0f} s.")
            self._storm()
            calm_at, self._begun_in_storm = time.time(), len(self._outside.begins)
            if self._drain():
                self.figures["seconds from the last wave to the last run's end"] = round(time.time() - calm_at)
                self._probe_slots()
            self._judge()
            self._deal_lasting_faults()
        self.figures["seconds in all"] = round(time.time() - began)
        return self

    def _open(self, stack):
        self._servers = servers = stack.enter_context(Servers(self._home, self._plan.brokers))
        settings = Settings(
            **vars(servers.endpoints) | self._plan.settings,
            replication=self._plan.brokers,
            owner="chaos",
            respond_within="1h",
        )
        self._cluster = cluster = stack.enter_context(Cluster(settings, self._home))
        until(lambda: len(cluster.admin.client.list_topics(timeout=30).brokers) == self._plan.brokers)
        set_up(settings)
        if self._without in sabotage.SQL:
            cluster.sql(sabotage.SQL[self._without])
        self._outside = outside = Outside(servers.network, self._seed)
        model = stack.enter_context(ModelServer(outside.model))
        variables = {"CHAOS_OUTSIDE": outside.address, "CHAOS_MODEL": model.url, "CHAOS_WITHOUT": self._without}
        self._fleet = fleet = stack.enter_context(Fleet(settings, variables, self._home, servers.reaper))
        self._client = stack.enter_context(Client(settings, patience="1h"))
        stack.callback(lambda: [thread.join() for thread in self._fault_threads])
        stack.callback(fleet.closing.set)
        self._threads = threads = stack.enter_context(ThreadGroup())
        self._faults = Faults(cluster, servers, fleet, threads.closing, self._client, self._jobs, self._trigger)
        self._operator = Operator(cluster, self._client, outside, fleet.workers, threads)
        until(self._is_whole, 120)
        self._client.runs()  # connects, which takes servers that are up
        threads.start(self._operator.work)

    def _is_whole(self):
        seats = len(SLOTS) * len(self._fleet.workers)
        return self._fleet.is_serving() and self._cluster.sql(_SERVING, list(SLOTS)) == [{"count": seats}]

    def _trigger(self):
        with self._numbering:
            number = len(self._jobs)
            self._jobs.append(job := Job(name=f"s{self._seed}r{number}", size=self._plan.size, fails=number % 10 == 5))

        def send():
            self._client.trigger("intake", job, run_id=job.name)
            self._accepted.append(job)

        self._threads.start(send)
        return job

    def _deal(self, kind, seed):
        self._fault_threads.append(self._threads.start(self._faults.deal, kind, Random(seed)))

    def _follow(self, agenda):
        began = time.time()
        for at, action, *arguments in sorted(agenda, key=lambda entry: entry[0]):
            self._threads.sleep_until(began + at)
            action(*arguments)

    def _await(self, condition, seconds):
        """Whether `condition` came to hold."""
        deadline = time.time() + seconds
        while not (held := condition()) and time.time() < deadline:
            self._threads.sleep_until(time.time() + 0.1)
        return held

    def _storm(self):
        plan, random = self._plan, self._random
        for _ in range(plan.lone_kills):
            self._await(self._is_whole, plan.patience)
            load = [(at, self._trigger) for at in (0, 0.5, 1, 1.5, 5, 10, 15)]
            self._follow([*load, (_LEAD_SECONDS, self._deal, "kill_worker_alone", random.random())])
            self._threads.sleep_until(time.time() + _LEAD_SECONDS + RECOVERY_LIMIT - load[-1][0])
        kinds = list(Counter(plan.faults).elements())
        random.shuffle(kinds)
        mendings = []
        for wave in range(plan.waves):
            began = time.time()
            mendings.append(self._wave(kinds[wave :: plan.waves]))
            self._say(
                f"Wave {wave + 1} took {time.time() - began:.0f} s, {mendings[-1]:.1f} of them to recover. "
                f"So far: {len(self._faults.dealt)} faults, {len(self._outside.begins):,} steps begun."
            )
        self.figures["seconds from a wave's last fault until a new run fanned out"] = _spread(mendings)

    def _wave(self, kinds):
        """Returns the seconds from when all was mended until a run that was triggered then had fanned out."""
        plan, random = self._plan, self._random
        faults = [(_LEAD_SECONDS + random.uniform(0, _WAVE_SECONDS), self._deal, k, random.random()) for k in kinds]
        # Most of the load comes first, so that the faults find it in flight.
        moments = (
            (_LEAD_SECONDS + _WAVE_SECONDS) * (n / plan.runs_per_wave) ** 2 for n in range(1, plan.runs_per_wave)
        )
        self._follow([*faults, *((at, self._trigger) for at in moments)])
        is_mended = self._await(lambda: not any(one.is_alive() for one in self._fault_threads), 4 * plan.patience)
        assert is_mended, f"One of these could not be dealt or mended: {kinds}"
        mended_at, job = time.time(), self._trigger()
        if not self._await(lambda: job.name in self._outside.under_way, plan.patience):
            self.problems.append(Problem("stuck", f"{job.name} had not fanned out after {plan.patience} s"))
        return time.time() - mended_at

    def _drain(self):
        """Whether every run ended. The tables only say when to look; the checker says what happened."""
        progress, deadline = None, 0
        while (now := self._cluster.sql(_PROGRESS)[0])["ended"] < len(self._jobs):
            if now != progress:
                progress, deadline = now, time.time() + self._plan.patience
            elif time.time() > deadline:
                for run in self._cluster.sql("SELECT id FROM ns.runs WHERE ended_at IS NULL LIMIT 20"):
                    view = self._client.get(run["id"])
                    self.problems.append(Problem("stuck", f"{view.id} is {view.status}: {view.why}"))
                    (self._home / f"{len(self.problems)}-effects.log").write_text(repr(self._client.effects(view.id)))
                return False
            self._threads.sleep_until(time.time() + 0.25)
        return True

    def _eventually(self, condition):
        return self._await(condition, self._plan.patience)

    def _probe_slots(self):
        """Nothing may be counted as in flight, and every slot of every worker must take a handler at the same time."""
        until(self._is_whole)
        if not self._eventually(lambda: not self._cluster.sql(_TAKEN)):
            self.problems.append(Problem("leaked", f"with no run left, these are taken: {self._cluster.sql(_TAKEN)}"))
        wanted = {consumer: slots * len(self._fleet.workers) for consumer, slots in SLOTS.items()}
        self._client.trigger("probe", wanted)
        if not self._eventually(lambda: self._outside.present >= Counter(wanted)):
            self.problems.append(Problem("leaked", f"{dict(self._outside.present)} handlers fit in, of {wanted}"))
        self._outside.doors_open = True

    def _judge(self):
        outside, faults = self._outside, self._faults
        self._eventually(lambda: not self._cluster.sql("SELECT id FROM ns.outbox"))
        topics = checker.Topics(self._cluster)
        self.problems += checker.check(self._accepted, outside, topics)
        self.problems += (Problem("crashed", text) for text in self._fleet.crashes)
        if "incompatible_rollout" in self._plan.faults and not faults.runs_across_rollouts:
            self.problems.append(Problem("slow", "no rollout caught a run under way, so routing was not tested"))
        repeats = Counter(effect for (effect, _), calls in outside.calls.items() for _ in calls[1:])
        self.figures |= {
            "runs": len(self._accepted),
            "items": sum(job.items for job in self._accepted),
            "steps dispatched": sum(map(len, topics.steps.values())),
            "share of steps begun by the end of the last wave": f"{self._begun_in_storm / len(outside.begins):.0%}",
            "faults": len(faults.dealt),
            "faults by kind": dict(Counter(fault.kind for fault in faults.dealt).most_common()),
            "runs under way that a rollout's code could not serve": faults.runs_across_rollouts,
            "runs by edition": dict(Counter(checker.edition_of(job, outside) for job in self._accepted)),
            "records skipped": faults.skipped_records,
            "records read again": faults.reread_records,
            "effects": dict(Counter(effect for effect, _ in outside.calls)),
            "effects received again": dict(repeats),
            "model answers": sum(map(len, outside.answers.values())),
            "prompts": len(outside.answers),
            "dead letters": dict(Counter(letter["reason"] for letter in topics.letters.values())),
            "operator": dict(self._operator.done),
        }
        self._time_recoveries(topics)
        (self._home / "faults.log").write_text("".join(f"{fault}\n" for fault in faults.dealt))

    def _deal_lasting_faults(self):
        faults = lasting.LastingFaults(self._cluster, self._servers, self._client, self._home)
        earlier_crashes = len(self._fleet.crashes)
        for kind in self._plan.lasting:
            faults.deal(kind)
            self._say(f"The lasting fault {kind} has been dealt and lifted.")
        self.figures |= faults.figures
        self.problems += [
            *faults.problems,
            *(Problem("crashed", text) for text in self._fleet.crashes[earlier_crashes:]),
        ]

    def _time_recoveries(self, topics):
        found = list(recoveries.measure(self._faults.dealt, self._outside.begins, topics.answered, self._fleet.lives))
        for kind in recoveries.KILLS:
            if own := [one for one in found if one.kill.kind == kind]:
                name = f"seconds until its steps ran again, after {kind}"
                self.figures[f"{name}, from the kill"] = _spread([one.seconds for one in own])
                self.figures[f"{name}, with both servers reachable"] = _spread([one.reachable_seconds for one in own])
                self.figures[f"{name}, and an orchestrator and a worker awake"] = _spread(
                    [one.attended_seconds for one in own]
                )
        (self._home / "recoveries.log").write_text("".join(f"{one.story(topics.sent_at)}\n" for one in found))
        if self._plan.judges_speed:
            slow = [one for one in found if one.attended_seconds > RECOVERY_LIMIT]
            self.problems += (Problem("slow", one.story(topics.sent_at)) for one in slow)
            if not found:
                self.problems.append(Problem("slow", "no kill caught a step running, so recovery was not measured"))


def _spread(seconds):
    return f"median {statistics.median(seconds):.1f}, most {max(seconds):.1f}, of {len(seconds)}"
