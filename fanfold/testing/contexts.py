"""A `Context` for calling a handler directly."""

from fanfold.testing.memory import services_without_runs
from fanfold_consumers.api.context import Context
from fanfold_consumers.app import App, Handler
from fanfold_consumers.step.execution import Execution
from fanfold_orchestrator.store.memory import MemoryValues
from fanfold_schemas.codec.typed import Codec
from fanfold_schemas.envelopes import RunFacts, Work
from fanfold_schemas.ids import Ids, complete, digest, step_id
from fanfold_schemas.tokens import Grant, mint_token


class _UnitContext(Context):
    """It only says that it is a replay or is cancelled. Its execution is neither, so `ctx.cached` always computes."""

    def __init__(self, execution: Execution, replay: bool, cancelled: bool) -> None:
        super().__init__(execution)
        self._replay, self._cancelled = replay, cancelled

    @property
    def replay(self) -> bool:
        return self._replay

    @property
    def cancelled(self) -> bool:
        return self._cancelled

    @property
    def idempotency_key(self) -> str:
        return digest(self.run_id, self.node, self.key)

    def signal_token(self, node: str, *, by: str = "") -> str:
        return mint_token(b"", Grant(self.run_id, node, self.generation, self.visit, self.key, by))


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
    """Make a `ctx` to pass to a handler that a test calls directly, as in `summarise("text", context(attempt=2))`.

    Each argument sets the property of that name. `ctx.cached` always computes, `ctx.usage` records nothing, and
    `ctx.emit`, `ctx.trigger` and `ctx.signal` send nothing.
    """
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
    services = services_without_runs(App(""), MemoryValues({}))
    handler = Handler(workflow, node, workflow, context, (), Codec(None))
    return _UnitContext(Execution(services, handler, ids, work, facts, replay=False), replay, cancelled)
