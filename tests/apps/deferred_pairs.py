"""Two calls in turn for each item, one in each protocol. Nothing here knows that they are deferred."""

from anthropic import AsyncAnthropic
from openai import AsyncOpenAI

from fanfold import Workflow, http_client, resource

flow = Workflow("pairs", input=int, owner="tests", respond_within="1h")


@resource
def gpt() -> AsyncOpenAI:
    return AsyncOpenAI(http_client=http_client())


@resource
def claude() -> AsyncAnthropic:
    return AsyncAnthropic(http_client=http_client())


@flow.task()
def numbers(input: int) -> list[int]:
    return list(range(input))


@flow.fanout(over=numbers)
async def ask(number: int, gpt: AsyncOpenAI, claude: AsyncAnthropic) -> str:
    messages = [{"role": "user", "content": str(number)}]
    draft = await gpt.chat.completions.create(model="gpt-4o-mini", messages=messages, max_tokens=5)
    messages = [{"role": "user", "content": draft.choices[0].message.content}]
    return (await claude.messages.create(model="claude-haiku-4-5", messages=messages, max_tokens=5)).content[0].text
