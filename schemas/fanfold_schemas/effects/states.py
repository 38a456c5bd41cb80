"""The states of an effect, and the events that move it between them."""

from typing import Literal, get_args

from fanfold_schemas.transitions import Transitions

EffectState = Literal["claimed", "in_doubt", "not_made", "made", "updating", "undoing", "manual", "undone", "kept"]
EffectEvent = Literal[
    "claim", "repeat", "succeed", "fail", "doubt", "succeed_late",
    "adopt", "update", "repeat_update", "end_update", "keep",
    "undo", "undo_succeeds", "undo_fails", "leave_to_person",
]  # fmt: skip

EFFECT_STATES: tuple[EffectState, ...] = get_args(EffectState)
IN_FORCE: tuple[EffectState, ...] = ("made", "kept")
"""It has happened, and has not been undone."""
ABSENT: tuple[EffectState, ...] = ("not_made", "undone")
"""It is known not to stand."""
UNCERTAIN: tuple[EffectState, ...] = ("claimed", "updating", "in_doubt")
"""A call that makes or updates it has begun, and how that ended is not known."""
TO_UNDO: tuple[EffectState, ...] = ("made", "undoing")
"""Compensation can call its undo."""

EFFECT_TRANSITIONS: Transitions[EffectState, EffectEvent] = Transitions(
    "effect",
    initial=["claimed"],
    table={
        # Making it. A person's verdict on a doubt is `succeed`, `fail` or `end_update`.
        "claim": (ABSENT, "claimed"),
        "repeat": (["claimed", "in_doubt"], "claimed"),
        "succeed": (["claimed", "in_doubt"], "made"),
        "fail": (["claimed", "in_doubt"], "not_made"),
        "doubt": (UNCERTAIN, "in_doubt"),
        "succeed_late": (["in_doubt", "not_made", "undoing", "undone"], "made"),
        # In a rerun.
        "adopt": (IN_FORCE, "made"),
        "update": (IN_FORCE, "updating"),
        "repeat_update": (["updating", "in_doubt"], "updating"),
        "end_update": (["updating", "in_doubt"], "made"),
        "keep": (["made", "undoing", "manual"], "kept"),
        # Undoing it. A person's verdict on a manual undo is `undo_succeeds` or `keep`.
        "undo": (["made", "kept", "undoing"], "undoing"),
        "undo_succeeds": (["undoing", "manual"], "undone"),
        "undo_fails": (["undoing"], "undoing"),
        "leave_to_person": (["made", "kept", "undoing"], "manual"),
    },
)
