"""Which requests are model calls, which are the same, and what a provider's refusal means."""

import json

import httpx2
import pytest

from fanfold_consumers.models.providers.endpoints import DeclaredEndpoints, pattern_of
from fanfold_consumers.models.providers.refusals import read_refusal, status_behind
from fanfold_consumers.models.providers.requests import ModelRequest, target_of
from fanfold_consumers.step.failures import failure_of

HOST, SECRET = "https://api.example.invalid", "secret-0123456789-0123456789"
NAMED, SDK = {"model": "m"}, {"x-stainless-async": "false"}


def read(path="/v1/messages", body=NAMED, headers=None, models=(), others=()):
    request = httpx2.Request("POST", HOST + path, json=body, headers=headers)
    return ModelRequest(target_of(request, DeclaredEndpoints(pattern_of(models), pattern_of(others))), request.content)


def kind(*arguments, **options):
    request = read(*arguments, **options)
    return "other" if request.target.kind == "other" else "model" if request.summary.is_known else "unknown"


@pytest.mark.parametrize(
    ("expected", "body", "headers", "paths"),
    [
        ("model", {}, {}, "/v1beta/models/g:generateContent /v1/models/g:streamGenerateContent /model/a%3A0/converse"),
        (
            "model",
            {},
            {},
            "/model/a/converse-stream /model/a/invoke /v1/responses /openai/deployments/files/embeddings",
        ),
        ("model", NAMED, SDK, "/api/chat /api/generate /api/embed /v2/chat /v2/rerank /v1/decisions /v1/messages/"),
        ("unknown", {}, {}, "/channels/1/messages /orders/1/complete /invoke /graphql /v1/conversations /"),
        ("unknown", NAMED, SDK, "/v9/think /v1/batches /v1/messages/batches /v1/threads/t/runs /v1/videos"),
        ("other", NAMED, {}, "/v1/files /v1/uploads/u/complete /upload/v1beta/files /oauth/token /v1/batches/b/cancel"),
        ("other", NAMED, {}, "/v1/messages/count_tokens /v1beta/models/g:countTokens /v1/responses/input_tokens"),
        ("other", {}, SDK, "/v1/threads/t/messages /v1/conversations /v1/vector_stores/v/files /v1/chat/completions/c"),
    ],
)
def test_a_post_is_a_model_call_unless_it_is_known_not_to_be(expected, body, headers, paths):
    assert {path: kind(path, body, headers) for path in paths.split()} == dict.fromkeys(paths.split(), expected)


def test_what_a_user_declares_comes_first():
    assert kind("/v9/think", {}, models=["/think"]) == kind("/v1/files", models=["example.invalid/*"]) == "model"
    assert kind("/hooks/a/b", others=["/hooks/*"]) == kind("/v1/messages", others=["/messages/"]) == "other"
    assert kind("/v9/think/again", models=["/think"]) == "unknown"


def test_the_path_of_an_unknown_endpoint_may_be_its_credential():
    assert read(f"/services/T1/{SECRET}", {}).summary.url == f"{HOST}/services/T1/*"


def tool_use(**fields):
    return {**NAMED, "messages": [{"role": "assistant", "content": [{"type": "tool_use", "input": fields}]}]}


@pytest.mark.parametrize(
    "body",
    [
        lambda text: tool_use(authorization=text),
        lambda text: tool_use(api_key=text),
        lambda text: tool_use(nested={"access_token": text}),
        lambda text: {**NAMED, "authorization": text},
        lambda text: {**NAMED, "tools": [{"input_schema": {"examples": [{"authorization": text}]}}]},
        lambda text: {**tool_use(authorization=text), "api_key": SECRET},
    ],
)
def test_content_that_is_named_like_a_credential_is_still_content(body):
    text = "Prior approval given by Dr Lee"
    first, second = read(body=body(text)), read(body=body(text.upper()))
    assert first.summary.digest != second.summary.digest
    assert first.scrub_content(text.encode()) == text.encode()


@pytest.mark.parametrize("name", ["code", "stop_token"])
def test_so_is_a_short_parameter(name):
    assert read(f"/v1/messages?{name}=fr").summary.digest != read(f"/v1/messages?{name}=de").summary.digest


