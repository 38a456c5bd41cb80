"""Workflows with something for each of the console's pages, and a console to look at them through."""

import contextlib
import shutil
import time
from typing import Literal

import httpx2
from harness import Cluster, namespace_on
from pydantic import BaseModel, Field

from fanfold import END, Consumer, Context, Outputs, Reject, Retry, Workflow, effect
from fanfold.console.server import serving
from fanfold.http_api.access import Access

DOWN: set[str] = set()
"""Documents for which the model does not answer."""
TOKENS: dict[str, str] = {}
"""Signal tokens, by run."""


class Doc(BaseModel):
    id: str
    text: str


class Batch(BaseModel):
    prompt: str = "v1"
    docs: list[Doc]
    seconds: float = 0


class Case(BaseModel):
    id: str
    summary: str


class Verdict(BaseModel):
    next: Literal["approve", "reject"]
    note: str | None = Field(None, description="Kept with the cases.")
    priority: Literal["normal", "urgent"] = "normal"
    limit: int = 100


flow = Workflow("claims", input=Batch, owner="claims-team", respond_within="4h")
extractors = Consumer("extractors", owner="ml-oncall", respond_within="1h")


@flow.task()
def split(input: Batch) -> list[Doc]:
    time.sleep(input.seconds)
    return input.docs


@flow.fanout(over=split, consumer=extractors, key="id", retry=Retry(attempts=2, backoff=0.01))
def extract(doc: Doc, input: Batch, ctx: Context) -> Case:
    if not doc.text:
        raise Reject("empty document")

    def ask():
        time.sleep(input.seconds)
        if doc.id in DOWN:
            raise TimeoutError(f"the model did not answer for {doc.text!r}")
        ctx.usage(model="small-model", input_tokens=900, output_tokens=60, cost=0.0021)
        return {"summary": f"{input.prompt}: {doc.text}"}

    return Case(id=doc.id, **ctx.cached({"prompt": input.prompt, "text": doc.text}, ask))


@flow.decision(edges={"sure": "file", "unsure": "review"})
def check(extract: Outputs[Case], ctx: Context) -> str:
    TOKENS[ctx.run_id] = ctx.signal_token("review")
    return "unsure" if len(list(extract)) > 1 else "sure"


flow.wait("review", payload=Verdict, show=split, edges={"approve": "file", "reject": END}, timeout="2d")


@effect(idempotent=True, manual="Withdraw the case in the claims system")
def open_case(id: str) -> str:
    return f"case-{id}"


@flow.fanout(over=extract, effects=[open_case])
def file(case: Case) -> str:
    if f"file {case.id}" in DOWN:
        raise Reject("the claims system refuses it")
    return open_case(case.id)


child = Workflow("translate", input=Doc, owner="claims-team", respond_within="4h")


@child.task(max_visits=3)
def draft(input: Doc) -> str:
    return input.text.upper()


child.wait("proofread", show=draft, edges={"good": END, "again": "draft"}, count=2)

parent = Workflow("mailbox", input=list[Doc], owner="claims-team", respond_within="4h")
parent.fanout("each", over="input", key="id", run=child)

FLOWS = flow, parent, child


def batch(*texts, name="doc"):
    return {"docs": [{"id": f"{name}-{place}", "text": text} for place, text in enumerate(texts)]}


@contextlib.contextmanager
def served(servers, folder):
    with namespace_on(servers, partitions=1) as settings, Cluster(settings, folder) as cluster:
        cluster.serve(*FLOWS)
        yield cluster


@contextlib.contextmanager
def console(settings, **access):
    """An HTTP client of a new console."""
    with (
        serving(settings, Access(**access), "127.0.0.1", 0) as url,
        httpx2.Client(base_url=url, trust_env=False, timeout=60) as http,
    ):
        yield http


@contextlib.contextmanager
def chromium():
    from playwright.sync_api import sync_playwright

    path = shutil.which("chromium")  # or else Playwright's own
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=["--disable-gpu", "--disable-quic"])
