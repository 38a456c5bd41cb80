"""The system that effects write to. It keeps its own books, and never looks at the ledger."""

from collections import defaultdict
from dataclasses import dataclass

from fanfold import NotMade
from fanfold_consumers.step.execution import running_execution


@dataclass
class Write:
    receipt: int
    run: str
    effect: str
    who: str
    about: str
    key: str
    stands: bool = True
    disowned: bool = False
    """A person has let it be made again."""
    lapsed: bool = False
    """Its run has since succeeded without it."""


class Outside:
    def __init__(self, rng, failure_rate):
        self.rng, self.failure_rate = rng, failure_rate
        self.writes, self.faults = [], []
        self.ever_said = defaultdict(set)
        """By run: which of same, new, keep and redo a person has said."""
        self.confused = set()
        """Each run and effect that a person has called the same as another, though it is not."""
        self._words, self._latest_words = defaultdict(set), defaultdict(set)

    def hear(self, run, words, starts_afresh):
        self._latest_words[run] = words if starts_afresh else self._latest_words[run] | words
        self._words[run] |= words
        self.ever_said[run] |= words

    def forget_earlier_words(self):
        """A word holds until the children of its generation have heard that a rerun has replaced it."""
        self._words.update((run, set(words)) for run, words in self._latest_words.items())

    def standing(self, run):
        return [write for write in self.writes if write.run == run and write.stands]

    def under_key(self, key):
        return next((write for write in self.writes if write.key == key), None)

    def stumble(self, revision):
        if self.rng.random() < self.failure_rate:
            raise RuntimeError("The handler failed after its effects.")

    def make(self, effect, who, about, key, style, revision):
        if self.rng.random() < self.failure_rate / 3:
            raise NotMade("The system is busy.")
        if style == "idempotent" and (write := self.under_key(key)):
            return write.receipt
        write = Write(len(self.writes), running_execution().root_run_id, effect, who, about, key)
        for earlier in self.standing(write.run):
            if (earlier.effect, earlier.who, earlier.disowned) == (effect, who, False):
                earlier.disowned = True
                if not self._may_repeat(earlier, write):
                    self.faults.append(f"an effect was made twice: {earlier}, and {write}")
        self.writes.append(write)
        if self.rng.random() < self.failure_rate / 3:
            raise ValueError("The reply could not be read.")
        return write.receipt

    def _may_repeat(self, earlier, write):
        """One that says something else is another effect if its run had ended without the earlier one."""
        if (write.run, write.effect) in self.confused:
            return True
        words = self._words[write.run]
        return "new" in words or (earlier.about != write.about and ("redo" in words or earlier.lapsed))

    def got(self, effect, who, receipt):
        """What a handler's call returned."""
        write, run = self.writes[receipt], running_execution().root_run_id
        if write.effect != effect and "same" in self.ever_said[run]:
            self.confused |= {(run, effect), (run, write.effect)}
        if (run, effect) not in self.confused and (write.effect, write.who, write.stands) != (effect, who, True):
            self.faults.append(f"the call of {effect} for {who} was answered with {write}")

    def undo(self, receipt):
        self.writes[receipt].stands = False

    def update(self, receipt, about):
        self.writes[receipt].about = about
