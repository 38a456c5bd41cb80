"""The limit: two processes that do only what Fanfold cannot avoid for an item, on the same Kafka and Postgres.

That is Pydantic both ways, two Avro envelopes, two Kafka hops with three headers, an asyncio task with a timeout,
and an item row, a claim and a fenced update in batched SQL. It has no graph, outbox, retries or recovery.

Usage: python -m benchmarks.bare fanout [N]
"""

import asyncio
import sys
import time
from contextlib import closing

import uvloop

from benchmarks.apps.standard import Item, Result, at_once
from benchmarks.deployment import Deployment, namespace
from benchmarks.peers import common
from fanfold import Settings
from fanfold_foundation.postgres import Database, Session, int_array
from fanfold_schemas.envelopes import RESULT, WORK
from fanfold_schemas.ids import parse_step_id
from fanfold_topics.admin import Topic
from fanfold_topics.names import Names
from fanfold_topics.producer import Producer
from fanfold_topics.reader import Reader
from fanfold_topics.records import Record

BATCH = 1000
IN_FLIGHT = 4000
_TRACEPARENT = f"00-{'1' * 32}-{'1' * 16}-00"
_TABLES = """
    CREATE TABLE ns.bare_items (
        visit int, index int, state text, input bytea, output bytea, PRIMARY KEY (visit, index));
    CREATE TABLE ns.bare_claims (step text COLLATE "C" PRIMARY KEY)"""
_SETTLE = """UPDATE ns.bare_items i SET state = 'succeeded', output = r.output
             FROM unnest(%s::int[], %b::bytea[]) r (index, output)
             WHERE i.visit = %s AND i.index = r.index AND i.index BETWEEN %s AND %s AND i.state = 'running'"""


def _record(topic: str, step: str, value: bytes) -> Record:
    return Record(topic, None, value, [("run_id", "bare"), ("step_id", step), ("traceparent", _TRACEPARENT)], 0)


async def work(settings: Settings) -> None:
    names, producer = Names(settings.namespace), Producer(settings)
    reader = Reader(settings, names.group("bare"), [names.work("bare")])

    async def handle(step: dict) -> None:
        async with asyncio.timeout(60):
            output = (await at_once(Item.model_validate_json(step["item"]))).model_dump_json().encode()
        outcome = {"step_id": step["step_id"], "kind": "succeeded", "output": output, "error": ""}
        result = {"worker": "bare", "started_at": 0.0, "seconds": 0.0, "replay": False, "outcomes": [outcome]}
        producer.send(_record(names.work("results"), step["step_id"], RESULT.encode(result)), None)

    with closing(Database(settings, "owner", size=1)) as database, database.session() as session:
        while True:
            if steps := [WORK.decode(message.value())["steps"][0] for message in reader.read(BATCH, 1)]:
                claimed = ",".join(step["step_id"] for step in steps)
                session.execute("INSERT INTO ns.bare_claims SELECT unnest(string_to_array(%s, ','))", [claimed])
                await asyncio.gather(*map(handle, steps))
                producer.poll(0)


class Dispatcher:
    def __init__(self, settings: Settings, session: Session) -> None:
        self.names, self.session, self.producer = Names(settings.namespace), session, Producer(settings)
        self.reader = Reader(settings, self.names.group("results"), [self.names.work("results")])
        self.visit = 0

    def fanout(self, n: int) -> dict:
        self.visit += 1
        began, sent, settled, total = time.perf_counter(), 0, 0, 0
        while settled < n:
            if sent < n and sent - settled < IN_FLIGHT:
                self._dispatch(range(sent, sent := min(n, sent + BATCH)))
            elif messages := self.reader.read(BATCH, 60):
                outcomes = [RESULT.decode(message.value())["outcomes"][0] for message in messages]
                indexes = [parse_step_id(outcome["step_id"]).item for outcome in outcomes]
                outputs = [outcome["output"] for outcome in outcomes]
                params = [int_array(indexes), outputs, self.visit, min(indexes), max(indexes)]
                settled += self.session.execute(_SETTLE, params).rowcount
                total += sum(Result.model_validate_json(output).value for output in outputs)
            else:
                raise TimeoutError("No result came from the worker.")
        seconds = time.perf_counter() - began
        common.check_total(total, n)
        return common.rate(n, seconds)

    def _dispatch(self, indexes: range) -> None:
        items = [Item(**common.make_item(i)).model_dump_json().encode() for i in indexes]
        sql = "INSERT INTO ns.bare_items SELECT %s, unnest(%s::int[]), 'running', unnest(%b::bytea[])"
        self.session.execute(sql, [self.visit, int_array(indexes), items])
        shared = {"workflow": "bare", "node": "handle", "generation": 1, "visit": 1, "isolated": False, "arguments": {}}
        for index, item in zip(indexes, items, strict=True):
            step = {"step_id": f"{self.visit}.{index}.1", "key": str(index), "item": item}
            value = WORK.encode({**shared, "steps": [step]})
            self.producer.send(_record(self.names.work("bare"), step["step_id"], value), None)
        self.producer.poll(0)


def main(workload: str, n: int, repeats: int) -> None:
    if workload != "fanout":
        sys.exit(__doc__)
    with namespace() as settings, Deployment(settings, {}) as deployment, deployment.database.session() as session:
        session.execute(_TABLES)
        deployment.admin.provision(Topic(deployment.names.work(name), 1, None) for name in ("bare", "results"))
        deployment.spawn(sys.executable, "-m", "benchmarks.bare", "worker")
        dispatcher, samples = Dispatcher(settings, session), []
        with closing(dispatcher.reader):
            dispatcher.fanout(common.WARM_UP)
            while common.wants_more(samples, repeats):
                samples.append(dispatcher.fanout(n))
    common.report("fanfold", workload, n, samples)


if __name__ == "__main__":
    if sys.argv[1:] == ["worker"]:
        uvloop.run(work(Settings()))
    else:
        main(*common.arguments(__doc__))
