"""Test handlers and whole workflows with no servers."""

from fanfold.testing.contexts import context
from fanfold.testing.effects import SimulatedEffect
from fanfold.testing.simulation import Simulation, simulate
from fanfold.testing.stubs import TimedOut, in_turn
from fanfold_consumers.api.outputs import History, Outputs

__all__ = ["History", "Outputs", "SimulatedEffect", "Simulation", "TimedOut", "context", "in_turn", "simulate"]
