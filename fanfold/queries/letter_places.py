"""Where in its run a dead letter's item is."""

from dataclasses import dataclass

from fanfold_foundation.postgres import Session


@dataclass(frozen=True)
class LetterPlace:
    generation: int
    visit: int


def place_of_letter(session: Session, letter: int) -> LetterPlace | None:
    """The visit whose item failed, if the letter is an item's."""
    sql = "SELECT v.generation, v.number FROM ns.letters l JOIN ns.visits v ON v.id = l.visit WHERE l.id = %s"
    return next((LetterPlace(*row) for row in session.rows(sql, [letter])), None)
