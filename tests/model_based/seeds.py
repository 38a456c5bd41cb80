"""Chooses seeds, and names the one that fails."""

import os


def chosen(usual):
    given = os.environ.get("FANFOLD_TEST_SEEDS")
    return range(*map(int, given.split(":"))) if given else range(usual)


def play(scenario_of, seeds):
    for seed in seeds:
        try:
            scenario_of(seed).play()
        except Exception as error:
            raise AssertionError(f"FANFOLD_TEST_SEEDS={seed}:{seed + 1} fails: {error.__cause__ or error!r}") from error
