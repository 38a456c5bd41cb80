"""How much of a tokens-per-minute limit three worker processes use, and how often they are refused.

Usage: python benchmarks/quota.py [MINUTES]

A server on loopback refuses any request that would put more than the limit into 60 seconds. Prompts and answers vary
tenfold in size, an answer takes 0.2 to 2 s, and every request allows far more output than it gets. Use is measured at
the server, from its first request to its last. Fails below 90% use, at 1% refused, or on any dead letter.
"""

import json
import os
import random
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import openai

from fanfold import Consumer, Quota, Workflow, http_client, resource

TOKENS_PER_MINUTE = 600_000
WORKERS = 3

flow = Workflow("quota", input=list[int], owner="benchmarks", respond_within="1h")


@resource
def llm() -> openai.AsyncOpenAI:
    client = http_client(Quota("provider", tokens_per_minute=TOKENS_PER_MINUTE))
    return openai.AsyncOpenAI(api_key="unused", http_client=client, default_headers={"x-worker": str(os.getpid())})


@flow.fanout(over="input", consumer=Consumer("askers", partitions=WORKERS, slots=100), concurrency=300, timeout="10s")
async def ask(words: int, llm: openai.AsyncOpenAI) -> str | None:
    completion = await llm.chat.completions.create(
        model="gpt-4o-mini", messages=[{"role": "user", "content": "word " * words}], max_completion_tokens=2000
    )
    return completion.choices[0].message.content


def main(minutes: float) -> bool:
    sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))
    from harness import Cluster, namespace_on, until
    from model_server import MinuteLimit, ModelServer, Reply

    from fanfold.local import LocalServers

    chance, limit = random.Random(1), MinuteLimit(TOKENS_PER_MINUTE)
    sizes = [chance.randint(100, 1000) for _ in range(round(minutes * TOKENS_PER_MINUTE / (550 + 220)))]

    def answer(request):
        tokens = {"input_tokens": len(request.prompt.split()), "output_tokens": chance.randint(40, 400)}
        return limit.apply(Reply(**tokens, seconds=chance.uniform(0.2, 2)))

    with (
        ModelServer(answer) as server,
        tempfile.TemporaryDirectory() as folder,
        namespace_on(LocalServers().start(), worker_timeout=30) as settings,
        Cluster(settings, folder) as cluster,
    ):
        cluster.env["OPENAI_BASE_URL"] = server.url
        cluster.spawn("orchestrator", stderr=subprocess.DEVNULL)
        for _ in range(WORKERS):
            cluster.spawn("worker", Path(__file__).resolve(), stderr=subprocess.DEVNULL)
        serving = "SELECT 1 FROM ns.workers WHERE jsonb_array_length(serving->'askers'->'partitions') > 0"
        until(lambda: len(cluster.sql(serving)) == WORKERS)
        status = cluster.client.wait(cluster.client.trigger("quota", sizes)).status
        letters = len(cluster.client.letters())

    seconds = limit.admitted[-1][0] - limit.admitted[0][0]
    used = sum(tokens for _, tokens in limit.admitted) / (TOKENS_PER_MINUTE * seconds / 60)
    refused = limit.refused / len(server.requests)
    report = {
        "status": status,
        "seconds": round(seconds, 1),
        "requests_by_worker": sorted(Counter(request.headers["x-worker"] for request in server.requests).values()),
        "quota_used": round(used, 4),
        "refused": round(refused, 4),
        "dead_letters": letters,
    }
    print(json.dumps(report))
    return status == "succeeded" and used >= 0.9 and refused < 0.01 and not letters


if __name__ == "__main__":
    sys.exit(0 if main(float(sys.argv[1]) if len(sys.argv) > 1 else 3) else 1)
