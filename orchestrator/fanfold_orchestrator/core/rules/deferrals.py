"""Which commands wait for a run that does not exist yet.

Triggers, signals and commands travel on different topics, so a command can overtake what starts its run.
"""

from contextlib import suppress

from fanfold_orchestrator.core.model import Run
from fanfold_orchestrator.core.rules import signals, waits
from fanfold_schemas import commands
from fanfold_schemas.errors import Refused

_DEFERRABLE = commands.Pause | commands.Resume | commands.Cancel | commands.Tune | commands.Rerun | commands.Delete


def run_needed_by(token_secret: bytes, body: commands.Body) -> str | None:
    """The run that must exist before this command means anything."""
    if isinstance(body, commands.Signal):
        with suppress(Refused):
            return signals.grant_of(token_secret, body).run_id
    # A parent's cancel has its own way of overtaking a start.
    elif isinstance(body, _DEFERRABLE) or (isinstance(body, commands.SteerChild) and body.action != "cancel"):
        return body.run_id
    return None


def possible_parents(run_id: str) -> list[str]:
    """The nearest first. A child's id is `PARENT/NODE/KEY`, and a parent's id and a key may hold slashes too."""
    parts = run_id.split("/")
    return ["/".join(parts[:count]) for count in range(len(parts) - 2, 0, -1)]


def may_start(parent: Run, run_id: str) -> bool:
    """Whether `parent` has yet to start children of the fan-out that `run_id` names, or one of their descendants."""
    generation = parent.current
    node, _, lap = run_id.removeprefix(f"{parent.id}/").partition("/")[0].partition("#")
    spec = generation.spec.by_name.get(node)
    if spec is None or spec.kind != "children" or generation.ending or generation.ended_at is not None:
        return False
    for visit in generation.visits_to(node):
        if str(visit.number) == (lap or "1"):
            unstarted = not visit.source.drained or visit.counts.ready + visit.counts.parked + visit.counts.held
            return visit.state == "open" and bool(unstarted)
    return not waits.is_passed(generation, node)
