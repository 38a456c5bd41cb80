"""Steps without a worker, and each way in which the SDKs ask a model."""

import asyncio
import contextlib
import itertools

import anthropic
import openai

from fanfold import Retry, Workflow, http_client
from fanfold.presentation.commands import as_command
from fanfold_consumers.app import App, Handler
from fanfold_consumers.step.execution import Execution, current_execution
from fanfold_consumers.worker.processes import services_on
from fanfold_schemas.codec.typed import Codec
from fanfold_schemas.ids import Ids, new_id

KEY = "sk-test-0123456789abcdefghijklmnop"
GPT, CLAUDE = "gpt-4o-mini", "claude-haiku-4-5"
QUICKLY = Retry(attempts=3, backoff="10ms")
TRACE = "00-" + "a" * 32 + "-" + "b" * 16 + "-01"


class Run:
    """Makes the steps of one item. Each is its next attempt."""

    def __init__(self, cluster, database):
        self.cluster, self.database, self.id = cluster, database, new_id()
        self.services = self.new_worker()
        self._attempts = itertools.count(1)

    def new_worker(self):
        return services_on(App("tests"), self.cluster.settings, new_id(), self.database, self.cluster.producer)

    @contextlib.contextmanager
    def step(self, key="k", generation=1, visit=1, replay=False, worker=None, items=(0,), fresh=False, **options):
        """With `batch=`, `items` are the indexes of the batch's items."""
        attempt = options.pop("attempt", None) or next(self._attempts)
        handler = Handler("flow", "node", self.id, print, (), Codec(str), **options)
        steps = [{"step_id": f"{6 + generation}.{n}.{attempt}", "key": f"{key}{n or ''}", "item": b""} for n in items]
        ids, facts = Ids(self.id, steps[0]["step_id"], TRACE), {"fresh": True} if fresh else {}
        work = {"workflow": self.id, "node": "node", "generation": generation, "visit": visit, "steps": steps}
        execution = Execution(worker or self.services, handler, ids, work, facts, replay)
        token, error = current_execution.set(execution), None
        try:
            yield execution
        except BaseException as raised:
            error = raised
            raise
        finally:
            current_execution.reset(token)
            execution.failed = error is not None
            for finish in execution.finishers:
                finish(error)

    def budget(self, dollars=None, tokens=None):
        self.cluster.sql(
            """INSERT INTO ns.runs (id, workflow, status, reason, generation, version, priority, labels, traceparent,
                                    created_at, updated_at, deleting, budget_dollars, budget_tokens)
               VALUES (%s, 'flow', 'running', '', 1, 1, 0, '{}', '', 0, 0, false, %s, %s)""",
            self.id, dollars, tokens,
        )  # fmt: skip

    def calls(self, *columns):
        rows = self.cluster.sql("SELECT * FROM ns.model_calls WHERE run_id = %s ORDER BY id", self.id)
        return [tuple(row[name] for name in columns) for row in rows] if columns else rows

    def sums(self):
        sums = "calls, cached_calls, input_tokens, output_tokens, round(cost::numeric, 9)::float8 c, unpriced_calls"
        places = ["totals WHERE run_id = %s", "tree_totals WHERE root = %s", "stats WHERE minute = 0 AND workflow = %s"]
        found = [self.cluster.sql(f"SELECT {sums} FROM ns.model_{place}", self.id) for place in places]
        assert found[0] == found[1] == found[2]
        return tuple(found[0][0].values())


def advice(halted):
    """The commands that a halt's cause suggests."""
    return [as_command(remedy) for remedy in halted.value.cause.remedies()]


def messages(prompt):
    return [{"role": "user", "content": prompt}]


def gpt(server, kind=openai.OpenAI, key=KEY, **options):
    return kind(base_url=server.url, api_key=key, http_client=http_client(**options))


def claude(server, kind=anthropic.Anthropic, **options):
    return kind(base_url=server.url, api_key=KEY, http_client=http_client(**options))


def chat(client, prompt="hi", model=GPT, **options):
    return client.chat.completions.create(model=model, messages=messages(prompt), **options).choices[0].message.content


async def achat(client, prompt="hi", model=GPT, **options):
    completion = await client.chat.completions.create(model=model, messages=messages(prompt), **options)
    return completion.choices[0].message.content


def asker(server, **options):
    client = gpt(server, openai.AsyncOpenAI, **options)
    return lambda prompt, **settings: achat(client, prompt, **settings)


def workflow(name="flow", **options):
    return Workflow(name, owner="tests", respond_within="1h", **options)


GPT_STREAM = {"model": GPT, "messages": messages("hi"), "stream": True, "stream_options": {"include_usage": True}}
CLAUDE_REQUEST = {"model": CLAUDE, "messages": messages("hi"), "max_tokens": 50}


def openai_stream(server):
    chunks = gpt(server).chat.completions.create(**GPT_STREAM)
    return "".join(choice.delta.content or "" for chunk in chunks for choice in chunk.choices)


async def openai_async_stream(server):
    async with gpt(server, openai.AsyncOpenAI) as client:
        chunks = await client.chat.completions.create(**GPT_STREAM)
        return "".join([choice.delta.content or "" async for chunk in chunks for choice in chunk.choices])


def responses_stream(server):
    return list(gpt(server).responses.create(model=GPT, input="hi", stream=True))[-1].response.output_text


def anthropic_stream(server):
    with claude(server).messages.stream(**CLAUDE_REQUEST) as stream:
        return stream.get_final_text()


async def anthropic_async_stream(server):
    async with claude(server, anthropic.AsyncAnthropic) as client, client.messages.stream(**CLAUDE_REQUEST) as stream:
        return await stream.get_final_text()


def openai_whole(server):
    return chat(gpt(server))


async def openai_async(server):
    async with gpt(server, openai.AsyncOpenAI) as client:
        return await achat(client)


async def openai_sync_in_a_loop(server):
    return chat(gpt(server))


def responses_whole(server):
    return gpt(server).responses.create(model=GPT, input="hi").output_text


def anthropic_whole(server):
    return claude(server).messages.create(**CLAUDE_REQUEST).content[0].text


async def anthropic_async(server):
    async with claude(server, anthropic.AsyncAnthropic) as client:
        return (await client.messages.create(**CLAUDE_REQUEST)).content[0].text


STREAMS = [openai_stream, openai_async_stream, responses_stream, anthropic_stream, anthropic_async_stream]
WAYS = [*STREAMS, openai_whole, openai_async, openai_sync_in_a_loop, responses_whole, anthropic_whole, anthropic_async]


def ask(way, server):
    return asyncio.run(way(server)) if asyncio.iscoroutinefunction(way) else way(server)
