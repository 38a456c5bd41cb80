"""Far more calls than a budget allows, from a thousand slots in each worker."""

from openai import AsyncOpenAI

from fanfold import Consumer, Workflow, http_client, resource

flow = Workflow("spend", input=list[int], owner="tests", respond_within="1h")
callers = Consumer("callers", owner="tests", respond_within="1h", slots=1000)


@resource
def llm() -> AsyncOpenAI:
    return AsyncOpenAI(http_client=http_client())


@flow.fanout(over="input", consumer=callers, concurrency=2000)
async def ask(words: int, llm: AsyncOpenAI) -> None:
    messages = [{"role": "user", "content": "word " * words}]
    await llm.chat.completions.create(model="gpt-4o", messages=messages, max_tokens=1000)
