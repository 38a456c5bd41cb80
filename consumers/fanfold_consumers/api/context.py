"""What a handler's `ctx` parameter receives."""

from fanfold_consumers.effects import EffectMethods
from fanfold_consumers.models import ModelMethods
from fanfold_consumers.step.execution import Execution
from fanfold_consumers.subscribers.outgoing import SendingMethods
from fanfold_schemas.errors import WorkflowError
from fanfold_schemas.tokens import Grant, mint_token

_TOKEN_FACTS = """
    SELECT (SELECT value FROM ns.secrets WHERE name = 'signal_tokens'),
           coalesce(max(number) FILTER (WHERE state = 'open'), max(number) + 1, 1)
    FROM ns.visits WHERE run_id = %s AND generation = %s AND node = %s"""


class Context(EffectMethods, ModelMethods, SendingMethods):
    """The step that a handler is running. For a batch, that of its first item."""

    def __init__(self, execution: Execution) -> None:
        self._execution = execution

    @property
    def run_id(self) -> str:
        """In a subscriber, the run that caused the event."""
        return self._execution.visible_run_id

    @property
    def step_id(self) -> str:
        return self._execution.ids.step_id

    @property
    def traceparent(self) -> str:
        return self._execution.ids.traceparent

    @property
    def workflow(self) -> str:
        return self._execution.work["workflow"]

    @property
    def node(self) -> str:
        return self._execution.work["node"]

    @property
    def key(self) -> str:
        """The item's key; empty outside a fan-out."""
        return self._execution.key

    @property
    def attempt(self) -> int:
        """Which step of this item it is, from 1. It never resets."""
        return int(self.step_id.rpartition(".")[2])

    @property
    def visit(self) -> int:
        """Which visit to the node it is, from 1."""
        return self._execution.work["visit"]

    @property
    def generation(self) -> int:
        return self._execution.work["generation"]

    @property
    def shadow(self) -> bool:
        return self._execution.shadow

    @property
    def replay(self) -> bool:
        """The step has already succeeded, and is being run again from the stream."""
        return self._execution.replay

    @property
    def error(self) -> str | None:
        """In a node that `on_error` routed to: what went wrong."""
        return self._execution.facts.get("error")

    @property
    def cancelled(self) -> bool:
        """The step has timed out, or been cancelled or superseded, so nothing that it returns will count."""
        return self._execution.fenced

    def signal_token(self, node: str) -> str:
        """A single-use token with which an outside system can answer the wait `node`. A retry gets the same one."""
        execution = self._execution
        spec = execution.services.app.graphs[self.workflow].by_name.get(node)
        if spec is None or spec.kind != "wait":
            raise WorkflowError(f"{self.workflow!r} has no wait named {node!r}. Pass the name given to flow.wait().")
        run_id, generation = execution.ids.run_id, self.generation
        if simulated := execution.services.shared.get("token_facts"):
            secret, visit = simulated(run_id, generation, node)
        else:
            [(secret, visit)] = execution.query(lambda session: session.rows(_TOKEN_FACTS, [run_id, generation, node]))
        return mint_token(secret, Grant(run_id, node, generation, visit, f"{self.node}/{self.key}"))
