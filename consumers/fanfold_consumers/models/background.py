"""A call that goes on in the background reports its usage only when it is polled."""

from collections.abc import Awaitable, Callable

import httpx2

from fanfold_consumers.concurrency.bridge import Bridge
from fanfold_consumers.models.billing import charge_for
from fanfold_consumers.models.network.upstream import Upstream
from fanfold_consumers.models.policy import CallPolicy
from fanfold_consumers.models.providers.answers import is_cut_short, stop_reasons
from fanfold_consumers.models.providers.requests import ModelRequest, Target, json_object
from fanfold_consumers.models.providers.usage import read_model
from fanfold_consumers.models.step_calls import StepCalls
from fanfold_consumers.ports.model_log import JobResult
from fanfold_consumers.step.execution import Execution
from fanfold_schemas.limits import bounded

_ANSWERED, _FAILED = ("completed", "incomplete", "requires_action"), ("failed", "cancelled")


async def poll(
    execution: Execution,
    bridge: Bridge,
    policy: CallPolicy,
    job: str,
    target: Target,
    send: Callable[[], Awaitable[Upstream]],
    stream: bool,
) -> httpx2.Response:
    """Any step of the same tree of runs may be the one that sees the call end."""
    upstream = await send()
    if stream and "json" not in upstream.header(b"content-type"):
        return upstream.response
    fields = json_object(body := await upstream.read())
    if upstream.response.is_success and fields.get("id") == job and fields.get("status") in _ANSWERED + _FAILED:
        parsed, model = ModelRequest(target, b""), bounded(read_model(fields), 200)
        usage, *costs = charge_for(parsed.summary._replace(is_known=True), policy.prices, fields, model)
        error = f"The background call ended as {fields['status']}." if fields["status"] in _FAILED else None
        result = JobResult(
            execution.root_run_id, job, model, usage and usage.input_tokens, usage and usage.output_tokens, costs[0],
            costs[1], error, is_cut_short(stop_reasons(fields)), parsed.scrub_content(body),
        )  # fmt: skip
        with execution.clock_stopped():
            await execution.services.model_log.settle(bridge, result)
        StepCalls.of(execution).release_named(job)
    return upstream.response
