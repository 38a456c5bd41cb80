"""The two steps of `model_effect`, for the peers."""

import asyncio
import os
from functools import cache

# More calls at a time only lengthen the connection pool's scans, since the model answers at once.
_calls = asyncio.Semaphore(int(os.environ.get("MODEL_CALLS", "16")))


@cache
def _client(asynchronous):
    import openai

    options = {"api_key": "unused", "base_url": os.environ["MODEL_URL"]}
    if asynchronous:
        return openai.AsyncOpenAI(**options, http_client=openai.DefaultAioHttpClient(trust_env=False))
    return openai.OpenAI(**options, http_client=openai.DefaultHttpxClient(trust_env=False))


def _request(item, asynchronous):
    messages = [{"role": "user", "content": item["text"]}]
    return _client(asynchronous).chat.completions.create(model="gpt-4o-mini", messages=messages)


def _result(item, reply):
    return {"id": item["id"], "value": int(reply.choices[0].message.content)}


def ask(item):
    return _result(item, _request(item, False))


async def ask_async(item):
    async with _calls:
        return _result(item, await _request(item, True))


def append(result):
    with open(os.environ["EFFECTS_FILE"], "ab", buffering=0) as file:
        file.write(b"%d %d\n" % (result["id"], result["value"]))
    return result


async def close():
    if _client.cache_info().currsize:
        await _client(True).close()
