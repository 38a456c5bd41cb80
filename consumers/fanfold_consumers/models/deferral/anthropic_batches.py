"""Anthropic's message batches: one request that holds them all, and one file of results."""

from collections.abc import Iterable, Iterator
from datetime import datetime
from typing import IO, Any, Literal

from pydantic_core import to_json

from fanfold_consumers.models.deferral.provider import (
    CLOCK_SKEW_SECONDS,
    Garbled,
    Line,
    Provider,
    RemoteBatch,
    RemoteState,
    Submission,
    page_of,
    part,
    safe_id,
)

_BATCHES = "/messages/batches"
_STATUS_OF_ERROR = {
    "invalid_request_error": 400, "authentication_error": 401, "billing_error": 402, "permission_error": 403,
    "not_found_error": 404, "request_too_large": 413, "rate_limit_error": 429, "timeout_error": 504,
    "overloaded_error": 529,
}  # fmt: skip


class AnthropicBatches(Provider):
    most_requests = 100_000
    most_bytes = 256_000_000

    def write(self, file: IO[bytes], requests: Iterable[tuple[str, bytes]]) -> None:
        file.write(b'{"requests":[')
        for place, (custom_id, body) in enumerate(requests):
            file.write(b'%b{"custom_id":"%b","params":%b}' % (b"," * bool(place), custom_id.encode(), body))
        file.write(b"]}")

    def create(self, batch: str, file: IO[bytes], input_file: str | None) -> RemoteBatch:
        return _batch(self.post_while_leased(_BATCHES, file))

    def find(self, submission: Submission) -> RemoteBatch | Literal["absent", "not_yet_known"]:
        """Its time and its count leave a few. Only their custom ids are proof, and those show once they have ended."""
        verdict: Literal["absent", "not_yet_known"] = "absent"
        for fields in self._made_since(submission.sent_at - CLOCK_SKEW_SECONDS):
            batch = _batch(fields)
            if sum(_counts(fields).values()) != submission.requests or submission.is_taken(batch.id):
                continue
            if not batch.has_ended:
                verdict = "not_yet_known"
            elif (line := next(self.lines(batch), None)) is None:
                raise Garbled(f"The results of {batch.id} cannot be read.")
            elif line.custom_id.startswith(submission.id):
                return batch
        return verdict

    def _made_since(self, moment: float) -> Iterator[dict[str, Any]]:
        params: dict[str, Any] = {"limit": 100}
        while page := page_of(listing := self.ask("GET", _BATCHES, params)):
            for fields in page:
                try:
                    if datetime.fromisoformat(str(fields.get("created_at"))).timestamp() < moment:
                        return
                except ValueError:
                    raise Garbled("Its list of batches has no times.") from None
                yield fields
            if not listing.get("has_more"):
                return
            if params.get("after_id") == page[-1].get("id"):
                raise Garbled("Its list of batches has no further pages.")
            params["after_id"] = page[-1].get("id")

    def get(self, provider_id: str) -> RemoteBatch:
        return _batch(self.ask("GET", f"{_BATCHES}/{provider_id}"))

    def cancel(self, provider_id: str) -> None:
        self.ask("POST", f"{_BATCHES}/{provider_id}/cancel")

    def read_line(self, fields: dict[str, Any]) -> Line | None:
        custom_id, result = str(fields.get("custom_id")), part(fields, "result")
        if result.get("type") in ("canceled", "expired"):
            return Line(custom_id, None)
        if message := part(result, "message"):
            return Line(custom_id, 200, to_json(message))
        if error := part(result, "error"):
            return Line(custom_id, _STATUS_OF_ERROR.get(str(part(error, "error").get("type")), 500), to_json(error))
        return None


def _counts(fields: dict[str, Any]) -> dict[str, int]:
    return {name: count for name, count in part(fields, "request_counts").items() if isinstance(count, int)}


def _batch(fields: dict[str, Any]) -> RemoteBatch:
    """Its `results_url` is not followed. Behind a gateway that names another host, which must get no credentials."""
    identity, status, counts = safe_id(fields.get("id")), fields.get("processing_status"), _counts(fields)
    state: RemoteState = "cancelling" if status == "canceling" else "running"
    if status == "ended":
        state = "cancelled" if counts.get("canceled") else "expired" if counts.get("expired") else "completed"
    return RemoteBatch(identity, state, counts.get("succeeded", 0), (f"{_BATCHES}/{identity}/results",))
