"""Tokens and cost."""

from dataclasses import dataclass

from fanfold_foundation.postgres import Session


@dataclass(frozen=True)
class Usage:
    calls: int = 0
    tokens: int = 0
    dollars: float | None = 0.0
    """None if any call had no known price."""


def run_usage(session: Session, run_id: str) -> Usage:
    return Usage()
