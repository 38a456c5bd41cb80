"""How each library is given Fanfold's client, and each way in which it can ask a model.

A function takes the mock's URL, and gives that library's ways by name. Each way turns a prompt into the answer's text.
"""

from functools import partial

from pydantic import BaseModel

import fanfold

KEY, LIMIT = "sk-test-0123456789abcdefghijklmnop", 100
GPT, CLAUDE, GEMINI = "gpt-4o-mini", "claude-haiku-4-5", "gemini-2.5-flash"
WITH_USAGE = {"stream": True, "stream_options": {"include_usage": True}}


def messages(prompt):
    return [{"role": "user", "content": prompt}]


def ways(*functions):
    return {function.__name__: function for function in functions}


def text_of(chunks):
    return "".join(choice.delta.content or "" for chunk in chunks for choice in chunk.choices)


def chat_ways(create, create_async):
    def whole(prompt):
        return create(messages=messages(prompt)).choices[0].message.content

    def stream(prompt):
        return text_of(create(messages=messages(prompt), **WITH_USAGE))

    async def async_whole(prompt):
        return (await create_async(messages=messages(prompt))).choices[0].message.content

    async def async_stream(prompt):
        return text_of([chunk async for chunk in await create_async(messages=messages(prompt), **WITH_USAGE)])

    return ways(whole, stream, async_whole, async_stream)


def openai(url):
    from openai import AsyncOpenAI, OpenAI

    clients = (kind(base_url=url, api_key=KEY, http_client=fanfold.http_client()) for kind in (OpenAI, AsyncOpenAI))
    return chat_ways(*(partial(client.chat.completions.create, model=GPT) for client in clients))


def anthropic(url):
    from anthropic import Anthropic, AsyncAnthropic

    client, aio = (
        kind(base_url=url, api_key=KEY, http_client=fanfold.http_client()) for kind in (Anthropic, AsyncAnthropic)
    )
    request = {"model": CLAUDE, "max_tokens": LIMIT}

    def whole(prompt):
        return client.messages.create(messages=messages(prompt), **request).content[0].text

    def stream(prompt):
        with client.messages.stream(messages=messages(prompt), **request) as events:
            return events.get_final_text()

    async def async_whole(prompt):
        return (await aio.messages.create(messages=messages(prompt), **request)).content[0].text

    async def async_stream(prompt):
        async with aio.messages.stream(messages=messages(prompt), **request) as events:
            return await events.get_final_text()

    return ways(whole, stream, async_whole, async_stream)


def google_genai(url):
    from google import genai

    http = fanfold.http_client()
    client = genai.Client(api_key=KEY, http_options={"base_url": url, "httpx_client": http, "httpx_async_client": http})

    def whole(prompt):
        return client.models.generate_content(model=GEMINI, contents=prompt).text

    def stream(prompt):
        return "".join(chunk.text for chunk in client.models.generate_content_stream(model=GEMINI, contents=prompt))

    async def async_whole(prompt):
        return (await client.aio.models.generate_content(model=GEMINI, contents=prompt)).text

    async def async_stream(prompt):
        chunks = await client.aio.models.generate_content_stream(model=GEMINI, contents=prompt)
        return "".join([chunk.text async for chunk in chunks])

    return ways(whole, stream, async_whole, async_stream)


def pydantic_ai(url):
    from pydantic_ai import Agent
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    agent = Agent(OpenAIChatModel(GPT, provider=OpenAIProvider(url, KEY, http_client=fanfold.http_client())))

    def whole(prompt):
        return agent.run_sync(prompt).output

    def stream(prompt):
        return agent.run_stream_sync(prompt).get_output()

    async def async_whole(prompt):
        return (await agent.run(prompt)).output

    async def async_stream(prompt):
        async with agent.run_stream(prompt) as result:
            return await result.get_output()

    return ways(whole, stream, async_whole, async_stream)


def langchain_ways(model):
    def whole(prompt):
        return model.invoke(prompt).text

    def stream(prompt):
        return "".join(chunk.text for chunk in model.stream(prompt))

    async def async_whole(prompt):
        return (await model.ainvoke(prompt)).text

    async def async_stream(prompt):
        return "".join([chunk.text async for chunk in model.astream(prompt)])

    return ways(whole, stream, async_whole, async_stream)


def langchain_openai(url):
    from langchain_openai import ChatOpenAI

    http = fanfold.http_client()
    model = ChatOpenAI(
        model=GPT, base_url=url, api_key=KEY, http_client=http, http_async_client=http, stream_usage=True
    )
    return langchain_ways(model)


def langchain_anthropic(url):
    from langchain_anthropic import ChatAnthropic

    http = fanfold.http_client()
    model = ChatAnthropic(
        model=CLAUDE, base_url=url, api_key=KEY, max_tokens=LIMIT, http_client=http, http_async_client=http
    )
    return langchain_ways(model)


def litellm(url):
    import litellm

    litellm.client_session = litellm.aclient_session = fanfold.http_client()
    options = {"model": GPT, "api_base": url, "api_key": KEY}
    return chat_ways(partial(litellm.completion, **options), partial(litellm.acompletion, **options))


def litellm_anthropic(url):
    import litellm
    from litellm.llms.custom_httpx.http_handler import AsyncHTTPHandler, HTTPHandler

    options = {"model": CLAUDE, "api_base": url, "api_key": KEY, "max_tokens": LIMIT}
    return chat_ways(
        partial(litellm.completion, client=HTTPHandler(client=fanfold.http_client()), **options),
        partial(litellm.acompletion, client=AsyncHTTPHandler(client=fanfold.http_client()), **options),
    )


class Answer(BaseModel):
    text: str


def instructor(url):
    import instructor
    from openai import AsyncOpenAI, OpenAI

    client, aio = (
        instructor.from_openai(kind(base_url=url, api_key=KEY, http_client=fanfold.http_client()), instructor.Mode.JSON)
        for kind in (OpenAI, AsyncOpenAI)
    )
    request, usage = {"model": GPT, "response_model": Answer}, {"stream_options": {"include_usage": True}}

    def whole(prompt):
        return client.create(messages=messages(prompt), **request).text

    def stream(prompt):
        return list(client.create_partial(messages=messages(prompt), **request, **usage))[-1].text

    async def async_whole(prompt):
        return (await aio.create(messages=messages(prompt), **request)).text

    async def async_stream(prompt):
        return [part async for part in aio.create_partial(messages=messages(prompt), **request, **usage)][-1].text

    return ways(whole, stream, async_whole, async_stream)
