"""Commands that make a version current, and list a workflow's versions."""

import sys
from contextlib import redirect_stdout
from typing import Annotated

from cyclopts import Parameter

from fanfold.cli.options import By, DryRun, Json
from fanfold.cli.terminal import table, write, write_json
from fanfold.client.clients import Client
from fanfold.client.deploys import DeployReport
from fanfold.presentation.formats import ago
from fanfold.presentation.messages import cause_text


def deploy(
    app: Annotated[str, Parameter(help="path/to/file.py or a module. With --version, a workflow's name.")],
    /,
    *,
    version: Annotated[str | None, Parameter(help="A version that was seen before, in place of code.")] = None,
    dry_run: DryRun = False,
    by: By = None,
    json: Json = False,
) -> None:
    with Client() as client, redirect_stdout(sys.stderr):  # an app may print when it is imported
        report = client.deploy(app, version=version, dry_run=dry_run, by=by)
    write_json(report) if json else write_deploy(report)


def write_deploy(report: DeployReport) -> None:
    for each in report.workflows:
        if each.previous == each.version:
            write(f"{each.workflow}: version {each.version} is already current.")
        else:
            instead = f", in place of {each.previous}" if each.previous else ""
            verb = "would be" if report.dry_run else "is now"
            write(f"{each.workflow}: version {each.version} {verb} current{instead}.")
        for change in each.changes:
            write(f"  {change}")
        for made in each.effects:
            write(f"  effect {made.name} of node {made.node}: {made.count:,} made. {made.explanation}")
        for cause in each.stranded:
            write(cause_text(cause))
    if report.dry_run:
        write("Nothing was changed.")


def versions(workflow: str, /, *, json: Json = False) -> None:
    with Client() as client:
        found = client.versions(workflow)
    if json:
        return write_json(found)
    rows = [
        (it.version, ago(it.created_at), ago(it.deployed_at), it.deployed_by, it.live_runs, it.workers, it.state)
        for it in found
    ]
    write(table(("version", "first seen", "deployed", "by", "live runs", "workers", "state"), rows))
    for it in found:
        if it.cause:
            write(f"\n{cause_text(it.cause)}")
    return None
