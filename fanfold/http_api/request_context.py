"""What a request's handler is given."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Annotated, Any, Generic, TypeVar
from urllib.parse import parse_qsl

from fastapi import Depends, Request
from pydantic import BaseModel, BeforeValidator, Field
from starlette.datastructures import FormData

from fanfold.client.clients import Client
from fanfold.client.operation import run_sync
from fanfold.http_api.access import Visitor
from fanfold.http_api.comparisons import Comparisons
from fanfold.queries.generations import find_generation
from fanfold_foundation.postgres import Session
from fanfold_schemas.errors import Refused

T = TypeVar("T")

Id = Annotated[int, Field(ge=0, lt=2**63)]
Number = Annotated[int, Field(ge=0, lt=2**31)]
Text = Annotated[str | None, BeforeValidator(lambda text: text or None)]
"""A filter. Left blank, it is not given."""

_MAX_FORM_FIELDS = 2000


class Page(BaseModel, Generic[T]):
    items: list[T]
    next: int | str | None
    """Pass it as `after`. Null on the last page."""


def paged(rows: Sequence[T], limit: int, cursor: str = "id") -> dict[str, Any]:
    """A `Page`, from a query for one row more than `limit`."""
    return {"items": rows[:limit], "next": getattr(rows[limit - 1], cursor) if len(rows) > limit else None}


@dataclass(frozen=True)
class _RequestContext:
    request: Request
    client: Client
    comparisons: Comparisons

    @property
    def visitor(self) -> Visitor:
        visitor: Visitor = self.request.state.visitor
        return visitor

    def read(self, query: Callable[[Session], T]) -> T:
        return run_sync(self.client.backend.read(query))

    @contextmanager
    def requiring_run(self, run_id: str) -> Iterator[None]:
        """Turns a refusal into `NotFound` if there is no such run."""
        try:
            yield
        except Refused:
            self.read(lambda session: find_generation(session, run_id))
            raise


async def _request_context(request: Request) -> _RequestContext:
    return _RequestContext(request, request.app.state.client, request.app.state.comparisons)


async def _form(request: Request) -> FormData:
    text = (await request.body()).decode(errors="replace")
    try:
        return FormData(list(parse_qsl(text, keep_blank_values=True, max_num_fields=_MAX_FORM_FIELDS)))
    except ValueError:
        raise Refused(f"A form holds at most {_MAX_FORM_FIELDS:,} fields.") from None


RequestContext = Annotated[_RequestContext, Depends(_request_context)]
Form = Annotated[FormData, Depends(_form)]


def labels_of(pairs: Sequence[str]) -> dict[str, str]:
    if wrong := [pair for pair in pairs if pair and "=" not in pair]:
        raise Refused(f"Write a label as KEY=VALUE, not {wrong[0]!r}.")
    return dict(pair.split("=", 1) for pair in pairs if pair)
