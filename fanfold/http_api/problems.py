"""The body of every answer that reports an error."""

import json
from typing import Any

from pydantic import BaseModel
from starlette.responses import Response

from fanfold.presentation.views import RemedyView, error_view
from fanfold_schemas.errors import FanfoldError
from fanfold_schemas.limits import bounded


class Problem(BaseModel, use_attribute_docstrings=True):
    error: str
    """What happened, in words."""
    code: str
    """The kind of cause, for programs to test. It is `stated` if there are only the words."""
    fields: dict[str, Any]
    """The facts of this kind of cause, by name."""
    remedies: list[RemedyView]


def problem(status: int, error: FanfoldError | str, **more: object) -> Response:
    """A `Problem`, with `more` as further members."""
    view = error_view(FanfoldError(error) if isinstance(error, str) else error)
    body = {"error": bounded(view.message), "code": view.code, "fields": view.fields, "remedies": view.remedies, **more}
    challenge = {"www-authenticate": "Bearer"} if status == 401 else {}
    return Response(json.dumps(body, default=vars), status, challenge, "application/json")
