"""OpenAI's batches, which Azure and others imitate: a file of requests, and a file each of answers and of errors."""

import io
import time
from collections.abc import Iterable
from typing import IO, Any, Literal

from pydantic_core import to_json

from fanfold_consumers.models.deferral.provider import (
    CLOCK_SKEW_SECONDS,
    Defect,
    Garbled,
    Line,
    Provider,
    RemoteBatch,
    RemoteState,
    Submission,
    one_line,
    page_of,
    part,
    safe_id,
)
from fanfold_consumers.models.providers.refusals import status_behind
from fanfold_consumers.models.providers.requests import json_object

_TAG = "fanfold_batch"
_STATES: dict[object, RemoteState] = {
    "validating": "validating", "cancelling": "cancelling", "completed": "completed", "expired": "expired",
    "cancelled": "cancelled", "failed": "failed",
}  # fmt: skip
_NEVER_RAN = ("batch_expired", "batch_cancelled")
_FILE_CHECKS = 600


class OpenAIBatches(Provider):
    most_requests = 50_000
    most_bytes = 200_000_000

    def write(self, file: IO[bytes], requests: Iterable[tuple[str, bytes]]) -> None:
        url, deployment = to_json(self.access.endpoint.name), self.access.endpoint.deployment
        for custom_id, body in requests:
            if deployment:
                body = to_json(json_object(body) | {"model": deployment})
            line = b'{"custom_id":"%b","method":"POST","url":%b,"body":%b}\n'
            file.write(line % (custom_id.encode(), url, one_line(body)))

    def upload(self, batch: str, file: IO[bytes]) -> str:
        file.seek(0)
        files = {"file": (f"fanfold-{batch}.jsonl", file, "application/jsonl")}
        made = self.ask("POST", "/files", data={"purpose": "batch"}, files=files)
        for _ in range(_FILE_CHECKS):  # Azure takes no batch for a file that it has not looked through
            if made.get("status") not in ("pending", "running"):
                break
            time.sleep(1)
            made = self.ask("GET", f"/files/{safe_id(made.get('id'))}")
        return safe_id(made.get("id"))

    def create(self, batch: str, file: IO[bytes], input_file: str | None) -> RemoteBatch:
        fields = {"input_file_id": input_file, "endpoint": self.access.endpoint.name, "completion_window": "24h"}
        return _batch(self.post_while_leased("/batches", io.BytesIO(to_json({**fields, "metadata": {_TAG: batch}}))))

    def find(self, submission: Submission) -> RemoteBatch | Literal["absent"]:
        """By its file too, since some imitators drop the metadata."""
        params: dict[str, Any] = {"limit": 100}
        while page := page_of(listing := self.ask("GET", "/batches", params)):
            for each in page:
                if (
                    each.get("input_file_id") == submission.input_file
                    or part(each, "metadata").get(_TAG) == submission.id
                ):
                    return _batch(each)
            first, last = page[0].get("created_at"), page[-1].get("created_at")
            is_past = isinstance(first, int) and isinstance(last, int) and first > last
            if not listing.get("has_more") or (is_past and last < submission.sent_at - CLOCK_SKEW_SECONDS):  # type: ignore[operator]
                break
            if params.get("after") == page[-1].get("id"):
                raise Garbled("Its list of batches has no further pages.")
            params["after"] = page[-1].get("id")
        return "absent"

    def get(self, provider_id: str) -> RemoteBatch:
        return _batch(self.ask("GET", f"/batches/{provider_id}"))

    def cancel(self, provider_id: str) -> None:
        self.ask("POST", f"/batches/{provider_id}/cancel")

    def read_line(self, fields: dict[str, Any]) -> Line | None:
        custom_id, response, error = str(fields.get("custom_id")), part(fields, "response"), part(fields, "error")
        body, status = part(response, "body"), response.get("status_code")
        if (error or part(body, "error")).get("code") in _NEVER_RAN:
            return Line(custom_id, None)
        if body and isinstance(status, int) and 200 <= status < 600:
            return Line(custom_id, status, to_json(body))
        if error:
            data = to_json({"error": error})
            return Line(custom_id, status_behind(data) or 500, data)
        return None


def _batch(fields: dict[str, Any]) -> RemoteBatch:
    files = filter(None, (fields.get("output_file_id"), fields.get("error_file_id")))
    answered, errors = part(fields, "request_counts").get("completed"), part(fields, "errors").get("data")
    return RemoteBatch(
        safe_id(fields.get("id")),
        _STATES.get(str(fields.get("status")).lower(), "running"),
        answered if isinstance(answered, int) else 0,
        tuple(f"/files/{safe_id(file)}/content" for file in files),
        tuple(_defect(each) for each in errors if isinstance(each, dict)) if isinstance(errors, list) else (),
    )


def _defect(fields: dict[str, Any]) -> Defect:
    line = fields.get("line")
    return Defect(str(fields.get("code")), str(fields.get("message")), line if isinstance(line, int) else None)
