"""Conditions on which route each node takes. A decision diagram keeps them exact without trying every combination."""

from collections.abc import Sequence
from functools import cache

Condition = int
NEVER: Condition = 0
ALWAYS: Condition = 1


class Conditions:
    """Equal statements get the same number, so one that cannot hold is `NEVER`."""

    def __init__(self) -> None:
        self._tests: list[tuple[int, tuple[Condition, ...]]] = [(-1, ()), (-1, ())]
        self._numbers: dict[tuple[int, tuple[Condition, ...]], Condition] = {}
        self.both = cache(self._both)
        self.negation = cache(self._negation)

    def choice(self, variable: int, branches: Sequence[Condition]) -> Condition:
        """Holds when `variable` takes a value whose branch holds. Branches may test only lower variables."""
        if len(set(branches)) == 1:
            return branches[0]
        test = (variable, tuple(branches))
        if test not in self._numbers:
            self._numbers[test] = len(self._tests)
            self._tests.append(test)
        return self._numbers[test]

    def either(self, first: Condition, second: Condition) -> Condition:
        return self.negation(self.both(self.negation(first), self.negation(second)))

    def _negation(self, condition: Condition) -> Condition:
        variable, branches = self._tests[condition]
        return self.choice(variable, [*map(self.negation, branches)]) if branches else ALWAYS - condition

    def _both(self, first: Condition, second: Condition) -> Condition:
        if first == NEVER or second in (ALWAYS, first):
            return first
        if second == NEVER or first == ALWAYS:
            return second
        variable, branches = max(self._tests[first], self._tests[second])
        sides = (
            self._tests[side][1] if self._tests[side][0] == variable else [side] * len(branches)
            for side in (first, second)
        )
        return self.choice(variable, [*map(self.both, *sides)])
