"""Calls that succeed and fail in every way that could quote a key. The SDKs read theirs from the environment."""

import logging
import os

import anthropic
import openai

from fanfold import Retry, Workflow, http_client

flow = Workflow("leaks", input=list[str], owner="tests", respond_within="1h")
gpt = openai.AsyncOpenAI(http_client=http_client(), default_query={"key": os.environ["OPENAI_API_KEY"]})
claude = anthropic.AsyncAnthropic(http_client=http_client())


@flow.fanout(over="input", retry=Retry(attempts=1), tolerate="100%")
async def ask(prompt: str) -> str:
    messages = [{"role": "user", "content": prompt}]
    logging.info("asking %s", prompt)
    if prompt.startswith("claude"):
        return (await claude.messages.create(model="claude-haiku-4-5", messages=messages, max_tokens=9)).content[0].text
    client = gpt.with_options(api_key=f"{gpt.api_key}\n", max_retries=0) if prompt == "newline" else gpt
    chunks = await client.chat.completions.create(model="gpt-4o-mini", messages=messages, stream=True)
    return "".join([chunk.choices[0].delta.content or "" async for chunk in chunks])
