"""What has been declared of one effect."""

from dataclasses import dataclass
from typing import Any

from fanfold_consumers.app import Resource
from fanfold_consumers.effects.functions import Function
from fanfold_schemas.errors import WorkflowError


@dataclass(eq=False, repr=False)
class Definition:
    function: Function
    idempotent: bool
    manual: str | None
    keep: str | None
    transactional: bool
    undoer: Function | None = None
    updater: Function | None = None

    def __repr__(self) -> str:
        return f"<effect {self.name}>"

    @property
    def name(self) -> str:
        return self.function.name

    @property
    def remedy(self) -> str:
        return "undo" if self.undoer else "manual" if self.manual else "keep"

    @property
    def resources(self) -> list[Resource]:
        """Made before a handler that lists it starts, since a `def` effect may be called on the event loop."""
        functions = (self.function, self.undoer, self.updater)
        return [resource for function in functions if function for resource in function.resources.values()]

    def check(self) -> None:
        """Raises `WorkflowError` unless it can be made, recorded and compensated."""
        for option, text in (("manual", self.manual), ("keep", self.keep)):
            if text is not None and not (isinstance(text, str) and text.strip()):
                raise WorkflowError(f"The effect {self.name!r} has {option}={text!r}. Give a sentence for a person.")
        remedies = sum(remedy is not None for remedy in (self.undoer, self.manual, self.keep))
        if remedies != 1:
            raise WorkflowError(
                f"The effect {self.name!r} {'has more than one' if remedies else 'has no'} way to be undone. Give it "
                f'one of @{self.name}.undo, manual="what a person must do" and keep="why it stays".'
            )
        if self.transactional and not self.function.connection:
            raise WorkflowError(
                f"The effect {self.name!r} is transactional. Give it a parameter annotated psycopg.Connection "
                "(psycopg.AsyncConnection in an async def), and write through that."
            )
        if self.function.connection and not self.transactional:
            raise WorkflowError(f"The effect {self.name!r} takes a psycopg connection. Declare it transactional=True.")
        known = [*self.function.adapters, "result"]
        _ = self.function.returns
        self._check_companion(self.undoer, known)
        self._check_companion(self.updater, [*known, "previous"])

    def _check_companion(self, companion: Function | None, known: list[str]) -> None:
        for name, parameter in companion.signature.parameters.items() if companion else ():
            if companion and name not in known and parameter.default is parameter.empty:
                raise WorkflowError(
                    f"{companion.name!r} takes {name!r}, which the effect {self.name!r} does not have. "
                    f"It may take {', '.join(known)} and ctx."
                )

    def arguments_for(
        self, companion: Function, arguments: bytes, result: bytes, previous: bytes | None = None
    ) -> dict[str, Any]:
        """What an undo or an update takes. Raises `ValueError` if the records do not fit today's annotations."""
        wanted = companion.signature.parameters
        found = {name: value for name, value in self.function.decode(arguments).items() if name in wanted}
        if "result" in wanted and "result" not in found:
            found["result"] = self.function.decode_result(result)
        if previous is not None and "previous" in wanted and "previous" not in found:
            found["previous"] = self.function.decode(previous)
        return found
