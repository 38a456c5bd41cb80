"""A `Context` for calling a handler directly."""

from pydantic import TypeAdapter

from fanfold_consumers.api.context import Context
from fanfold_consumers.app import App, Handler
from fanfold_consumers.step.execution import Execution, Services
from fanfold_foundation.settings import Settings
from fanfold_orchestrator.store.memory import MemoryValues
from fanfold_schemas.envelopes import RunFacts, Work
from fanfold_schemas.ids import Ids, complete, digest, step_id
from fanfold_schemas.tokens import Grant, mint_token


class _UnitContext(Context):
    @property
    def idempotency_key(self) -> str:
        return digest(self.run_id, self.node, self.key)

    def signal_token(self, node: str) -> str:
        return mint_token(b"", Grant(self.run_id, node, self.generation, self.visit, self.key))


def context(
    *,
    run_id: str = "test",
    workflow: str = "test",
    node: str = "test",
    key: str = "",
    attempt: int = 1,
    visit: int = 1,
    generation: int = 1,
    shadow: bool = False,
    replay: bool = False,
    error: str | None = None,
    cancelled: bool = False,
) -> Context:
    """A `ctx` that says these things. `ctx.cached` always computes, and `ctx.usage` records nothing."""
    ids = complete(Ids(run_id, step_id(1, 0, attempt), ""), run_id)
    work: Work = {
        "workflow": workflow,
        "node": node,
        "generation": generation,
        "visit": visit,
        "isolated": False,
        "arguments": {},
        "steps": [{"step_id": ids.step_id, "key": key, "item": b""}],
    }
    facts: RunFacts = {"shadow": shadow} if error is None else {"shadow": shadow, "error": error}
    services = Services(App(""), Settings.model_construct(), "test", MemoryValues({}), None, None)
    handler = Handler(workflow, node, workflow, context, (), TypeAdapter(None))
    execution = Execution(services, handler, ids, work, facts, replay)
    execution.fenced = cancelled
    return _UnitContext(execution)
