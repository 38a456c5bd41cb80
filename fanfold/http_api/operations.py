"""The HTTP API's operations. Each but a trigger returns once the orchestrator has done it."""

from collections.abc import Callable
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Depends, HTTPException, Request
from pydantic import BaseModel, ConfigDict, Field

from fanfold.client.deletion import DeletionReport
from fanfold.client.replays import ReplayReport
from fanfold.client.rerun_plans import RerunPlan
from fanfold.client.reruns import RerunReport
from fanfold.client.triage import TriageReport
from fanfold.doctor.checks import examine
from fanfold.doctor.findings import Finding
from fanfold.http_api.request_scope import Desk, Id, Number, Text
from fanfold_foundation.catalog import token_secret
from fanfold_schemas import values
from fanfold_schemas.commands import Budget, EffectPolicy
from fanfold_schemas.errors import Refused
from fanfold_schemas.tokens import read_token

router = APIRouter()


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True)


class Action(_Strict):
    by: str | None = None
    """Who is acting. It is recorded beside the way they came in."""
    why: str = ""

    def options(self, desk: Desk) -> dict[str, Any]:
        """The fields that were sent, as the client's arguments."""
        given = {name: getattr(self, name) for name in self.model_fields_set}
        return given | {"by": f"{self.by} (api)" if self.by else desk.visitor.name}


class Trigger(Action):
    workflow: str
    input: Any = None
    run_id: str | None = None
    """The same id and input again start nothing."""
    priority: int = 0
    labels: dict[str, str] = {}
    budget: Budget | float | str | None = None


class OnRun(Action):
    run_id: str


class Resume(OnRun):
    budget: Budget | float | str | None = None
    effects: EffectPolicy | None = None


class Cancel(OnRun):
    undo: bool | None = None
    """Required when there are effects to undo."""
    generation: Number | None = None


class Tune(OnRun):
    concurrency: dict[str, int] = {}
    priority: int | None = None


class Signal(OnRun):
    node: str
    payload: Any = None
    label: str | None = None
    """Put into the payload, in the field that the wait routes by."""
    visit: Number = 1
    generation: Number | None = None
    id: str | None = None
    """The same id twice is one signal."""


class RerunScope(Action):
    start: str | None = None
    items: list[str] = []
    set: dict[str, Any] = {}
    """Changes to the input, by dotted path."""
    reuse: list[str] = []
    shadow: bool = False
    effects: EffectPolicy | None = None


class Rerun(RerunScope, OnRun):
    pass


class RerunMany(RerunScope):
    run_ids: Annotated[list[str], Field(min_length=1, max_length=1000)]


class Delete(Action):
    """Runs by `run_ids`, by filters, or `all`."""

    run_ids: list[str] | None = None
    all: bool = False
    dry_run: bool = False
    before: Text = None
    """Those that ended before this time."""
    workflow: Text = None
    status: list[str] | None = None
    since: Text = None
    labels: dict[str, str] | None = None


class Triage(Action):
    """Letters by `ids`, by filters, or `all`."""

    ids: list[Id] | None = None
    all: bool = False
    dry_run: bool = False
    run_id: Text = None
    consumer: Text = None
    workflow: Text = None
    node: Text = None
    letter_class: Text = None
    error: Text = None
    since: Text = None


class Resolve(Triage):
    """Exactly one of `retry`, `input` and `output`."""

    retry: bool = False
    input: Any = None
    output: Any = None


class ResolveEffect(Action):
    id: Id
    verdict: Literal["made", "not_made", "undone", "kept"]
    result: Any = None


class OnConsumer(Action):
    name: str


class Replay(Action):
    consumer: str
    to: Id | str
    """`earliest`, an offset, how long ago, or an ISO 8601 time."""
    dry_run: bool = False


class RunRef(BaseModel):
    run_id: str


class Started(RunRef):
    generation: int


class ConsumerState(BaseModel):
    name: str
    paused: bool


def _on_run(desk: Desk, operation: Callable[..., object], body: OnRun) -> RunRef:
    with desk.about(body.run_id):
        operation(**body.options(desk))
    return RunRef(run_id=body.run_id)


@router.post("/api/runs", tags=["runs"], status_code=202)
def trigger(desk: Desk, body: Trigger) -> RunRef:
    """Returns once Kafka has the trigger. The run appears when an orchestrator has read it."""
    return RunRef(run_id=desk.client.trigger(**body.options(desk)))


