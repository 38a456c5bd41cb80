"""What a step may ask about runs."""

from typing import Protocol

from fanfold_schemas.effects.rows import GenerationRef


class RunDirectory(Protocol):
    """Both methods block."""

    def signal_token(self, generation: GenerationRef, node: str, holder: str) -> str:
        """The token with which `holder` can answer the open visit to the wait `node`, or else its next visit."""

    def is_deleted(self, run_id: str) -> bool: ...
