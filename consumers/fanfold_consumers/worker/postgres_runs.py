"""The `RunDirectory` of a worker."""

from fanfold_foundation import catalog
from fanfold_foundation.postgres import Database, Session
from fanfold_schemas.tokens import Grant, mint_token

_VISIT_AND_CORRECTIONS = """
    SELECT coalesce(max(number) FILTER (WHERE state = 'open'), max(number) + 1, 1),
           (SELECT coalesce(max(corrected), 0) FROM ns.visits WHERE run_id = %(run_id)s)
    FROM ns.visits WHERE run_id = %(run_id)s AND generation = %(generation)s AND node = %(node)s"""


class PostgresRunDirectory:
    def __init__(self, database: Database) -> None:
        self._database = database

    def signal_token(self, grant: Grant) -> str:
        def mint(session: Session) -> str:
            [(visit, corrections)] = session.rows(_VISIT_AND_CORRECTIONS, grant._asdict())
            return mint_token(catalog.token_secret(session), grant._replace(visit=visit, corrections=corrections))

        return self._database.patiently(mint)

    def is_deleted(self, run_id: str) -> bool:
        return self._database.patiently(lambda session: catalog.is_deleted(session, run_id))