@router.post("/api/run/pause", tags=["runs"])
def pause(desk: Desk, body: OnRun) -> RunRef:
    return _on_run(desk, desk.client.pause, body)


@router.post("/api/run/resume", tags=["runs"])
def resume(desk: Desk, body: Resume) -> RunRef:
    return _on_run(desk, desk.client.resume, body)


@router.post("/api/run/cancel", tags=["runs"])
def cancel(desk: Desk, body: Cancel) -> RunRef:
    return _on_run(desk, desk.client.cancel, body)


@router.post("/api/run/tune", tags=["runs"])
def tune(desk: Desk, body: Tune) -> RunRef:
    return _on_run(desk, desk.client.tune, body)


@router.post("/api/runs/delete", tags=["runs"])
def delete(desk: Desk, body: Delete) -> DeletionReport:
    return desk.client.delete(**body.options(desk))


@router.post("/api/doctor", tags=["health"])
def doctor(desk: Desk) -> list[Finding]:
    """A POST, because its findings about the servers are for operators only."""
    return examine(desk.client.backend.settings)


@router.post("/api/run/signal", tags=["waits"])
def signal(desk: Desk, body: Signal) -> RunRef:
    with desk.about(body.run_id):
        return RunRef(run_id=desk.client.signal(**body.options(desk)))


async def _raw_body(request: Request) -> bytes:
    return await request.body()


@router.post(
    "/signals/{token}",
    tags=["waits"],
    openapi_extra={"security": [], "requestBody": {"content": {"application/json": {"schema": {}}}}},
)
def signal_by_token(desk: Desk, token: str, body: Annotated[bytes, Depends(_raw_body)]) -> RunRef:
    """The token from `ctx.signal_token` is the permission, and the body is the payload."""
    secret = desk.read(token_secret)
    try:
        read_token(secret, token)
    except Refused as error:
        raise HTTPException(403, str(error)) from None
    try:
        payload = values.parse(body or b"null")
    except ValueError as error:
        raise HTTPException(400, f"The body is not JSON: {error}") from None
    return RunRef(run_id=desk.client.signal(token=token, payload=payload, by="signal token"))


@router.post("/api/run/rerun", tags=["run again"])
def rerun(desk: Desk, body: Rerun) -> Started:
    return Started(run_id=body.run_id, generation=desk.client.rerun(**body.options(desk)))


@router.post("/api/run/rerun/plan", tags=["run again"])
def plan_rerun(desk: Desk, body: Rerun) -> RerunPlan:
    """What the rerun would run, and what that cost last time. Nothing is started."""
    return desk.client.plan_rerun(**body.options(desk))


@router.post("/api/runs/rerun", tags=["run again"])
def rerun_many(desk: Desk, body: RerunMany) -> RerunReport:
    return desk.client.rerun_many(**body.options(desk))


@router.post("/api/letters/redrive", tags=["triage"])
def redrive(desk: Desk, body: Triage) -> TriageReport:
    return desk.client.redrive(**body.options(desk))


@router.post("/api/letters/resolve", tags=["triage"])
def resolve(desk: Desk, body: Resolve) -> TriageReport:
    return desk.client.resolve(**body.options(desk))


@router.post("/api/letters/discard", tags=["triage"])
def discard(desk: Desk, body: Triage) -> TriageReport:
    return desk.client.discard(**body.options(desk))


@router.post("/api/effect/resolve", tags=["triage"])
def resolve_effect(desk: Desk, body: ResolveEffect) -> RunRef:
    return RunRef(run_id=desk.client.resolve_effect(**body.options(desk)))


@router.post("/api/consumer/pause", tags=["consumers"])
def pause_consumer(desk: Desk, body: OnConsumer) -> ConsumerState:
    desk.client.pause_consumer(**body.options(desk))
    return ConsumerState(name=body.name, paused=True)


@router.post("/api/consumer/resume", tags=["consumers"])
def resume_consumer(desk: Desk, body: OnConsumer) -> ConsumerState:
    desk.client.resume_consumer(**body.options(desk))
    return ConsumerState(name=body.name, paused=False)


@router.post("/api/consumer/replay", tags=["run again"])
def replay(desk: Desk, body: Replay) -> ReplayReport:
    return desk.client.replay(**body.options(desk))
