"""A signal as a wait keeps it, and when two of them come from one person."""

from collections.abc import Sequence
from typing import Any, TypeAlias

from fanfold_schemas.graph import NodeSpec
from fanfold_schemas.people import person_named

KeptSignal: TypeAlias = dict[str, Any]
"""Each has `node`, `visit`, `label`, `payload`, `by`, `at`, and `token`, which is a digest or None.

It may have `key`, its sender's own id for it. One that came with a token may have the token's `holder`, whom the token
was `made_for`, and `relayed`. One that came early may have what its sender can have `seen`.
"""


def counts_people(spec: NodeSpec, label: str | None) -> bool:
    """Whether this label needs several different people. A wait with no edges counts signals, whoever sends them."""
    return spec.count > 1 and label is not None and label == next(iter(spec.edges))


def ends_wait(spec: NodeSpec, signals: Sequence[KeptSignal]) -> bool:
    if signals[-1]["label"] != next(iter(spec.edges), None):
        return True
    if len(signals) < spec.count or not spec.edges:
        return len(signals) >= spec.count
    # Release 0.1.0 kept one person's repeats.
    return len({one["token"] or person_named(one["by"]) or place for place, one in enumerate(signals)}) >= spec.count


def sender_of(signal: KeptSignal) -> str:
    """For a person to read."""
    return str((signal.get("relayed") and signal.get("made_for")) or signal["by"] or "someone")


def is_anonymous(signal: KeptSignal) -> bool:
    return not signal["token"] and not person_named(signal["by"])


def has_key(signals: Sequence[KeptSignal], key: str | None) -> bool:
    return key is not None and any(signal.get("key") == key for signal in signals)


def used_token(signal: KeptSignal, others: Sequence[KeptSignal]) -> bool:
    """A rerun gives the same holder another token, which is no second vote."""
    holder = signal.get("holder"), signal.get("made_for")
    return bool(signal["token"]) and any(
        other["token"] == signal["token"] or (other.get("holder"), other.get("made_for")) == holder for other in others
    )


def common_person(signal: KeptSignal, others: Sequence[KeptSignal]) -> str | None:
    """The person who is behind both `signal` and one of `others`."""
    for other in others:
        both_tokens = bool(signal["token"] and other["token"])
        if common := _people(signal, both_tokens) & _people(other, both_tokens):
            return min(common)
    return None


def _people(signal: KeptSignal, both_tokens: bool) -> set[str]:
    # One program may pass on the tokens of many people, all under its own login.
    by = "" if both_tokens and signal.get("relayed", True) else signal["by"]
    return {person_named(by), person_named(signal.get("made_for") or "")} - {""}
