"""Draws the manual's state diagrams from the transition tables. Run it with `make diagrams`."""

import re
from pathlib import Path

from fanfold_schemas.effects.states import EFFECT_TRANSITIONS
from fanfold_schemas.states import ITEM, VISIT

PAGE = Path(__file__).parents[1] / "docs/reference/statuses.md"


def page_text() -> str:
    diagrams = iter(
        [ITEM.mermaid(leave_out=("follow_child", "await_child")), VISIT.mermaid(), EFFECT_TRANSITIONS.mermaid()]
    )
    return re.sub(r"(?s)```mermaid.*?```", lambda _: f"```mermaid\n{next(diagrams)}\n```", PAGE.read_text())


if __name__ == "__main__":
    PAGE.write_text(page_text())
