"""Deleting ended runs."""

from fanfold_foundation.postgres import Session


def refusal_to_delete(session: Session, run_id: str) -> str | None:
    """Why the run, which the caller has locked, must stay."""
    return "Runs cannot be deleted."
