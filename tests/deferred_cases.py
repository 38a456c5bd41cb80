"""Whole runs with deferred calls. They share one worker, and each has a provider and a handler of its own."""

import anthropic
import openai
import pytest
from batch_server import BatchServer
from harness import Cluster, namespace_on, until
from model_steps import CLAUDE, GPT, KEY, QUICKLY, messages, workflow

from fanfold import Context, Retry, effect, http_client
from fanfold_consumers.models.deferral import submission, tender, turn
from fanfold_orchestrator.recovery import sweeper
from fanfold_orchestrator.store import parked_steps

FULL_PRICE = {"openai": (10 * 0.15 + 5 * 0.6) / 1e6, "anthropic": (10 * 1 + 5 * 5) / 1e6}
both = pytest.mark.parametrize("protocol", FULL_PRICE)
handlers = {}
"""By the name of a test's provider: what the nodes of the shared workflows do with an item."""


@effect(keep="a test")
async def note(case: str, text: str) -> None:
    handlers[case].notes.append(text)


def make_workflows(defer=True):
    async def handle(item: tuple[str, str], ctx: Context) -> str:
        return await handlers[item[0]].handler(item[1])

    def handle_in_a_thread(item: tuple[str, str]) -> str:
        return handlers[item[0]].handler(item[1])

    variants = {"plain": {}, "deferring": {"defer": defer}, "uncached": {"cache": False}, "exempt": {"defer": False}}
    flows = {name: workflow(name, input=list[tuple[str, str]]) for name in (*variants, "threaded", "parent")}
    for name, options in variants.items():
        flows[name].fanout("ask", over="input", retry=QUICKLY, effects=[note], **options)(handle)
    flows["threaded"].fanout("ask", over="input")(handle_in_a_thread)
    child = workflow("child", input=tuple[str, str])

    @child.task(retry=Retry(attempts=1))
    async def ask(input: tuple[str, str]) -> str:
        return await handlers[input[0]].handler(input[1])

    flows["parent"].fanout("ask", over="input", run=child, concurrency=2)
    return list(flows.values())


@pytest.fixture(scope="module")
def served(servers, tmp_path_factory):
    with (
        pytest.MonkeyPatch.context() as patch,
        namespace_on(servers) as settings,
        Cluster(settings, tmp_path_factory.mktemp("deferred")) as cluster,
    ):
        patch.setattr(tender, "TICK_SECONDS", 0.02)
        patch.setattr(submission, "LULL_SECONDS", 0.05)
        patch.setattr(turn, "SHORTEST_POLL_SECONDS", 0.03)
        patch.setattr(turn, "LEASES_IN_DOUBT", 0.05)
        patch.setattr(sweeper, "_IDLE_SECONDS", 0.05)
        patch.setattr(parked_steps, "UNTENDED_SECONDS", 1.0)
        cluster.orchestrator()
        cluster.running_worker = cluster.worker(*make_workflows())
        yield cluster


class Case:
    """One run, with a provider of its own. Its handler asks once, unless the test gives it another."""

    def __init__(self, cluster, provider, protocol):
        self.cluster, self.client, self.provider, self.protocol = cluster, cluster.client, provider, protocol
        self.name, self.handler, self.notes, self.key, self.http = provider.url, self.ask, [], KEY, http_client()
        handlers[self.name] = self

    async def ask(self, prompt, key=None, **options):
        given = {"api_key": key or self.key, "http_client": self.http}
        if self.protocol == "anthropic":
            client = anthropic.AsyncAnthropic(base_url=self.provider.url, **given)
            reply = await client.messages.create(model=CLAUDE, messages=messages(prompt), max_tokens=5, **options)
            return reply.content[0].text
        client = openai.AsyncOpenAI(base_url=f"{self.provider.url}/v1", **given)
        options = {"model": GPT, "max_tokens": 5} | options
        return (await client.chat.completions.create(messages=messages(prompt), **options)).choices[0].message.content

    def start(self, items="abcd", flow="deferring", **options):
        self.run = self.client.trigger(flow, [(self.name, item) for item in items], **options)
        return self

    def end(self, status="succeeded", **options):
        view = self.client.wait(self.run, timeout=30, **options)
        assert view.status == status, view.why
        return view

    def resume(self, **options):
        self.client.resume(self.run, **options)
        return self

    def outputs(self):
        return self.client.output(self.run, "ask")

    def running_job(self):
        until(lambda: [batch.state for batch in self.client.get(self.run).batches] == ["running"], 30)
        return self.provider.jobs[0]


@pytest.fixture
def protocol():
    return "openai"


@pytest.fixture
def case(served, protocol):
    with BatchServer() as provider:
        yield Case(served, provider, protocol)


def replies(items):
    return [f"re: {item}" for item in items]
