"""Workflows with known failures, whose handlers log, call a model and make an effect."""

import logging
import os

from opentelemetry import trace

from fanfold import Consumer, Outputs, Reject, Retry, Workflow, effect, http_client

OWNED = {"owner": 'ml "on\\call"', "respond_within": "1h"}
SECRET = "sk-test-0123456789abcdefghijklmnop"
log = logging.getLogger("intake")

intake = Workflow("intake", input=list[str], **OWNED)


@effect(idempotent=True, keep="a test")
def file_away(answer: str) -> None:
    with trace.get_tracer("intake").start_as_current_span("own"):
        pass


@intake.task()
def split(input: list[str]) -> list[str]:
    log.info("in def")
    return input


@intake.fanout(over=split, retry=Retry(attempts=2, backoff="10ms"), tolerate=2)
async def extract(doc: str) -> str:
    log.info("in async")
    if doc == "empty":
        raise Reject(f"private prompt {SECRET}")
    if doc == "broken":
        raise ValueError(f"private prompt {SECRET}")
    body = {"model": "gpt-4o-mini", "messages": [{"role": "user", "content": f"private prompt {doc}"}]}
    client = http_client()
    url = f"{os.environ['MODEL_URL']}/chat/completions?key={SECRET}"
    answer = await client.post(url, json=body, headers={"Authorization": f"Bearer {SECRET}"})
    return answer.json()["choices"][0]["message"]["content"]


@intake.task(isolate="process", effects=[file_away])
def total(extract: Outputs[str]) -> int:
    log.info("in isolation")
    file_away("all")
    return len(list(extract))


inner = Workflow("inner", input=str, **OWNED)


@inner.task()
def echo(input: str) -> str:
    return input


outer = Workflow("outer", input=list[str], **OWNED)
outer.fanout("each", over="input", run=inner)


@outer.fanout(over="input", batch=2)
def together(words: list[str]) -> list[str]:
    return words


audit = Consumer("audit", **OWNED)


@audit.subscribe(outer.events("item.succeeded", node="together"))
def note(event) -> None: ...
