"""A sample's projection, as the command and the console both show it."""

from collections.abc import Callable
from contextlib import suppress

from fanfold.client.clients import Client
from fanfold.presentation.formats import dollars, duration_text
from fanfold.queries.intervals import Estimate
from fanfold.queries.projections import PROJECTABLE, Projection
from fanfold.queries.runs import RunView
from fanfold_schemas.errors import NotFound


def projection_to_show(client: Client, view: RunView) -> Projection | None:
    """None unless the generation is a sample that has run to its end, and has not been dropped."""
    if view.sample and view.status in PROJECTABLE:
        with suppress(NotFound):
            return client.projection(view.id, view.generation)
    return None


def sampled_text(found: Projection) -> str:
    taken = ", ".join(f"{each.taken:,} of {each.total:,} items in {each.node}" for each in found.lists)
    return taken or "no list, since it ran no fan-out"


def projected_figures(found: Projection, may_promote: bool = True) -> list[tuple[str | None, ...]]:
    """The name, the expected value and the range of each."""
    figures: list[tuple[str, Estimate | None, Callable[[float], str | None]]] = [
        ("tokens", found.tokens, "{:,.0f}".format),
        ("cost", found.cost, dollars),
    ]
    if may_promote:
        figures.append(("cost to promote", found.cost_to_promote, dollars))
    return [_row(*each) for each in (*(figures if found.calls else ()), ("time", found.seconds, duration_text))]


def caveats_of(found: Projection) -> list[str]:
    return found.caveats if found.calls else ["The sample made no model calls.", *found.caveats]


def _row(name: str, estimate: Estimate | None, text: Callable[[float], str | None]) -> tuple[str | None, ...]:
    if estimate is None:
        return name, "unknown", "unknown"
    low, high = text(estimate.low), None if estimate.high is None else text(estimate.high)
    return name, text(estimate.expected), "" if low == high else f"{low} to {high}" if high else f"{low} or more"
