"""What is missing from an installation."""

from collections.abc import Iterator
from dataclasses import dataclass

from fanfold_schemas.errors import Blank, Cause, Remedy


@dataclass(frozen=True)
class UnknownWorkflow(Cause, code="unknown_workflow"):
    workflow: str

    def __str__(self) -> str:
        return f"No workflow {self.workflow!r} is registered."

    def remedies(self) -> Iterator[Remedy]:
        yield Remedy("Start its worker", "worker", Blank("APP"))
        yield Remedy("Register it", "migrate", Blank("APP"))
