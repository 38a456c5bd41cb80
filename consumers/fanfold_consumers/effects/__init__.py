"""Effects: calls that change the world, made once and undone when their run fails.

`maker` decides what a handler's call comes to, and `compensation` what a failed run or a rerun must undo. Both act
through `runner`, which calls the user's function and saves each change of `fanfold_schemas.effects` to the ledger.
"""

from fanfold_consumers.effects.compensation import builtin_handlers
from fanfold_consumers.effects.declaration import Effect, effect
from fanfold_consumers.effects.errors import EffectConflict, NotMade

__all__ = ["Effect", "EffectConflict", "NotMade", "builtin_handlers", "effect"]
