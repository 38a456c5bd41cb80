"""One seed's story: an app is edited, deployed and rolled back under its runs, and then every run is finished."""

import copy
import itertools
import random

from fanfold_orchestrator.core.messages import LateEffects, StepLost, TimerDue, interpret
from fanfold_schemas import commands
from fanfold_schemas.envelopes import RESULT
from fanfold_schemas.errors import WorkflowError
from fanfold_schemas.ids import Ids, complete, parse_step_id
from fanfold_topics.records import Record, command_record
from model_based.backends import NAMES
from model_based.editing import people
from model_based.editing.apps import TOP, Author
from model_based.editing.checks import Checks
from model_based.editing.edits import EDITS
from model_based.editing.outside import Outside
from model_based.editing.workers import Edition, Workers

_ROUNDS_TO_END = 40


class Network:
    def __init__(self):
        self.inbox, self.work, self.unread = [], [], []
        self._offsets = itertools.count()

    def deliver(self, records, **_):
        offsets = [next(self._offsets) for _ in records]
        for record, offset in zip(records, offsets, strict=True):
            ids = Ids(*map(dict(record.headers).get, Ids._fields))
            if record.topic in NAMES.inbox:
                self.inbox.append(interpret(NAMES, record.topic, ids, f"{record.topic}:0:{offset}", record.value))
            elif record.topic.startswith(NAMES.work("")):
                self.work.append((ids, record))
        return offsets


