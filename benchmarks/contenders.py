"""Who is measured in a sitting, on what, and with which tuning."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial

from benchmarks.method import JOB_SECONDS
from benchmarks.peer_setup import postgres, redis, restate, temporal
from benchmarks.workloads import WORKLOADS


@dataclass(frozen=True)
class Contender:
    title: str
    durability: str
    workloads: Sequence[str]
    peer: str | None = None
    mode: str = ""
    server: Callable[[], AbstractContextManager[Mapping[str, str]]] = partial(nullcontext, {})  # noqa: RUF009
    tuning: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    """Variables for the peer's script, by workload."""
    seconds: float = JOB_SECONDS
    isolated: bool = False
    """It must run with no network."""
    durable: bool = True
    """Otherwise it is no rival, and is shown only as a limit."""


# To keep a sitting short, a peer that is far from the fastest runs only the workloads that it is usually chosen for.
CONTENDERS = {
    "fanfold": Contender(
        "Fanfold",
        "Each item's input and outcome, each model request and answer, and each effect is synced to Postgres. Kafka "
        "has acks=all, on one broker. It syncs triggers and events, but not work and results, which can be sent again.",
        [*WORKLOADS, "million"],
    ),
    "restate": Contender(
        "Restate in process",
        "Each invocation and each step's result is synced to its log. It keeps no model request or answer, and a crash "
        "during an effect repeats it.",
        [name for name in WORKLOADS if name != "model_rerun"],
        "restate",
        "steps",
        restate,
        isolated=True,
    ),
    "restate_queued": Contender(
        "Restate queued",
        "The same, and each item or step is an invocation that any process may take.",
        ["model_sdk", "fanout", "runs", "latency"],
        "restate",
        "queued",
        restate,
        isolated=True,
    ),
    "ray": Contender(
        "Ray Data",
        "The outputs and ids of each finished block are written to files, which are not synced. A crash repeats the "
        "blocks under way, with their calls and effects.",
        ["model_sdk", "model_http", "model_effect", "model_stream", "model_large", "fanout_batch"],
        "ray",
        seconds=2 * JOB_SECONDS,  # so that the time that it takes to start a job counts for less
        isolated=True,
    ),
    "celery": Contender(
        "Celery",
        "Tasks are acknowledged late. Redis syncs once a second, so it can lose that much.",
        ["model_effect", "fanout", "runs", "latency"],
        "celery",
        server=partial(redis, "everysec"),
    ),
    "celery_chunks": Contender(
        "Celery chunks",
        "One outcome for 100 items, and a failure repeats them all. Redis syncs once a second.",
        ["fanout_batch"],
        "celery",
        server=partial(redis, "everysec"),
    ),
    "temporal": Contender(
        "Temporal activities",
        "Each activity is recorded by the development server, in SQLite with fsync.",
        ["fanout", "latency"],
        "temporal",
        "activity",
        temporal,
    ),
    "temporal_local": Contender(
        "Temporal local activities",
        "Recorded by the development server when their workflow task ends, so a crash can repeat 100 items.",
        ["model_effect"],
        "temporal",
        "local",
        temporal,
    ),
    "dbos_queue": Contender(
        "DBOS queues",
        "Each queued item is committed to Postgres.",
        ["fanout", "latency"],
        "dbos",
        "queue",
        postgres,
        tuning={"fanout": {"POLL": "0.1"}},
    ),
    "dbos": Contender(
        "DBOS in process", "Each step is committed to Postgres.", ["model_effect"], "dbos", "direct", postgres
    ),
    "langgraph": Contender(
        "LangGraph",
        "A checkpoint in Postgres between supersteps. Items' results lag behind, and the caller resumes a crashed run.",
        ["model_effect"],
        "langgraph",
        server=postgres,
    ),
    "plain": Contender(
        "A plain loop",
        "Nothing. Its rerun asks the model again.",
        ["model_sdk", "model_http", "model_rerun"],
        "plain",
        durable=False,
    ),
}
