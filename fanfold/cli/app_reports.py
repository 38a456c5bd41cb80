"""Commands that read an app's code, and need no servers."""

from contextlib import closing

from fanfold.cli.options import AppName, Json, load
from fanfold.cli.terminal import say, table, write, write_json
from fanfold.environment import names_servers, on_local_servers
from fanfold.presentation.decision_report import decision_report
from fanfold.presentation.mermaid import mermaid
from fanfold.presentation.messages import error_text
from fanfold.presentation.runbook import runbook_text
from fanfold_foundation.migrator import pending
from fanfold_foundation.postgres import Database
from fanfold_foundation.settings import load_settings
from fanfold_schemas.errors import FanfoldError


def check(app: AppName, /, *, json: Json = False) -> None:
    report = decision_report(load(app), _graph_changes())
    if json:
        return write_json(report)
    for flow in report["workflows"]:
        write(f"{flow['workflow']} (graph {flow['graph']})")
        rows = [(step["node"], step["kind"], step["decided"], step["by"], step["how"]) for step in flow["steps"]]
        write(table(("node", "kind", "next step decided at", "by", "how"), rows))
        write(f"Design time: {flow['design_time_share']:.0%}. Run time: {flow['run_time_share']:.0%}.")
        changes = flow["changes_in_30_days"]
        write(f"Changes to the graph in 30 days: {'unknown, with no database' if changes is None else changes}.")
        write("".join(f"{line}\n" for line in flow["advice"]))
    return write(report["rule"])


def _graph_changes() -> dict[str, int] | None:
    """How often each graph has changed in 30 days. None if no servers are set and the local ones are down."""
    given = load_settings()
    settings = given if names_servers(given) else on_local_servers(given, start=False)
    if settings is None:
        return None
    sql = """SELECT workflow, count(*) FROM (
                 SELECT *, row_number() OVER (PARTITION BY workflow ORDER BY created_at) AS n
                 FROM ns.versions WHERE deployed_at IS NOT NULL) deployed
             WHERE n > 1 AND created_at > ns.now() - 30 * 86400 GROUP BY 1"""
    try:
        with closing(Database(settings, "worker", size=1)) as database, database.session() as session:
            return None if pending(session) else dict(session.rows(sql))
    except FanfoldError as error:
        say(error_text(error))
        return None


def graph(app: AppName, /, *, json: Json = False) -> None:
    drawings = {name: mermaid(spec) for name, spec in load(app).graphs.items()}
    if json:
        return write_json(drawings)
    titled = [f"%% {name}\n{drawing}" if len(drawings) > 1 else drawing for name, drawing in drawings.items()]
    return write("\n".join(titled).rstrip())


def runbook(app: AppName, /, *, json: Json = False) -> None:
    settings = load_settings()
    text = runbook_text(load(app), settings.namespace, settings.owner, settings.respond_within)
    return write_json({"markdown": text}) if json else write(text.rstrip())


def topics(app: AppName, /, *, json: Json = False) -> None:
    """Each line is the arguments of one `kafka-topics.sh --create`."""
    from fanfold_consumers.registration import topics_of

    settings = load_settings()
    replicas, needed = settings.replication or 3, topics_of(load(app), settings)
    if json:
        return write_json(
            [
                {
                    "name": one.name,
                    "partitions": one.partitions,
                    "replication": replicas,
                    "config": one.config(replicas),
                }
                for one in needed
            ]
        )
    for topic in needed:
        config = " ".join(f"--config {name}={value}" for name, value in topic.config(replicas).items())
        write(f"--topic {topic.name} --partitions {topic.partitions} --replication-factor {replicas} {config}")
    return None