class EditedScenario:
    def __init__(self, seed, backend, edits=EDITS):
        self.rng = rng = random.Random(seed)
        self.backend, self.network, self.workers = backend, Network(), Workers(backend)
        self.author, self.edits, self.editions = Author(rng), edits, []
        self.outside = Outside(rng, failure_rate=rng.choice([0, 0.1, 0.25]))
        self.checks = Checks(backend.values, self.outside)
        self.story = []
        self._command_ids, self._late_answers = itertools.count(), []
        self._is_calm = self._more_to_do = False
        backend.reset({}, self.workers.registry, packs=False)
        backend.set_clock(1000)
        self.current, self.state = None, backend.snapshot()

    def play(self):
        try:
            self._play()
        except Exception as error:
            sources = (f"# Edition {number}\n{each.source}" for number, each in enumerate(self.editions))
            error.add_note("\n".join([*sources, *self.story]))
            raise
        finally:
            self.workers.close()

    def _play(self):
        self._deploy(self._draw(self.author.flow))
        self._trigger()
        for _ in range(self.rng.randint(2, 4)):
            self._go_on()
            self._change()
            for run in self._top_runs():
                self._intervene(run)
            if len(self._top_runs()) < 2 and self.rng.random() < 0.2:
                self._trigger()
        self._go_on()
        self._is_calm, self.outside.failure_rate = True, 0
        self._finish()

    # The author

    def _draw(self, write):
        """Code that does not load is never deployed."""
        for _ in range(100):
            try:
                edition = Edition(write(), self.outside)
            except (WorkflowError, IndexError):
                continue
            self.checks.flows |= {edition.app.graphs[flow.name].version: flow for flow in edition.flow.tree()}
            self.editions.append(edition)
            return edition
        return self.current  # it has nothing that the edits apply to

    def _edited(self):
        flow, edits = copy.deepcopy(self.current.flow), self.rng.choices(self.edits, k=self.rng.randint(1, 3))
        for edit in edits:
            edit(self.author, flow)
        return flow

    def _change(self):
        earlier = [each for each in self.editions if each is not self.current]
        self._deploy(self.rng.choice(earlier) if earlier and self.rng.random() < 0.25 else self._draw(self._edited))

    def _deploy(self, edition):
        """Each of the old workers may stay beside the new one."""
        self.story.append(f"deploy edition {self.editions.index(edition)}")
        self.current = edition
        self.backend.deploy(edition.app.graphs)
        for partition in list(self.workers.editions):
            if self.rng.random() < 0.6:
                self.workers.stop(partition)
        self._start_worker(edition)

    def _start_worker(self, edition):
        self.workers.start(edition)
        self.network.work += self.network.unread
        self.network.unread, self._more_to_do = [], True

    # People

    def _top_runs(self):
        return [run for run in self.state.runs.values() if not run.parent]

    def _trigger(self):
        given = people.new_input(self.rng, self.current.flow)
        self._command(commands.Trigger(workflow=TOP, run_id=self.author.name("r"), input=given))

    def _intervene(self, run):
        """A run that is under way may also be left to meet the new workers."""
        rng = self.rng
        if run.ended_at is None and rng.random() < 0.5:
            return
        if run.ended_at is None:
            undo = rng.random() < 0.5
            self._command(rng.choice([commands.Pause(run_id=run.id)] * 2 + [commands.Cancel(run_id=run.id, undo=undo)]))
            self._come_to_rest(rng.choice([0, 20]))
        self._rerun(people.rerun(rng, self.state.runs[run.id], self.current.flow))

    def _rerun(self, body):
        """If it is refused, perhaps for an input that no longer fits, they try again with a new input."""
        if not self._command(body):
            scope, given = commands.RerunScope(moving=True), people.new_input(self.rng, self.current.flow)
            self._command(body.model_copy(update={"scope": scope, "input": given}))

    def _attend(self):
        """An answer may be sent long after its question was read."""
        rng, state = self.rng, self.state
        ids = [effect for (effect,) in self.backend.rows("SELECT id FROM ns.effects WHERE needs_person_since > 0")]
        rows = (
            sorted((seen.row for seen in self.backend.ledger.read(ids)), key=lambda row: row.claimed_at) if ids else []
        )
        answers, self._late_answers = [*self._late_answers, *people.answers(rng, state, self.checks.read)], []
        for answer in answers:
            self._late_answers.append(answer) if self._chance(0.25) else self._command(answer)
        for body in (*people.verdicts(rng, rows, self.outside), *people.redrives(state), *people.resumes(rng, state)):
            self._command(body)

    def _command(self, body):
        """Returns whether it was accepted."""
        command = commands.Command(f"c{next(self._command_ids)}", body, "someone", awaited=True)
        ids = complete(Ids(getattr(body, "run_id", ""), "", ""), command.id)
        self.network.deliver([command_record(NAMES, command, ids)])
        answers = self._transact([self.network.inbox.pop()]).changes.answers
        refusal = next(answer.refusal for answer in answers if answer.id == command.id)
        self.story.append(f"{body.kind} {body.model_dump(exclude_defaults=True)} {refusal or ''}")
        if not refusal and body.kind in ("rerun", "resume"):
            self.outside.hear(body.run_id, {body.effects, body.identity}, starts_afresh=body.kind == "rerun")
        return not refusal

    # The orchestrator and the workers

    def _chance(self, chance):
        return not self._is_calm and self.rng.random() < chance

    def _transact(self, messages):
        unit = self.backend.transact(self.rng, self.backend.now(), messages)
        self._more_to_do = unit.more_to_do
        self.backend.publish(unit, self.network)
        self.state = self.backend.snapshot()
        self.checks.after_transaction(self.state)
        return unit

    def _turn(self):
        """Most of the work that is waiting is done, and its results are applied. Returns whether any is left."""
        rng, network = self.rng, self.network
        work, network.work = rng.sample(network.work, len(network.work)), []
        for ids, record in work:
            network.work.append((ids, record)) if self._chance(0.2) else self._work(ids, record)
        messages, network.inbox = rng.sample(network.inbox, len(network.inbox)), []
        if messages or self._more_to_do:
            self._transact(messages)
        if not (network.inbox or self._more_to_do):
            self.outside.forget_earlier_words()
        if not (network.work or network.inbox or self._more_to_do):
            self._sweep()
        return bool(network.work or network.inbox or self._more_to_do)

    def _work(self, ids, record):
        """A rebalance may bring a record to any worker, and a worker may die before it has sent its result."""
        partition, editions = record.partition, self.workers.reading(record.topic)
        if not editions:
            self.network.unread.append((ids, record))
            return
        if partition not in editions or self._chance(0.05):
            partition = self.rng.choice(list(editions))
        written = len(self.outside.writes)
        result = self.workers.run(partition, ids, record)
        said = [(each["kind"], each["error"].partition("\n")[0]) for each in result["outcomes"]]
        self.story.append(f"  edition {self.editions.index(editions[partition])} runs {self._place(ids)}: {said}")
        self.story += (f"    makes {each.effect} for {each.who}" for each in self.outside.writes[written:])
        if self._chance(0.05):
            steps = (parse_step_id(each["step_id"]) for each in result["outcomes"])
            self.network.inbox += (StepLost(ids.run_id, step, False) for step in steps)
        else:
            self.network.deliver([Record(NAMES.results, ids.run_id, RESULT.encode(result), ids.headers())])

    def _place(self, ids):
        visit, index, _ = parse_step_id(ids.step_id)
        visit = self.state.runs[ids.run_id].visits[visit]
        return ids.run_id, visit.generation, visit.node, visit.items[index].key

    def _sweep(self):
        delayed = [(v, item) for v, item in self.state.items() if item.state == "delayed" and v.state == "open"]
        if delayed:
            self.backend.set_clock(max(self.backend.now(), *(item.due_at for _, item in delayed)))
        self.network.inbox += (TimerDue(v.run_id, (v.id, item.index, item.attempt), "delayed") for v, item in delayed)
        self.network.inbox += itertools.starmap(LateEffects, self.backend.rows("SELECT * FROM ns.late_effects"))

    def _come_to_rest(self, turns=200):
        return not all(self._turn() for _ in range(turns))

    def _go_on(self):
        """For a few turns, or as far as people can take the runs."""
        if self.rng.random() < 0.35:
            self._come_to_rest(self.rng.randint(1, 5))
            return
        for _ in range(self.rng.choice([0, 1, 2, 3, 6])):
            self._come_to_rest()
            self._attend()
        self._come_to_rest()

    def _finish(self):
        """A run that no worker serves takes one of its two ways out."""
        for _ in range(_ROUNDS_TO_END):
            assert self._come_to_rest(), "never came to rest"
            if all(generation.ended_at is not None for generation in self.state.generations()):
                return
            unserved = (visit for visit in self.state.visits() if visit.dispatch.queue or visit.counts.running)
            waiting = {visit.owner.run.root or visit.run_id for visit in unserved}
            self._attend()
            for run in self._top_runs():
                own = next(each for each in self.editions if each.version == run.current.spec.version)
                if run.id not in waiting or own in self.workers.editions.values():
                    continue
                if run.current.ending or self.rng.random() < 0.4:
                    self._start_worker(own)
                else:
                    self._rerun(commands.Rerun(run_id=run.id, scope={"moving": True}))
        live = [(one.run_id, one.status, one.reason) for one in self.state.generations() if one.ended_at is None]
        raise AssertionError(f"stuck, though everything was answered: {live}")
