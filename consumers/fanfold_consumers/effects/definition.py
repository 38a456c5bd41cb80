"""What has been declared of one effect."""

from dataclasses import dataclass
from typing import Any

from fanfold_consumers.app import Resource
from fanfold_consumers.effects.functions import EffectFunction
from fanfold_schemas.effects.rows import EffectRow, UndoKind
from fanfold_schemas.errors import WorkflowError
from fanfold_schemas.values import NULL


@dataclass(eq=False, repr=False)
class EffectDefinition:
    function: EffectFunction
    idempotent: bool
    manual: str | None
    keep: str | None
    transactional: bool
    undoer: EffectFunction | None = None
    updater: EffectFunction | None = None
    stands_for: "EffectDefinition | None" = None
    """Set on a stub: a handler that calls that effect gets this one in its place."""
    given_name: str | None = None

    def __repr__(self) -> str:
        return f"<effect {self.name}>"

    @property
    def name(self) -> str:
        """The name under which the ledger records it. By default, that of its function."""
        return self.stands_for.name if self.stands_for else self.given_name or self.function.name

    @property
    def undo_kind(self) -> UndoKind:
        """Whether it is taken back by a function, by a person, or not at all."""
        return "undo" if self.undoer else "manual" if self.manual else "keep"

    @property
    def resources(self) -> list[Resource]:
        """Those that its functions take. They are made before the handler starts, so no event loop waits for them."""
        functions = (self.function, self.undoer, self.updater)
        return [resource for function in functions if function for resource in function.resources.values()]

    def check(self) -> None:
        """Raises `WorkflowError` unless it can be made, recorded and compensated."""
        if self.given_name is not None and not (isinstance(self.given_name, str) and self.given_name.isidentifier()):
            raise WorkflowError(
                f"The effect {self.function.name!r} has name={self.given_name!r}. Give a name that a function can have."
            )
        for option, text in (("manual", self.manual), ("keep", self.keep)):
            if text is not None and not (isinstance(text, str) and text.strip()):
                raise WorkflowError(f"The effect {self.name!r} has {option}={text!r}. Give a sentence for a person.")
        remedies = sum(remedy is not None for remedy in (self.undoer, self.manual, self.keep))
        if remedies != 1:
            raise WorkflowError(
                f"The effect {self.name!r} {'has more than one' if remedies else 'has no'} way to be undone. Give it "
                f'one of @{self.function.name}.undo, manual="what a person must do" and keep="why it stays".'
            )
        if self.transactional and not self.function.connection:
            raise WorkflowError(
                f"The effect {self.name!r} is transactional. Give it a parameter annotated psycopg.Connection "
                "(psycopg.AsyncConnection in an async def), and write through that."
            )
        if self.function.connection and not self.transactional:
            raise WorkflowError(f"The effect {self.name!r} takes a psycopg connection. Declare it transactional=True.")
        known = [*self.function.codecs, "result"]
        _ = self.function.returns
        self._check_companion(self.undoer, known)
        self._check_companion(self.updater, [*known, "previous"])

    def _check_companion(self, companion: EffectFunction | None, known: list[str]) -> None:
        for name, parameter in companion.signature.parameters.items() if companion else ():
            if companion and name not in known and parameter.default is parameter.empty:
                raise WorkflowError(
                    f"{companion.name!r} takes {name!r}, which the effect {self.name!r} does not have. "
                    f"It may take {', '.join(known)} and ctx."
                )

    def arguments_for(
        self, companion: EffectFunction, arguments: bytes, result: bytes, previous: bytes | None = None
    ) -> dict[str, Any]:
        """What an undo or an update takes. Raises `ValueError` if the records do not fit today's annotations."""
        wanted = companion.signature.parameters
        found = {name: value for name, value in self.function.decode(arguments).items() if name in wanted}
        if "result" in wanted and "result" not in found:
            found["result"] = self.function.decode_result(result)
        if previous is not None and "previous" in wanted and "previous" not in found:
            found["previous"] = self.function.decode(previous)
        return found

    def recorded_call(self, row: EffectRow, result: bytes) -> tuple[EffectFunction, dict[str, Any]]:
        """The function and arguments of the call whose end is not known. Raises `ValueError` if they no longer fit."""
        if row.new_arguments is None:
            return self.function, self.function.decode(row.arguments)
        if self.updater is None:
            raise ValueError(f"The effect {self.name!r} no longer has an update.")
        return self.updater, self.arguments_for(self.updater, row.new_arguments, result, row.arguments)

    def can_repeat(self, row: EffectRow) -> bool:
        """Whether that call is safe to make again, both as it was declared then and as it is now."""
        if row.needs_person or not (row.repeatable and self.idempotent):
            return False
        try:
            self.recorded_call(row, row.result or NULL)
        except ValueError:
            return False
        return True
