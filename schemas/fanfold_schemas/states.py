"""The states of items and of visits, and every change that is allowed between them."""

from typing import Literal, get_args

from fanfold_schemas.transitions import Transitions

ItemState = Literal[
    "parked", "ready", "running", "delayed", "deferred", "waiting", "held", "succeeded", "failed", "discarded",
    "unevaluated", "cancelled",
]  # fmt: skip
ItemEvent = Literal[
    "dispatch", "park", "admit", "requeue", "back_off", "defer", "wait", "hold", "set_aside", "succeed", "fail",
    "resolve", "carry_over", "discard", "leave_unevaluated", "cancel", "follow_child", "await_child", "wake",
]  # fmt: skip

ITEM_STATES: tuple[ItemState, ...] = get_args(ItemState)
LIVE_STATES: tuple[ItemState, ...] = ("parked", "ready", "running", "delayed", "deferred", "waiting", "held")
KEY_HOLDING_STATES: tuple[ItemState, ...] = ("ready", "running", "delayed", "deferred")
"""An item in one of these counts against the limit of its concurrency key."""

ITEM: Transitions[ItemState, ItemEvent] = Transitions(
    "item",
    initial=("ready", "waiting"),
    table={
        "dispatch": (("ready",), "running"),
        # Behind other items with the same concurrency key.
        "park": (("ready", "waiting", "held", "failed"), "parked"),
        "admit": (("parked",), "ready"),
        # After a lost step, a backoff, a batch, a resume or a redrive.
        "requeue": (("running", "delayed", "deferred", "held", "failed"), "ready"),
        # Before a retry, or before an automatic redrive.
        "back_off": (("ready", "running", "waiting"), "delayed"),
        # Until a provider's batch has answered its model calls, or those of its child run.
        "defer": (("running",), "deferred"),
        # For a signal, a timer, or a child run that is itself waiting.
        "wait": (("running", "delayed", "waiting", "failed"), "waiting"),
        "hold": (("running",), "held"),
        # Its run is paused or halted, so it gives up its concurrency key.
        "set_aside": (("parked", "ready", "running", "delayed", "deferred", "held", "failed"), "held"),
        "succeed": (("running", "waiting"), "succeeded"),
        "fail": (("ready", "running", "delayed", "waiting"), "failed"),
        # A person gives its output.
        "resolve": (("delayed", "failed"), "succeeded"),
        # A rerun of other items keeps this one's output.
        "carry_over": (("ready",), "succeeded"),
        "discard": (("ready", "running", "delayed", "failed"), "discarded"),
        "leave_unevaluated": (("running", "waiting"), "unevaluated"),
        "cancel": ((*LIVE_STATES, "failed"), "cancelled"),
        # Its child run has changed, perhaps by a rerun. The item runs again, and then takes the child's state.
        "follow_child": (
            (*LIVE_STATES, "succeeded", "failed", "discarded", "unevaluated"),
            "running",
        ),
        # Its child run can go on, once the fan-out's concurrency has a place for it.
        "wake": (("running",), "ready"),
        # Its child run has been told to cancel, and has yet to end.
        "await_child": (("parked", "ready", "running", "deferred", "waiting", "held", "failed"), "waiting"),
    },
)

VisitState = Literal["open", "succeeded", "skipped", "routed", "unevaluated", "cancelled"]
VisitEvent = Literal["succeed", "skip", "route", "leave_unevaluated", "cancel"]

SETTLED_VISIT_STATES: tuple[VisitState, ...] = ("succeeded", "skipped", "routed")
"""The graph has gone on from such a visit, so a rerun may reuse it."""

VISIT: Transitions[VisitState, VisitEvent] = Transitions(
    "visit",
    initial=("open",),
    table={
        "succeed": (("open",), "succeeded"),
        "skip": (("open",), "skipped"),
        # Along its `on_error` or `on_timeout` edge.
        "route": (("open",), "routed"),
        "leave_unevaluated": (("open",), "unevaluated"),
        "cancel": (("open",), "cancelled"),
    },
)
