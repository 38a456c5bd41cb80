"""Checks an installation, and gives the remedy for whatever is wrong. It changes nothing and starts nothing."""

from collections.abc import Iterator
from contextlib import ExitStack, closing

import psycopg

from fanfold.doctor.findings import Finding, failure, good, problem, warning
from fanfold.doctor.grant_checks import check_grants, check_orchestrator_login
from fanfold.doctor.kafka_checks import check_topics, reach_kafka
from fanfold.environment import names_servers, on_local_servers
from fanfold.queries.common import command, counted
from fanfold.queries.stats import ConsumerStats, consumer_stats
from fanfold_foundation.migrator import pending
from fanfold_foundation.postgres import Database, Role, Session
from fanfold_foundation.settings import Settings, load_settings
from fanfold_schemas.durations import spoken
from fanfold_schemas.errors import FanfoldError
from fanfold_topics.admin import Admin
from fanfold_topics.names import ORCHESTRATOR, Names

_URLS: dict[Role, str] = {
    "worker": "worker_database_url",
    "orchestrator": "orchestrator_database_url",
    "owner": "database_url",
}


def examine(settings: Settings | None = None, patience: float = 5) -> list[Finding]:
    """A check that depends on one which failed is left out. Kafka has `patience` seconds for each answer."""
    try:
        settings = settings or load_settings()
        is_local = not names_servers(settings)
        served = on_local_servers(settings, start=False) if is_local else settings
    except FanfoldError as error:
        return [problem("settings", str(error), "Correct the variable.")]
    if served is None:
        remedy = "Set FANFOLD_KAFKA and FANFOLD_DATABASE_URL, or run: fanfold local start"
        return [problem("settings", "No servers are named, and the local ones are not running.", remedy)]
    found = [good("settings", f"The namespace is {served.namespace}{', on the local servers' * is_local}.")]
    with ExitStack() as stack:
        session = _reach_postgres(served, stack, found)
        admin = reach_kafka(served, patience, found)
        # Each is a generator, so nothing has run before its turn.
        for check, findings in (
            ("topics", admin and check_topics(served, admin, session)),
            ("orchestrator", admin and _check_orchestrator(served, admin)),
            ("workers", session and _check_consumers(served, session, admin)),
        ):
            try:
                found += findings or ()
            except (FanfoldError, psycopg.Error) as error:
                remedy = "Check this user's rights, and run this again."
                found.append(problem(check, f"The check could not finish: {error}", remedy))
    return found


def _reach_postgres(settings: Settings, stack: ExitStack, found: list[Finding]) -> Session | None:
    """Tries each URL that is set. Returns a session if the schema can be read and is current."""
    sessions: dict[Role, Session] = {}
    for role, field in _URLS.items():
        if getattr(settings, field) is None:
            continue
        variable = f"FANFOLD_{field.upper()}"
        try:
            sessions[role] = session = _connect(settings, role, stack)
            user, version = session.rows("SELECT session_user::text, current_setting('server_version')")[0]
            found.append(good("postgres", f"{variable} logs in as {user}, to Postgres {version.split()[0]}."))
        except (FanfoldError, psycopg.Error) as error:
            sessions.pop(role, None)
            found.append(failure("postgres", error, f"Correct {variable}."))
    if not sessions:
        return None
    session = list(sessions.values())[-1]  # the one with most rights
    try:
        if missing := pending(session):
            text = f"The schema {settings.namespace} lacks {counted(len(missing), 'migration')}, from {missing[0]}."
            found.append(problem("migrations", text, "Check FANFOLD_NAMESPACE, or run: fanfold migrate"))
            return None
        found.append(good("migrations", "The schema is up to date."))
        found += check_grants(session)
        if "orchestrator" in sessions:
            found += check_orchestrator_login(sessions["orchestrator"])
        if "owner" in sessions and "worker" not in sessions:
            found += _check_shared_login(settings, stack)
    except FanfoldError as error:
        found.append(problem("migrations", str(error), "Install the version of Fanfold that migrated it."))
        return None
    except psycopg.Error as error:
        remedy = "Log in as fanfold_worker or fanfold_orchestrator, or as a member of one, with the grants of migrate."
        found.append(problem("grants", f"The schema cannot be read: {error}", remedy))
        return None
    return session


def _connect(settings: Settings, role: Role, stack: ExitStack) -> Session:
    with closing(Database(settings, role, size=1)) as database:
        session = database.connect()
    stack.callback(session.connection.close)
    return session


def _check_shared_login(settings: Settings, stack: ExitStack) -> Iterator[Finding]:
    """Workers and clients that log in with more rights than a worker's must be able to give them up."""
    try:
        _connect(settings, "worker", stack)
    except FanfoldError as error:
        remedy = "Set FANFOLD_WORKER_DATABASE_URL to log in as fanfold_worker."
        yield failure("grants", error, remedy)


def _check_orchestrator(settings: Settings, admin: Admin) -> Iterator[Finding]:
    if count := admin.member_count(Names(settings.namespace).group(ORCHESTRATOR)):
        yield good("orchestrator", f"{counted(count, 'orchestrator')} running.")
    else:
        yield problem("orchestrator", "None is running, so no run moves.", "Start one: fanfold orchestrator")


def _check_consumers(settings: Settings, session: Session, admin: Admin | None) -> Iterator[Finding]:
    names = Names(settings.namespace)
    declared = {row[0]: row[1:] for row in session.rows("SELECT name, partitions, external_slots FROM ns.consumers")}
    consumers = consumer_stats(session)
    if all(consumer.name == ORCHESTRATOR for consumer in consumers):
        yield warning("workers", "No workflow is registered.", "Start a worker: fanfold worker APP")
    for consumer in consumers:
        if consumer.dlq_breached:
            text = f"The DLQ of {consumer.name} has waited {spoken(consumer.dlq_oldest_age or 0)} for {consumer.owner}."
            yield warning("dlq", text, f"See: {command('dlq', 'list', consumer=consumer.name)}")
        if consumer.name == ORCHESTRATOR or consumer.name not in declared:
            continue
        partitions, external = declared[consumer.name]
        if not external:
            start = f"Start one: {command('worker', 'APP', consumer.name)}"
            yield _check_workers(consumer, consumer.workers, partitions, names, start)
        elif admin:
            group = names.group(consumer.name)
            start = f"Start its program, in the group {group}."
            yield _check_workers(consumer, admin.member_count(group), partitions, names, start)


def _check_workers(consumer: ConsumerStats, workers: int, partitions: int, names: Names, start: str) -> Finding:
    name = consumer.name
    if consumer.paused:
        return warning("workers", f"{name} is paused.", f"Resume it: {command('resume', consumer=name)}")
    if not workers:
        if consumer.backlog:
            return problem("workers", f"{name} has no worker, and {counted(consumer.backlog, 'item')} to do.", start)
        return warning("workers", f"{name} has no worker, and nothing to do yet.", start)
    has = f"{name} has {counted(workers, 'worker')}"
    if workers <= partitions:
        return good("workers", f"{has}.")
    return warning(
        "workers",
        f"{has} and {counted(partitions, 'partition')}, which leaves {workers - partitions} idle.",
        "Run fewer, or add partitions and then restart a worker: "
        f"kafka-topics.sh --bootstrap-server BROKER --alter --topic {names.work(name)} --partitions {workers}",
    )
