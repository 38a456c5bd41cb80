"""What the two batch protocols have in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from typing import IO, Any, Literal, NamedTuple

import httpx2

from fanfold_consumers.models.deferral.access import BatchAccess
from fanfold_consumers.models.network.dual_client import DualClient
from fanfold_consumers.models.providers.refusals import ProviderRefusal, read_refusal
from fanfold_consumers.models.providers.requests import ModelRequest, json_object

CLOCK_SKEW_SECONDS = 15 * 60
LINE_OVERHEAD = 400
"""The most bytes that a request's line adds to its body."""
_CHUNK_BYTES = 1 << 16

RemoteState = Literal["validating", "running", "cancelling", "completed", "expired", "cancelled", "failed"]


class Declined(Exception):
    """The provider answered with an error."""

    def __init__(self, refusal: ProviderRefusal) -> None:
        super().__init__(f"It answered {refusal.status}: {refusal.message}")
        self.refusal = refusal


class Garbled(Exception):
    """The provider's answer is not what its protocol says."""


class Defect(NamedTuple):
    """Why a batch was not accepted."""

    code: str
    message: str
    line: int | None


class RemoteBatch(NamedTuple):
    id: str
    state: RemoteState
    answered: int = 0
    results: tuple[str, ...] = ()
    """The paths of its files of results."""
    defects: tuple[Defect, ...] = ()

    @property
    def has_ended(self) -> bool:
        return self.state not in ("validating", "running", "cancelling")


class Line(NamedTuple):
    """What became of one request."""

    custom_id: str
    status: int | None
    """None if the batch expired or was cancelled before the request ran."""
    body: bytes = b""


class Submission(NamedTuple):
    """What is known of a batch whose reply was lost."""

    id: str
    input_file: str | None
    requests: int
    sent_at: float
    is_taken: Callable[[str], bool]
    """Whether one of the provider's batches is known to be another of ours."""


class Provider(ABC):
    """One account's batches. Every method blocks, and may raise `Declined`, `Garbled` or an error of httpx2's."""

    most_requests: int
    most_bytes: int

    def __init__(self, access: BatchAccess, check_lease: Callable[[], None]) -> None:
        self.access, self._check_lease = access, check_lease
        # The handler may have closed its own client, and its hooks expect to be in a step.
        options = {name: value for name, value in access.client_options.items() if name != "event_hooks"}
        self._owns_transports = not (options.get("transport") or options.get("mounts"))
        self._client = DualClient(**options).blocking
        self._scrubber = ModelRequest(access.target, b"")

    @abstractmethod
    def write(self, file: IO[bytes], requests: Iterable[tuple[str, bytes]]) -> None:
        """The batch's content, from the custom id and the body of each request."""

    def upload(self, batch: str, file: IO[bytes]) -> str | None:
        """What can be done beforehand, and again without harm. Returns the id of the file, if the protocol has one."""
        return None

    @abstractmethod
    def create(self, batch: str, file: IO[bytes], input_file: str | None) -> RemoteBatch: ...

    @abstractmethod
    def find(self, submission: Submission) -> RemoteBatch | Literal["absent", "not_yet_known"]: ...

    @abstractmethod
    def get(self, provider_id: str) -> RemoteBatch: ...

    @abstractmethod
    def cancel(self, provider_id: str) -> None: ...

    @abstractmethod
    def read_line(self, fields: dict[str, Any]) -> Line | None:
        """None if it says nothing."""

    def delete_quietly(self, input_file: str | None) -> None:
        """So that the prompts do not pile up in the account. Nothing depends on it."""
        if input_file:
            with suppress(Declined, httpx2.RequestError):
                self.ask("DELETE", f"/files/{input_file}")

    def lines(self, batch: RemoteBatch) -> Iterator[Line]:
        for path in batch.results:
            with self._response("GET", path) as response:
                yield from filter(None, (self.read_line(json_object(line)) for line in _split(response.iter_bytes())))

    def ask(self, method: str, path: str, params: dict[str, Any] | None = None, **content: Any) -> dict[str, Any]:
        with self._response(method, path, params, **content) as response:
            return json_object(response.read())

    def post_while_leased(self, path: str, file: IO[bytes]) -> dict[str, Any]:
        """Once its lease is lost another process may look for the batch, so the rest of it must never arrive."""
        headers = [("content-type", "application/json"), ("content-length", str(file.seek(0, 2)))]
        return self.ask("POST", path, content=_Guarded(file, self._check_lease), headers=headers)

    def describe(self, error: Exception) -> str:
        return str(error) if isinstance(error, Declined | Garbled) else self._scrubber.describe(error)

    def scrub(self, data: bytes) -> bytes:
        return self._scrubber.scrub(data)

    def close(self) -> None:
        if self._owns_transports:
            self._client.close()

    @contextmanager
    def _response(
        self, method: str, path: str, params: dict[str, Any] | None = None, **content: Any
    ) -> Iterator[httpx2.Response]:
        access = self.access
        headers = [*access.headers, *content.pop("headers", ())]
        request = self._client.build_request(method, access.url(path, **params or {}), headers=headers, **content)
        with closing(self._client.send(request, stream=True, auth=access.auth)) as response:
            if not response.is_success:
                body = self.scrub(response.read())
                raise Declined(read_refusal(response.status_code, response.headers, body, access.host))
            yield response


def safe_id(value: object) -> str:
    """An id of the provider's, which goes into paths."""
    if not (isinstance(value, str) and 0 < len(value) <= 200 and value.isprintable() and set("/?#").isdisjoint(value)):
        raise Garbled("Its answer has no usable id.")
    return value


def one_line(body: bytes) -> bytes:
    """In JSON, a raw line break is only ever white space."""
    return body.replace(b"\n", b" ").replace(b"\r", b" ")


def part(fields: object, name: str) -> dict[str, Any]:
    value = fields.get(name) if isinstance(fields, dict) else None
    return value if isinstance(value, dict) else {}


def page_of(fields: dict[str, Any]) -> list[dict[str, Any]]:
    if not (isinstance(page := fields.get("data"), list) and all(isinstance(each, dict) for each in page)):
        raise Garbled("Its list of batches cannot be read.")
    return page


def _split(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """httpx2's own lines also end at characters that JSON allows inside a string."""
    begun: list[bytes] = []
    for chunk in chunks:
        *ends, rest = chunk.split(b"\n")
        for end in ends:
            yield b"".join([*begun, end])
            begun = []
        begun.append(rest)
    yield b"".join(begun)


class _Guarded:
    def __init__(self, file: IO[bytes], check: Callable[[], None]) -> None:
        self._file, self._check = file, check

    def __iter__(self) -> Iterator[bytes]:
        self._file.seek(0)
        while chunk := self._file.read(_CHUNK_BYTES):
            self._check()
            yield chunk
