"""The rules of deferred calls that need no servers."""

import io
import json

import httpx2
import pytest

from fanfold import Workflow, WorkflowError
from fanfold_consumers.models.budget_rules import Account
from fanfold_consumers.models.deferral.access import BatchAccess, endpoint_of, lasting_headers
from fanfold_consumers.models.deferral.anthropic_batches import AnthropicBatches
from fanfold_consumers.models.deferral.funding import fund
from fanfold_consumers.models.deferral.leases import LeaseLost
from fanfold_consumers.models.deferral.openai_batches import OpenAIBatches
from fanfold_consumers.models.providers.endpoints import DeclaredEndpoints
from fanfold_consumers.models.providers.requests import target_of
from fanfold_consumers.ports.budgets import Amount, Forecast
from fanfold_consumers.ports.deferrals import call_ids
from fanfold_consumers.ports.model_log import CallLookup
from fanfold_schemas.commands import decode_plain
from fanfold_schemas.deferring import UNHURRIED, combined_patience
from fanfold_schemas.errors import Refused

CHAT = "https://models.example/v1/chat/completions"


def access(url=CHAT, auth=None, transport=None, **headers):
    request = httpx2.Request("POST", url, headers={name.replace("_", "-"): text for name, text in headers.items()})
    target, options = target_of(request, DeclaredEndpoints()), {"transport": transport}
    return BatchAccess(endpoint_of(request.url.path), target, lasting_headers(request), auth, options, {})


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"defer": True, "record": False}, "record=False"),
        ({"defer": "6h", "batch": 5}, "batch="),
        ({"defer": "soon"}, "'6h'"),
    ],
)
def test_a_node_that_cannot_defer_is_refused(options, words):
    def ask(item: int) -> None: ...

    with pytest.raises(WorkflowError, match=words):
        Workflow("flow", input=list[int]).fanout(over="input", **options)(ask)


def test_a_trigger_in_json_defers():
    def defer_of(value):
        return decode_plain(json.dumps({"workflow": "w", "defer": value}).encode(), "trigger", "o", "r").body.defer

    assert list(map(defer_of, (True, False, None, "6h", 90))) == [UNHURRIED, 0, None, 21600, 90]
    with pytest.raises(Refused, match="such as '6h'"):
        defer_of([1])


@pytest.mark.parametrize(("node", "run", "both"), [(None, None, 0), (0, 5, 0), (None, 5, 5), (9, 0, 9), (9, 5, 5)])
def test_the_shorter_wait_holds_unless_the_node_says_no(node, run, both):
    assert combined_patience(node, run) == both


def test_a_rerun_waits_for_the_call_of_any_earlier_generation_unless_it_is_fresh():
    def ids(generation, fresh=False):
        return call_ids(CallLookup("run", "item", "key", generation, fresh, False, None))

    assert {ids(1)[0], ids(2, fresh=True)[0]} <= set(ids(3))
    assert set(ids(3, fresh=True)).isdisjoint(ids(3))


def test_only_requests_of_one_account_share_a_batch():
    usual = {"authorization": "Bearer one", "openai_project": "p"}
    noise = {"idempotency_key": "1", "x_stainless_retry_count": "1", "x_request_id": "2", "traceparent": "3"}
    others = [
        access(**usual | {"authorization": "Bearer two"}),
        access(**usual | {"openai_project": "q"}),
        access(f"{CHAT}?key=secret", **usual),
        access(auth=httpx2.BasicAuth("a", "b"), **usual),
        access(auth=httpx2.BasicAuth("c", "d"), **usual),
    ]
    assert access(**usual).account == access(**usual, **noise).account
    assert len({each.account for each in (access(**usual), *others)}) == 6


def test_azure_is_given_its_deployment_on_one_line():
    file, azure = io.BytesIO(), access("https://a.example/openai/deployments/mine/embeddings?api-version=9")
    OpenAIBatches(azure, print).write(file, [("1", b'{\n"model": "theirs"}')])
    assert json.loads(file.getvalue()) == {
        "custom_id": "1",
        "method": "POST",
        "url": "/embeddings",
        "body": {"model": "mine"},
    }
    assert str(azure.url("/files")) == "https://a.example/openai/files?api-version=9"


def test_a_submission_is_not_completed_once_its_lease_is_lost():
    checks, arrived = iter([None]), []

    def check():
        if next(checks, LeaseLost):
            raise LeaseLost

    transport = httpx2.MockTransport(arrived.append)
    provider = AnthropicBatches(access("https://a.example/v1/messages", transport=transport), check)
    with pytest.raises(LeaseLost):
        provider.create("batch", io.BytesIO(b" " * 100_000), None)
    assert arrived == []


@pytest.mark.parametrize(
    ("spent", "batches", "calls", "is_refused"),
    [
        (0, False, 10, False),
        (500, False, 5, False),
        (500, True, 0, False),
        (905, False, 0, True),
        (1000, True, 0, True),
    ],
)
def test_a_batch_takes_what_the_budget_has_room_for(spent, batches, calls, is_refused):
    account = Account("run", (None, 1000), Amount(0, spent), Amount(), int(batches))
    funding = fund(account, [Forecast(Amount(0, 100), Amount(0, 20), Amount(0, 30))] * 10, batches)
    assert (funding.calls, funding.ceiling.tokens, bool(funding.refusal)) == (calls, 100 * calls, is_refused)
