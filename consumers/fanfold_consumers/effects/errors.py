"""What can go wrong with an effect."""

from fanfold_consumers.errors import Reject
from fanfold_schemas.errors import FanfoldError, WorkflowError


class NotMade(Exception):
    """Raise this from an effect or its update to say that the call changed nothing, so that it may be tried again.

    Most other exceptions leave the effect in doubt. If no retry can help, write `raise Reject("...") from NotMade()`.
    """


class EffectConflict(Reject, FanfoldError):
    """One effect key was used by two items, by two visits to a node, or twice in one step.

    The second call is not made, and its item becomes an `invalid` dead letter. Give each call its own `key=`.
    """


class EffectRefused(Reject, WorkflowError):
    """A handler called an effect in a way that no retry can put right."""


class CallInDoubt(Exception):
    """A call that is not safe to repeat raised this one's cause, and may have taken effect."""