@pytest.mark.parametrize(
    "request_with",
    [
        lambda key: read(headers={"x-api-key": key}),
        lambda key: read(f"/v1/messages?key={key}"),
        lambda key: read(f"/v1/messages?code={key}"),
        lambda key: read(body={**NAMED, "api_key": key}),
        lambda key: read(body={**NAMED, "mcp_servers": [{"url": "u", "authorization_token": key}]}),
        lambda key: read(body={**NAMED, "tools": [{"type": "mcp", "headers": {"Authorization": f"Bearer {key}"}}]}),
        lambda key: read(body={**NAMED, "data_sources": [{"parameters": {"authentication": {"key": key}}}]}),
    ],
)
def test_credentials_are_neither_compared_nor_kept(request_with):
    first, second = request_with(SECRET), request_with(SECRET.upper())
    assert first.summary.digest == second.summary.digest
    assert SECRET not in repr([first.summary, first.scrub_content(SECRET.encode())])


@pytest.mark.parametrize(
    ("body", "limit"),
    [
        ({"max_completion_tokens": 10, "n": 3}, 30),
        ({"max_tokens": 10, "prompt": ["a", "b"]}, 20),
        ({"max_tokens": 10, "prompt": [1, 2]}, 10),
        ({"generationConfig": {"maxOutputTokens": 10, "candidateCount": 2}}, 20),
        ({"inferenceConfig": {"maxTokens": 10}}, 10),
        ({"options": {"num_predict": -1}}, None),
        ({"max_tokens": "10", "options": 3}, None),
    ],
)
def test_the_limit_on_output(body, limit):
    assert read(body=body).summary.size.max_output_tokens == limit


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        (f"{HOST}/a?key=abc&page=2", f"{HOST}/a?key=[redacted]&page=2"),
        (f"{HOST}/a?alt=sse&k={SECRET}", f"{HOST}/a?alt=sse&k=[redacted]"),
        (f"{HOST}/a?X-Amz-Signature=abc", f"{HOST}/a?X-Amz-Signature=[redacted]"),
        ("https://me:word@example.invalid:8/a", "https://me:[redacted]@example.invalid:8/a"),
    ],
)
def test_a_steps_error_quotes_no_credential_from_a_url(url, shown):
    with pytest.raises(RuntimeError) as raised:
        try:
            httpx2.Response(500, request=httpx2.Request("GET", url)).raise_for_status()
        except httpx2.HTTPError as error:
            raise RuntimeError(f"No answer from {url}") from error
    text = failure_of(raised.value).error
    assert (text.count(shown), text.count(url)) == (3, 0)


QUOTA = "You exceeded your current quota, please check your plan and billing details."


@pytest.mark.parametrize(
    ("status", "host", "error", "headers", "expected"),
    [
        (429, "api.openai.com", {"code": "insufficient_quota", "message": QUOTA}, {}, "out_of_credit"),
        (429, "dashscope-intl.aliyuncs.com", {"code": "insufficient_quota", "message": QUOTA}, {}, "throttled"),
        (429, "proxy", {"code": "insufficient_quota", "message": "Allocated quota exceeded"}, {}, "throttled"),
        (429, "proxy", {"code": "insufficient_quota", "message": f"{QUOTA} See help.aliyun.com"}, {}, "throttled"),
        (429, "proxy", {"code": "insufficient_quota"}, {"retry-after": "3"}, "throttled"),
        (400, "dashscope.aliyuncs.com", {"code": "Arrearage"}, {}, "out_of_credit"),
        (429, "google", {"status": "RESOURCE_EXHAUSTED", "message": QUOTA}, {}, "throttled"),
        (529, "any", {}, {}, "overloaded"),
        (503, "any", {}, {}, "overloaded"),
        (502, "any", {}, {"retry-after": "1"}, "overloaded"),
        (500, "any", {}, {}, "other"),
        (400, "any", {"code": "ExpiredTokenException"}, {}, "unauthorized"),
    ],
)
def test_kinds_of_refusal(status, host, error, headers, expected):
    assert read_refusal(status, headers, json.dumps({"error": error}).encode(), host).kind == expected


def test_googles_pause_is_in_the_body():
    body = json.dumps({"error": {"details": [{"retryDelay": "17s"}]}}).encode()
    assert read_refusal(429, {}, body, "google").retry_after == 17


@pytest.mark.parametrize(
    ("answer", "status"),
    [
        ({"error": {"code": 429}}, 429),
        ({"error": {"code": "402"}}, 402),
        ({"error": "Too many requests"}, 429),
        ({"choices": [{"error": {"code": 503}}]}, 503),
        ({"type": "error", "error": {"type": "overloaded_error"}}, 503),
        ({"type": "error", "code": "rate_limit_exceeded"}, 429),
        ({"error": {"code": 400, "message": "The prompt asks about a rate limit"}}, None),
        ({"error": {"message": "The model crashed"}}, None),
    ],
)
def test_a_refusal_inside_a_200(answer, status):
    assert status_behind(json.dumps(answer).encode()) == status
