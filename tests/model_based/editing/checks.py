"""That change is safe. It compares committed rows, and the outside system's books, with what `meaning` expects."""

import json

from fanfold_schemas import values
from model_based.editing.apps import INPUT
from model_based.editing.meaning import as_known_to, evaluate


def signature(shown):
    """What a person writes into an answer, so that it tells what it was given for."""
    return json.dumps(shown, sort_keys=True)


class Checks:
    def __init__(self, store, outside):
        self.flows = {}
        """By version."""
        self.succeeded = set()
        self._store, self._outside = store, outside

    def read(self, value):
        return values.parse_plain(values.resolve(self._store, value))

    def after_transaction(self, state):
        assert not self._outside.faults, self._outside.faults[0]
        for generation in state.generations():
            if (place := (generation.run_id, generation.number)) in self.succeeded:
                continue
            flow = self.flows[generation.spec.version]
            visits = {node.uid: generation.current.get(node.name) for node in flow.nodes}
            visits = {uid: visit for uid, visit in visits.items() if visit and visit.state == "succeeded"}
            answers = self._approvals(generation, flow, visits)
            if generation.status == "succeeded":
                self.succeeded.add(place)
                expected = evaluate(flow, self.read(generation.input), answers)
                self._values(generation, flow, visits, expected.outputs)
                if not generation.run.parent and generation is generation.run.current:
                    self._effects(generation.run_id, expected.effects)

    def _approvals(self, generation, flow, visits):
        """Returns the label that each wait was given."""
        answers = {}
        for node in flow.nodes:
            if node.kind == "wait" and node.uid in visits:
                answer = self.read(visits[node.uid].result.output)
                shown = self.read(generation.input if node.show == INPUT else visits[node.show].result.output)
                assert answer["shown"] == signature(shown), f"{node.name} was approved for something else: {answer}"
                answers[node.uid] = answer["next"]
        return answers

    def _values(self, generation, flow, visits, expected):
        where = f"a wrong value in {generation.run_id}, generation {generation.number}"
        assert visits.keys() == expected.keys(), f"{where}: {[*visits]} ran, in place of {[*expected]}"
        for uid, visit in visits.items():
            node, found = flow[uid], self.read(visit.result.output)
            if node.edges:
                found = found["next"]
            else:
                found = [as_known_to(flow, node, each) for each in ([found] if node.kind == "task" else found)]
            assert found == expected[uid], f"{where}: {node.name} has {found}, in place of {expected[uid]}"

    def _effects(self, run, expected):
        """Nor may the fear of a repeat lose an effect, unless a person has said that another one stands for it."""
        standing = self._outside.standing(run)
        for write in standing:
            write.lapsed = (write.effect, write.who) not in expected
        for place, about in expected.items():
            if (run, place[0]) in self._outside.confused:
                continue
            found = [write.about for write in standing if (write.effect, write.who) == place]
            assert found, f"{run} succeeded without the effect {place}"
            assert about in found or "keep" in self._outside.ever_said[run], f"{run} succeeded with {place} out of date"
