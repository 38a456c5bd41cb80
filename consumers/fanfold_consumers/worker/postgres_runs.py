"""The `RunDirectory` of a worker."""

from fanfold_foundation import catalog
from fanfold_foundation.postgres import Database, Session
from fanfold_schemas.effects.rows import GenerationRef
from fanfold_schemas.tokens import Grant, mint_token

_OPEN_OR_NEXT_VISIT = """
    SELECT coalesce(max(number) FILTER (WHERE state = 'open'), max(number) + 1, 1)
    FROM ns.visits WHERE run_id = %s AND generation = %s AND node = %s"""


class PostgresRunDirectory:
    def __init__(self, database: Database) -> None:
        self._database = database

    def signal_token(self, generation: GenerationRef, node: str, holder: str) -> str:
        def mint(session: Session) -> str:
            visit = session.value(_OPEN_OR_NEXT_VISIT, [*generation, node])
            return mint_token(
                catalog.token_secret(session), Grant(generation.run_id, node, generation.number, visit, holder)
            )

        return self._database.patiently(mint)

    def is_deleted(self, run_id: str) -> bool:
        return self._database.patiently(lambda session: catalog.is_deleted(session, run_id))
