"""Effects: calls that change the world, made once and undone when their run fails."""

from fanfold_consumers.effects.calling import EffectMethods
from fanfold_consumers.effects.declaration import Effect, effect
from fanfold_consumers.effects.errors import EffectConflict
from fanfold_consumers.effects.ledger import abandon_effects
from fanfold_consumers.effects.simulated import SimulatedEffect
from fanfold_consumers.effects.undoing import builtin_handlers

__all__ = [
    "Effect",
    "EffectConflict",
    "EffectMethods",
    "SimulatedEffect",
    "abandon_effects",
    "builtin_handlers",
    "effect",
]
