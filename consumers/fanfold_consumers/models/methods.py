"""`ctx.cached` and `ctx.usage`, for models that are not behind HTTP."""

import inspect
import json
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple

from pydantic_core import from_json, to_json, to_jsonable_python

from fanfold_consumers.concurrency.bridge import AWAITING, BLOCKING, Bridge, in_event_loop, run_blocking
from fanfold_consumers.errors import Halted
from fanfold_consumers.models.calls import Charge, MeteredCall
from fanfold_consumers.models.prices import TokenUsage, check_amount, cost_of
from fanfold_consumers.models.summary import RequestSummary
from fanfold_consumers.ports.budgets import BudgetRequest
from fanfold_consumers.step.execution import Execution
from fanfold_schemas.causes.models import PriceUnknown
from fanfold_schemas.codec.forms import plain_form
from fanfold_schemas.codec.typed import Codec, Misfit
from fanfold_schemas.errors import Cause, FanfoldError
from fanfold_schemas.limits import bounded
from fanfold_schemas.values import content_digest

_ANSWERS = Codec(Any, is_finite=False)


class _Report(NamedTuple):
    model: str
    usage: TokenUsage
    cost: float | None


_reports: ContextVar[list[_Report] | None] = ContextVar("fanfold_usage_reports", default=None)
"""Collects the calls of `ctx.usage` that the running `compute` makes."""


class ModelMethods:
    _execution: Execution

    def cached(self, request: Any, compute: Callable[[], Any]) -> Any:
        """Return the recorded answer to `request`, or else call `compute()` and record its answer.

        Use it for a model that is not behind HTTP, so that retries and reruns do not compute again. The answer comes
        back as it was given. Put in `request` everything that the answer depends on.

        In an `async def` handler, await it. `compute` may then be async too, and otherwise runs in a thread.
        """
        if in_event_loop():
            return _cached(self._execution, AWAITING, request, compute)
        return run_blocking(_cached(self._execution, BLOCKING, request, compute))

    def usage(self, *, model: str, input_tokens: int = 0, output_tokens: int = 0, cost: float | None = None) -> None:
        """Count a model's work in the run's usage and against its budget, for a model that is not behind HTTP.

        `cost` is in dollars. Without it, the model's bundled price applies.
        """
        check_amount("input_tokens", input_tokens)
        check_amount("output_tokens", output_tokens)
        usage = TokenUsage(int(input_tokens), int(output_tokens))
        if cost is None:
            cost = cost_of(usage, (model,), "", {}) if usage.tokens else None
        else:
            check_amount("cost", cost)
        report = _Report(model, usage, cost)
        if (reports := _reports.get()) is not None:
            reports.append(report)
            return
        call = MeteredCall(self._execution, BLOCKING, RequestSummary("", b""))
        if in_event_loop():  # which must not be blocked
            call.step.record_at_end(call, lambda: run_blocking(_count(call, report)))
        else:
            run_blocking(_count(call, report))


async def _count(call: MeteredCall, report: _Report) -> None:
    """The work is done, so this halts the run only if its budget was spent before."""
    execution, log, refusal = call.execution, call.log, None
    root = execution.root_run_id
    with execution.clock_stopped():
        limits = log.known_limits(root, call.consumer) or await log.limits(BLOCKING, root, call.consumer)
        if limits.has_budget:
            hold = log.hold_budget(BudgetRequest(root, None, can_wait=False))
            refusal = hold.decided.result()
    await _record(call, [report])
    if not execution.replay:
        if refusal:
            raise _halt(call, refusal)
        if limits.has_dollar_budget:
            _require_prices(call, [report])


async def _cached(execution: Execution, bridge: Bridge, request: Any, compute: Callable[[], Any]) -> Any:
    body = json.dumps(_request_form(request), sort_keys=True, separators=(",", ":")).encode()
    reports: list[_Report] = []
    call = MeteredCall(execution, bridge, RequestSummary(content_digest(body), body))
    try:
        if recorded := await call.recall():
            return _ANSWERS.decode(recorded.response)
        await call.admit()
        if call.admission:
            call.admission.name_hold("compute")  # which may make calls of its own
        answer = await _compute(bridge, compute, reports)
    except BaseException as error:
        if reports:
            await _record(call, reports, error=type(error).__name__)
        call.give_up(error)
        raise
    await _record(call, reports, response=answer, content_type="application/json")
    if call.admission and call.admission.limits.has_dollar_budget:
        _require_prices(call, reports)
    return _ANSWERS.decode(answer)


async def _compute(bridge: Bridge, compute: Callable[[], Any], reports: list[_Report]) -> bytes:
    token = _reports.set(reports)
    try:
        answer = compute() if inspect.iscoroutinefunction(compute) else await bridge.call_sync(compute)
        if inspect.isawaitable(answer):
            if bridge.blocking:
                raise FanfoldError("An async compute needs an `async def` handler, which awaits ctx.cached(...).")
            answer = await answer
    finally:
        _reports.reset(token)
    try:
        return _ANSWERS.encode(answer)
    except Misfit as misfit:
        raise FanfoldError(f"The result of ctx.cached cannot be written as JSON{misfit.where_and_why}") from None


def _request_form(request: object) -> Any:
    try:
        return from_json(to_json(to_jsonable_python(request, bytes_mode="base64", fallback=plain_form)))
    except ValueError as error:
        raise FanfoldError(f"The request of ctx.cached must be JSON or a pydantic model. {error}") from None


async def _record(call: MeteredCall, reports: list[_Report], **outcome: Any) -> None:
    usage = TokenUsage(sum(r.usage.input_tokens for r in reports), sum(r.usage.output_tokens for r in reports))
    costs = [report.cost for report in reports if report.cost is not None]
    cost = sum(costs) if reports and len(costs) == len(reports) else None
    charge = Charge(usage if reports else None, cost, sum(costs) if costs else None)
    await call.record(charge, model=", ".join(dict.fromkeys(report.model for report in reports)), **outcome)


def _require_prices(call: MeteredCall, reports: list[_Report]) -> None:
    for report in reports:
        if report.cost is None:
            raise _halt(call, PriceUnknown(call.execution.root_run_id, bounded(report.model, 200), over_http=False))


def _halt(call: MeteredCall, cause: Cause) -> Halted:
    halted = Halted(cause)
    call.step.interrupt = call.step.interrupt or halted
    return halted
