"""`fanfold runs delete`."""

import sys
from typing import Annotated

from cyclopts import Parameter

from fanfold.cli.options import By, DryRun, Everything, Json, Labels, Since, Why, pairs
from fanfold.cli.terminal import say, write, write_json
from fanfold.client.clients import Client
from fanfold.presentation.messages import cause_text
from fanfold.queries.runs import RunFilters
from fanfold_schemas.sentences import counted

_SHOWN = 20


def delete(
    *runs: str,
    workflow: str | None = None,
    status: Annotated[list[str] | None, Parameter(help="May be repeated.")] = None,
    before: Annotated[str | None, Parameter(help="Ended longer ago than this, such as 30d, or before a time.")] = None,
    since: Since = None,
    label: Labels = (),
    all: Everything = False,
    dry_run: DryRun = False,
    by: By = None,
    why: Why = "",
    json: Json = False,
) -> None:
    filters = RunFilters(workflow=workflow, status=status, since=since, labels=pairs(label, "--label"))
    with Client() as client:
        report = client.delete(runs or None, before=before, all=all, dry_run=dry_run, by=by, why=why, **filters)
    if json:
        write_json(report)
    else:
        kept = f" {len(report.kept):,} must stay." if report.kept else ""
        write(f"{'Would delete' if dry_run else 'Deleted'} {counted(len(report.deleted), 'run')}.{kept}")
        lines = [f"{run_id}: {cause_text(cause)}" for run_id, cause in report.causes.items()] + report.deleted * dry_run
        if lines:
            say("\n".join(lines[:_SHOWN] + ["For the rest, add --json."] * (len(lines) > _SHOWN)))
    if runs and report.kept:
        sys.exit(1)
