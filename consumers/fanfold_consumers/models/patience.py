"""What is done about a provider's refusal: wait and send again, stop the run, or leave it to the handler."""

import logging
import time

from fanfold_consumers.errors import Halted
from fanfold_consumers.models.admission import TooLarge
from fanfold_consumers.models.calls import MeteredCall
from fanfold_consumers.models.providers.refusals import ProviderRefusal
from fanfold_consumers.ports.model_log import Slowdown
from fanfold_schemas.causes.models import OutOfCredit, ProviderKeepsRefusing
from fanfold_schemas.limits import bounded

log = logging.getLogger("fanfold.models")

_PATIENCE_SECONDS = 15 * 60
_LONGEST_BACKOFF = 60
_MOST_TIMES_SINGLED_OUT = 8


class Patience:
    """With one request."""

    def __init__(self, call: MeteredCall, host: str, refusals: int = 0) -> None:
        self._call, self._host = call, host
        self._refusals = refusals
        self._first_refused_at = self._refused_at = time.monotonic()
        self._singled_out = 0

    async def waits_out(self, refusal: ProviderRefusal) -> bool:
        """Whether to send the request again. If so, such calls have been slowed down in all workers."""
        call, kind = self._call, refusal.kind
        message = bounded(refusal.message) if call.keeps_bodies else "its message is not kept"
        # Only a 429 promises that a request which may change state has not done so.
        if not (call.request.is_known or (kind == "throttled" and call.may_be_held)):
            return False
        if call.policy.max_wait is None:
            if kind == "out_of_credit":
                raise Halted(OutOfCredit(call.execution.root_run_id, self._host, message))
            if kind == "too_large":
                raise TooLarge(
                    f"The request can never fit the rate limit at {self._host}. Split the input. ({message})"
                )
        if kind not in ("throttled", "overloaded"):
            return False
        now, answered_at = time.monotonic(), call.log.last_answer_at(call.consumer, call.target)
        if kind == "overloaded" and answered_at > self._refused_at:
            # The provider answers others, so it may be this request that breaks it.
            self._refusals, self._singled_out = 0, self._singled_out + 1
            if self._singled_out >= _MOST_TIMES_SINGLED_OUT:
                return False
        pause = refusal.retry_after or min(2.0 ** min(self._refusals, 10), _LONGEST_BACKOFF)
        self._refusals, self._refused_at = self._refusals + 1, now
        stalled = now - max(self._first_refused_at, answered_at)
        if stalled + pause > _PATIENCE_SECONDS and call.policy.max_wait is None:
            run_id = call.execution.root_run_id
            raise Halted(ProviderKeepsRefusing(run_id, self._host, refusal.status, stalled, pause, message))
        reason = f"{self._host} answered {refusal.status}: {message}"
        return (
            await self._slow_down(min(pause, _PATIENCE_SECONDS), refusal.status, reason)
            and now + pause <= call.gives_up_at
        )

    async def _slow_down(self, seconds: float, status: int, reason: str) -> bool:
        call = self._call
        was_slowed = call.log.slowdown(call.consumer, call.target)
        slowdown = Slowdown(call.consumer, call.target, time.monotonic() + seconds, status, bounded(reason, 500))
        with call.execution.clock_stopped():
            is_slowed = await call.log.slow_down(call.bridge, slowdown)
        if is_slowed and not was_slowed:
            log.warning("Holding back the model calls of %s for %.1f s. %s", call.consumer, seconds, reason)
        return is_slowed
