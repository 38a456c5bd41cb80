"""Each item asks the model at $MODEL_URL, then appends a line to the file $EFFECTS_FILE."""

import os

from openai import AsyncOpenAI
from standard import Item, Result, split_handle_join

from fanfold import effect, http_client, resource


@resource
def llm() -> AsyncOpenAI:
    return AsyncOpenAI(api_key="unused", base_url=os.environ["MODEL_URL"], http_client=http_client(trust_env=False))


@effect(keep="It is a log")
async def append(id: int, value: int) -> None:
    with open(os.environ["EFFECTS_FILE"], "ab", buffering=0) as file:
        file.write(b"%d %d\n" % (id, value))


async def ask_and_append(item: Item, llm: AsyncOpenAI) -> Result:
    reply = await llm.chat.completions.create(model="gpt-4o-mini", messages=[{"role": "user", "content": item.text}])
    value = int(reply.choices[0].message.content)
    await append(item.id, value)
    return Result(id=item.id, value=value)


flow = split_handle_join("model_effect", ask_and_append, effects=[append])
