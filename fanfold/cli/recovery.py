"""`fanfold recover`."""

from contextlib import closing
from typing import Annotated

import psycopg
from cyclopts import Parameter

from fanfold.cli.options import By
from fanfold.cli.terminal import write
from fanfold.environment import local_user, with_servers
from fanfold.queries.filters import epoch
from fanfold_foundation.migrator import require_current
from fanfold_foundation.postgres import Database
from fanfold_orchestrator.recovery.restores import approve
from fanfold_schemas.errors import FanfoldError
from fanfold_schemas.limits import bounded
from fanfold_schemas.sentences import counted
from fanfold_topics.admin import Admin

_DOUBTED = "SELECT count(*), count(DISTINCT run_id) FROM ns.lost_steps JOIN ns.open_doubts USING (run_id)"


def recover(
    *,
    since: Annotated[str | None, Parameter(help="When the backup began, for a restore that was not noticed.")] = None,
    drop_lost: Annotated[bool, Parameter(help="Drop the triggers and commands that Postgres lacks.")] = False,
    by: By = None,
) -> None:
    """Run it as the database's owner, as you would `migrate`."""
    began, settings = epoch(since), with_servers(None)
    with closing(Database(settings, "owner", size=1)) as database:
        require_current(database)
        with database.session() as session:
            if not session.value("SELECT has_sequence_privilege('ns.ids', 'UPDATE')"):
                raise FanfoldError("Only the database's owner may recover it. Log in as for `fanfold migrate`.")
            try:
                restore = approve(
                    session, settings, Admin(settings), bounded(by or local_user(), 200), began, not drop_lost
                )
                [(steps, runs)] = session.rows(_DOUBTED)
            except psycopg.Error as error:
                raise FanfoldError(f"Postgres did not take the recovery, so try again: {error}") from None
    if restore.has_gaps:
        write("Kafka lacks some of the work since the backup, so any step of a run that has not ended may have run.")
    else:
        write(f"{counted(steps, 'step')} of {counted(runs, 'run')} may have run since the backup.")
    write("Their effects will be held in doubt, unless they are idempotent.")
    write("An orchestrator now does the rest, and then work goes on. To follow it: fanfold doctor")
