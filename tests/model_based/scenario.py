"""One seed's story: a stretch of faults and commands, and then a calm in which everything gets its answer."""

import itertools
import random
from contextlib import ExitStack
from unittest.mock import patch

from fanfold_orchestrator.core.messages import StepLost, TimerDue, interpret
from fanfold_orchestrator.core.registry import ConsumerPolicy, Registry
from fanfold_orchestrator.core.rules import breaker, queues, windows
from fanfold_orchestrator.engine import dispatcher
from fanfold_orchestrator.store import leases
from fanfold_schemas import commands
from fanfold_schemas.envelopes import RESULT, WORK
from fanfold_schemas.ids import Ids, complete, parse_step_id
from fanfold_schemas.routing import Offer, WorkerShare
from fanfold_topics.records import Record, command_record
from model_based import actors, rules
from model_based.backends import NAMES
from model_based.graphs import TOP, random_graphs

_ROUNDS_TO_END = 200
# With these, a handful of items behave as a million do: they block early, and are cancelled in several transactions.
_SMALL_LIMITS = [
    (breaker, "_EARLY_FAILURES", 2),
    (breaker, "_FAILING_STREAK", 3),
    (queues, "CHILDREN_AT_A_TIME", 3),
    (leases, "SHORTEST", 1),
    (windows, "_QUICK_SECONDS", 3),
    (windows, "_MOST_PACKED", 3),
    (dispatcher, "_ITEMS_AT_A_TIME", 2),
    (dispatcher, "_VISITS_AT_A_TIME", 2),
]


class Network:
    """Records on their way, which may be taken in any order."""

    def __init__(self):
        self.inbox, self.work, self.letters = [], [], set()
        self._offsets = itertools.count()

    def deliver(self, records, **_):
        offsets = [next(self._offsets) for _ in records]
        for record, offset in zip(records, offsets, strict=True):
            headers = dict(record.headers)
            ids = Ids(headers["run_id"], headers["step_id"], headers["traceparent"])
            if record.topic in NAMES.inbox:
                self.inbox.append((record.topic, ids, f"{record.topic}:0:{offset}", record.value))
            elif record.topic.startswith(NAMES.work("")):
                self.work.append((ids, WORK.decode(record.value)))
            elif "letter_id" in headers:
                self.letters.add(int(headers["letter_id"]))
        return offsets


