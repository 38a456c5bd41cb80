"""The ways in which a step ends without an output."""

from typing import ClassVar

from fanfold_schemas.envelopes import OutcomeKind
from fanfold_schemas.errors import Cause


class Reject(Exception):
    """Raise this from a handler for an item that no retry can help, as in `raise Reject("the scan is blank")`.

    The item becomes an `invalid` dead letter at once. Raised from an undo, it leaves that effect to a person.
    """


class Interrupt(BaseException):
    """Ends a step from inside Fanfold. Not an `Exception`, so that handlers and SDKs neither catch nor retry it."""

    kind: ClassVar[OutcomeKind]

    @property
    def cause(self) -> Cause | None:
        """Its argument, if that is a `Cause` and not only a sentence."""
        return self.args[0] if self.args and isinstance(self.args[0], Cause) else None


class Held(Interrupt):
    """This item needs a person. It uses no attempt, and the other items go on."""

    kind = "held"


class Halted(Interrupt):
    """The whole run needs a person: its budget or an account's quota is used up. It uses no attempt."""

    kind = "halted"


class Stopped(Interrupt):
    """A shadow or a replay has reached something that it must not do."""

    kind = "stopped"


class Returned(Interrupt):
    """This worker cannot run the step. It is dispatched again, and uses no attempt."""

    kind = "returned"


class Deferred(Returned):
    """Its model calls wait for a provider's batch. It is dispatched again when they have been answered."""


class Fenced(Interrupt):
    """The step has timed out, or been superseded or cancelled."""

    kind = "returned"


class Invalid(Interrupt):
    """An item, an argument or an output does not fit its annotation."""

    kind = "invalid"
