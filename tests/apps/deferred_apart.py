"""A model call from a process of its own."""

import os

from openai import OpenAI

from fanfold import Workflow, http_client

flow = Workflow("apart", input=list[str], owner="tests", respond_within="1h")


@flow.fanout(over="input", isolate="process", concurrency=1)
def ask(text: str) -> str:
    if os.environ.get("SKIP_THE_MODEL"):
        return text
    return OpenAI(http_client=http_client()).responses.create(model="gpt-4o-mini", input=text).id