class Scenario:
    def __init__(self, seed, backend):
        self.rng = rng = random.Random(seed)
        self.graphs = random_graphs(rng)
        self.backend, self.network, self.rules = backend, Network(), rules.Rules()
        self.failure_rate = rng.choice([0.05, 0.2, 0.5])
        self.now, self.more_to_do, self.faulty = 1000.0, False, True
        self.log = []
        self._swept = []
        self._command_ids = itertools.count()
        offer = Offer(self.graphs)
        registry = Registry(
            b"secret",
            {"plain": ConsumerPolicy(3), "redriving": ConsumerPolicy(2, 1, 30), "unserved": ConsumerPolicy(2)},
            {
                "plain": [WorkerShare(1, [0], offer), WorkerShare(2, [1, 2], offer)],
                "redriving": [WorkerShare(1, [0, 1], offer)],
            },
        )
        backend.reset(self.graphs, registry)
        self.state = backend.snapshot()

    def play(self):
        with ExitStack() as patches:
            for module, name, value in _SMALL_LIMITS if self.rng.random() < 0.5 else ():
                patches.enter_context(patch.object(module, name, value))
            self._play()

    def _play(self):
        rng = self.rng
        for number in range(rng.choice([1, 1, 2, 3])):
            self._send(
                commands.Trigger(workflow=TOP, run_id=f"r{number}", input=actors.encode(actors.elements(rng, "in")))
            )
        self._orchestrate()
        moves = {
            self._orchestrate: 10,
            self._work: 8,
            self._operate: rng.choice([1, 3, 6]),
            self._sweep: 2,
            self._tick: 1,
        }
        for move in rng.choices(list(moves), list(moves.values()), k=rng.choice([30, 80, 200])):
            move()
        self.faulty, self.failure_rate = False, 0
        for _ in range(_ROUNDS_TO_END):
            self._come_to_rest()
            rules.at_rest(self.state, self.network.letters)
            if all(generation.ended_at is not None for generation in self.state.generations()):
                return rules.at_end(self.state)
            for body in actors.remedies(rng, self.state):
                self._send(body)
        live = [(one, one.visits) for one in self.state.generations() if one.ended_at is None]
        raise AssertionError(f"stuck, though everything was answered: {live}")

    def _chance(self, chance):
        return self.faulty and self.rng.random() < chance

    def _send(self, body):
        command = commands.Command(f"c{next(self._command_ids)}", body, "someone", awaited=self.rng.random() < 0.8)
        ids = complete(Ids(getattr(body, "run_id", ""), "", ""), command.id)
        self.network.deliver([command_record(NAMES, command, ids)])

    def _take(self, waiting):
        """Some of `waiting`, in any order. One may stay, to come again."""
        self.rng.shuffle(waiting)
        count = self.rng.choice([1, 1, 2, 4, 16]) if self.faulty else len(waiting)
        taken = waiting[:count]
        waiting[:count] = [one for one in taken if self._chance(0.1)]
        return taken

    def _orchestrate(self):
        messages = [interpret(NAMES, *record) for record in self._take(self.network.inbox)]
        messages += self._take(self._swept)
        if not messages and not self.more_to_do and self.faulty:
            return
        self.now += 0.01
        self.log.append([getattr(one, "command", None) or getattr(one, "result", one) for one in messages])
        unit = self.backend.transact(self.rng, self.now, messages)
        self.more_to_do = unit.more_to_do or bool(unit.changes.visits)
        if self._chance(0.1):
            self.backend.abandon(unit)  # the orchestrator died between its commit and its publish
        else:
            self.backend.publish(unit, self.network)
        self.state = self.backend.snapshot()
        self.rules.after_transaction(self.state, messages, unit)

    def _work(self):
        for ids, work in self._take(self.network.work):
            if self._chance(0.07):
                continue  # the record or its result is lost
            spec = self.graphs[work["workflow"]].by_name[work["node"]]
            outcomes = [actors.outcome(self.rng, spec, work, step, self.failure_rate) for step in work["steps"]]
            if self._chance(0.02):
                outcomes[0]["step_id"] = self.rng.choice([f"{outcomes[0]['step_id']}999", "987654321.0.1", "what"])
            replay = self._chance(0.02)
            result = {"worker": "w", "started_at": self.now, "seconds": 1.0, "replay": replay, "outcomes": outcomes}
            self.network.deliver([Record(NAMES.results, ids.run_id, RESULT.encode(result), ids.headers())])

    def _operate(self):
        if self.state.runs:
            self._send(actors.command(self.rng, self.state))

    def _tick(self):
        self.now += self.rng.choice([1, 1, 3, 10, 40])

    def _sweep(self):
        """While there are faults it also declares steps lost that are merely slow."""
        self.backend.publish_abandoned(self.network)
        coming = {parse_step_id(step["step_id"]) for _, work in self.network.work for step in work["steps"]}
        for visit, item in self.state.items():
            step = visit.id, item.index, item.attempt
            if visit.state != "open":
                continue
            if item.due_at is not None and item.due_at <= self.now:
                self._swept.append(TimerDue(visit.run_id, step, item.state))
            elif item.state == "running" and visit.kind != "children" and self._chance(0.1) | (step not in coming):
                self._swept.append(StepLost(visit.run_id, step, *self.rng.choice([[False], [True], [True, True]])))

    def _come_to_rest(self):
        for _ in range(5000):
            self._work()
            self._orchestrate()
            self.backend.publish_abandoned(self.network)
            if self.more_to_do or self.network.inbox or self.network.work:
                continue
            retries = [item.due_at for _, item in self.state.items() if item.state == "delayed"]
            self.now = max([self.now, *retries])
            self._sweep()
            if not self._swept:
                return
        raise AssertionError("never came to rest")
