"""Seeded random edits to an app, under its runs. FANFOLD_TEST_SEEDS=FIRST:END chooses the seeds."""

import pytest
from harness import namespace_on
from model_based.editing import edits
from model_based.editing.scenario import EditedScenario
from model_based.editing.workers import WithLedger
from model_based.seeds import chosen, play

from fanfold_consumers.effects.identity.check import IdentityCheck
from fanfold_orchestrator.core.rules import questions, rerun_plans
from fanfold_schemas import routing


@pytest.fixture(scope="module")
def backend(servers):
    with namespace_on(servers) as settings, WithLedger(settings) as backend:
        yield backend


def test_change_is_safe(backend):
    play(lambda seed: EditedScenario(seed, backend), chosen(6))


def nothing(*_, **__):
    return None


GUARDS = {
    "routing": ((routing, "obstacle", nothing), edits.rename_optional_field, 4, "a wrong value"),
    "reuse": ((rerun_plans, "node_change", nothing), edits.add_or_remove_parameter, 4, "a wrong value"),
    "effects": ((IdentityCheck, "_doubt", nothing), edits.rename_effect, 4, "made twice"),
    "approvals": ((questions, "_is_same", lambda *_: True), edits.add_or_remove_parameter, 9, "for something else"),
}


@pytest.mark.parametrize(("guard", "edit", "first_seed", "complaint"), GUARDS.values(), ids=GUARDS)
def test_a_missing_guard_is_caught(backend, monkeypatch, guard, edit, first_seed, complaint):
    """To be quick, each makes only one kind of edit, and starts at a seed whose story is short."""
    monkeypatch.setattr(*guard)
    with pytest.raises(AssertionError, match=complaint):
        play(lambda seed: EditedScenario(seed, backend, [edit]), range(first_seed, 60))
