"""Making versions current."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeAlias

from fanfold.client.backend import Backend, actor
from fanfold.client.effect_plans import PlannedEffects, effects_put_at_stake
from fanfold.client.operation import Operation
from fanfold.client.subscriber_plans import subscriber_effects_put_at_stake
from fanfold.environment import local_user
from fanfold.presentation.views import CauseView, cause_view
from fanfold.queries import version_changes
from fanfold.queries.versions import find_version, stranded_runs
from fanfold_consumers.app import App
from fanfold_consumers.registration import policy_of, register, stored_declaration
from fanfold_foundation.catalog import current_graph
from fanfold_foundation.postgres import Database, Session
from fanfold_foundation.settings import Settings
from fanfold_schemas.causes.versions import VersionNotStored
from fanfold_schemas.errors import Refused

if TYPE_CHECKING:
    from fanfold.workflow.consumer import Consumer
    from fanfold.workflow.declaration import Workflow

AppLike: TypeAlias = "str | Workflow | Consumer | Sequence[Workflow | Consumer]"


@dataclass(frozen=True)
class WorkflowDeploy:
    """What a deploy does to one workflow or subscriber."""

    workflow: str
    """Its name."""
    version: str
    """The version that is current afterwards."""
    previous: str | None
    """The version that was current before. None if the workflow is new."""
    changes: list[str]
    """What changes, a line each."""
    stranded: list[CauseView]
    """For each version with live runs that the new code cannot serve: which runs, why, and what can be done."""
    effects: list[PlannedEffects]
    """The effects of stored runs that the new code no longer lists, or keys in another way."""


@dataclass(frozen=True)
class DeployReport:
    """What a deploy has done, or would do."""

    dry_run: bool
    """Whether nothing was really changed."""
    workflows: list[WorkflowDeploy]
    """The app's workflows and subscribers, children first."""


def deploy(
    backend: Backend, app: AppLike, *, version: str | None = None, dry_run: bool = False, by: str | None = None
) -> Operation[DeployReport]:
    """Make an app's versions current, with their retention, schedules, subscriptions and consumers' policies.

    `app` is a `Workflow`, a `Consumer` with subscribers, several of them, or a file or module as the command takes it.
    With `version`, it is a workflow's name, and that version must have been seen before. `dry_run` only reports.
    """
    from fanfold.workflow.loader import app_of, load_app
    from fanfold_consumers.step.app_code import source_of

    if version is not None:
        if not isinstance(app, str):
            raise Refused("With a version, give the workflow's name. Code is its own version.")
        loaded = yield from backend.read(lambda session: _stored_app(session, app, version))
    else:
        loaded = load_app(app) if isinstance(app, str) else app_of(*(app if isinstance(app, Sequence) else [app]))
        loaded.source = source_of(loaded)
    owner = local_user() if backend.uses_local_servers else None
    return deploy_app(loaded, backend.settings, backend.database, owner, dry_run, by)


def deploy_app(
    app: App, settings: Settings, database: Database, default_owner: str | None, dry_run: bool, by: str | None
) -> DeployReport:
    with database.session() as session:
        report = DeployReport(dry_run, [_plan(session, app, name, settings, default_owner) for name in app.graphs])
        at_stake = subscriber_effects_put_at_stake(session, app)
    for plan in report.workflows:
        plan.effects.extend(at_stake.get(plan.workflow, ()))
    if not dry_run:
        register(app, settings, database, default_owner, by=actor(by))
    return report


def _plan(session: Session, app: App, workflow: str, settings: Settings, default_owner: str | None) -> WorkflowDeploy:
    graph, declared, previous = app.graphs[workflow], app.declarations[workflow], current_graph(session, workflow)
    policies = {each.name: policy_of(each, default_owner) for each in declared.consumers}
    changes = [
        *(version_changes.graph_changes(previous, graph) if previous else ()),
        *version_changes.source_changes(session, graph, app.source),
        *version_changes.retention_changes(session, workflow, declared),
        *(version_changes.schedule_changes(session, workflow, declared) if settings.schedules else ()),
        *version_changes.subscription_changes(session, declared),
        *version_changes.consumer_changes(session, policies),
    ]
    stranded = list(map(cause_view, stranded_runs(session, graph)))
    reads_events = declared.subscription and declared.subscription.workflow  # its effects are counted by subject
    effects = effects_put_at_stake(session, previous, graph) if previous and not reads_events else []
    return WorkflowDeploy(workflow, graph.version, previous.version if previous else None, changes, stranded, effects)


def _stored_app(session: Session, workflow: str, version: str) -> App:
    """That version and those of its children, without their handlers."""
    app = App(workflow)
    for graph in reversed(list(find_version(session, workflow, version).tree())):
        if (declared := stored_declaration(session, graph.version)) is None:
            raise Refused(VersionNotStored(graph.version))
        app.graphs[graph.workflow], app.declarations[graph.workflow] = graph, declared
        app.consumers.update((each.name, each) for each in declared.consumers)
        if declared.subscription:
            app.subscriptions[graph.workflow] = declared.subscription
    return app
