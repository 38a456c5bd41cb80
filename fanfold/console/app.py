"""Puts the routes together behind the guard, and turns errors into answers."""

import time
from collections.abc import Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel, ValidationError
from starlette.exceptions import HTTPException
from starlette.responses import PlainTextResponse, Response
from starlette.staticfiles import StaticFiles

from fanfold.client.clients import Client
from fanfold.client.steps import finish
from fanfold.console import actions, run_pages, sign_in, team_pages
from fanfold.console.renderer import render
from fanfold.http_api import operations, queries
from fanfold.http_api.access import Access
from fanfold.http_api.comparisons import Comparisons
from fanfold.http_api.guard import HEADERS, Guard, problem
from fanfold.http_api.request_scope import Desk
from fanfold.monitoring.prometheus import CONTENT_TYPE, scrape
from fanfold.presentation.messages import error_text
from fanfold_foundation.postgres import is_outage
from fanfold_schemas.errors import FanfoldError, NotFound, Unavailable


class Problem(BaseModel):
    error: str


_PROBLEMS: dict[int | str, dict[str, Any]] = {
    400: {"model": Problem, "description": "The request is malformed."},
    404: {"model": Problem, "description": "There is no such thing."},
    422: {"model": Problem, "description": "Understood, and refused."},
    "default": {"model": Problem, "description": "Not permitted, too large, or a server did not answer."},
}


def build_app(client: Client, access: Access) -> FastAPI:
    app = FastAPI(
        title="Fanfold",
        version=version("fanfold"),
        openapi_url="/api/openapi.json",
        docs_url=None,  # both pages load scripts from other hosts
        redoc_url=None,
        redirect_slashes=False,
        generate_unique_id_function=lambda route: route.name,
        telemetry={"tracing": False, "metrics": False, "logs": False},  # a URL can hold a signal token
    )
    app.state.client, app.state.access, app.state.comparisons = client, access, Comparisons(client)
    app.add_middleware(Guard, access=access)
    for api in (queries, operations):
        app.include_router(api.router, responses=_PROBLEMS)
    for pages in (run_pages, team_pages, actions, sign_in):
        app.include_router(pages.router, include_in_schema=False)
    app.get("/healthz", tags=["health"], openapi_extra={"security": []})(healthz)
    app.get("/metrics", tags=["health"], response_class=PlainTextResponse)(metrics)
    app.mount("/static", StaticFiles(directory=Path(__file__).parent / "static"))
    for kind in (FanfoldError, HTTPException, RequestValidationError, ValidationError, Exception):
        app.add_exception_handler(kind, _answer)
    described = app.openapi

    def openapi() -> dict[str, Any]:
        spec = described()
        spec["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
        return spec | {"security": [{"token": []}]}

    app.openapi = openapi  # type: ignore[method-assign]
    return app


def healthz(desk: Desk) -> dict[str, str]:
    """503 while Postgres does not answer."""
    finish(desk.client.backend.read(lambda session: session.value("SELECT 1"), time.monotonic() + 1))
    return {"status": "ok"}


def metrics(desk: Desk) -> Response:
    """For Prometheus. The read-only token is enough."""
    return Response(scrape(desk.client.backend.database), media_type=CONTENT_TYPE)


def _answer(request: Request, error: Exception) -> Response:
    status, message = _explained(error)
    if status == 503 and request.state.visitor is None:  # the full message names servers
        message = "Postgres, Kafka or the orchestrator did not answer. Try again later."
    if request.method == "GET" and not request.scope["path"].startswith(("/api/", "/signals/", "/healthz", "/metrics")):
        response: Response = render(request, "error", status=status, message=message)
        response.status_code = status
        response.headers.update(HEADERS)
        return response
    response = problem(status, message)
    if isinstance(error, HTTPException):
        response.headers.update(error.headers or {})
    return response


def _explained(error: Exception) -> tuple[int, str]:
    if isinstance(error, HTTPException):
        return error.status_code, error.detail
    if isinstance(error, RequestValidationError | ValidationError):
        return 400, "; ".join(map(_fault, error.errors()[:5]))
    if isinstance(error, FanfoldError):
        return 404 if isinstance(error, NotFound) else 503 if isinstance(error, Unavailable) else 422, error_text(error)
    if is_outage(error):
        return 503, "Postgres did not answer."
    return 500, "The console failed on this request. Its log has the cause."


def _fault(fault: Mapping[str, Any]) -> str:
    if fault["loc"] == ("body",) and isinstance(fault.get("input"), bytes):
        return "Send the body as JSON, with the header: Content-Type: application/json"
    return f"{'.'.join(map(str, fault['loc'])) or 'value'}: {fault['msg']}"
