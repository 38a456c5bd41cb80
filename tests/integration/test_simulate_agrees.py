"""The same workflows take the same paths, and give the same outputs, under `simulate` and on real servers."""

from collections.abc import Iterator

from harness import until

from fanfold import END, Context, History, Outputs, Reject, Retry, Workflow, effect
from fanfold.testing import simulate

QUICK = Retry(attempts=2, backoff="10ms")

intake = Workflow("intake", input=list[str], owner="tests", respond_within="1h")


@intake.decision(edges={"ok": "validate", "empty": "human_review", "schema_error": "retry_extract"}, max_visits=3)
def extract(input: list[str], ctx: Context) -> str:
    """The input holds its label for each visit, and last that of `validate`."""
    return input[ctx.visit - 1]


@intake.task(then=extract)
def retry_extract() -> None: ...


@intake.decision(edges={"pass": "persist", "fail": "human_review"})
def validate(input: list[str]) -> str:
    return input[-1]


intake.wait("human_review", payload=str)


@intake.task()
def persist() -> str:
    return "saved"


grading = Workflow("grading", input=str)


@grading.task(max_visits=3, on_max_visits=END)
def draft(input: str, draft: History[str]) -> str:
    return input + "!" * len(draft)


@grading.decision(edges={"again": draft, "good": "hand_in"})
def grade(draft: str) -> str:
    return "good" if len(draft) >= 4 else "again"


@grading.task()
def hand_in(draft: str) -> str:
    return draft


@effect
async def store(word: str) -> int:
    return len(word)


@store.undo
async def forget(word: str) -> None: ...


corpus = Workflow("corpus", input=list[str], owner="tests", respond_within="1h")


@corpus.fanout(over="input", retry=QUICK)
def words(text: str, ctx: Context) -> Iterator[str]:
    if text.startswith("flaky") and ctx.attempt == 1:
        raise OSError("try again")
    yield from text.split()


@corpus.fanout(over=words, batch=4, tolerate=1, on_error="apologise")
async def clean(some: list[str]) -> list[str | Exception]:
    return [Reject(f"not a word: {word}") if word.isdigit() else word.lower() for word in some]


@corpus.task()
def apologise(clean: Outputs[str]) -> list[int]:
    return [len(clean), len(clean.failed)]


@corpus.task()
def distinct(clean: Outputs[str]) -> list[str]:
    return sorted(set(clean))


corpus.fanout("graded", over=distinct, run=grading, concurrency=2)


@corpus.fanout(over=distinct, after="graded", effects=[store])
async def keep(word: str) -> int:
    return await store(word)


@corpus.task(on_error="fail", retry=QUICK)
def total(keep: Outputs[int], graded: Outputs[dict]) -> dict:
    if sum(keep) > 30:
        raise ValueError("too long")
    return {"letters": sum(keep), "graded": list(graded)}


LAP = ["extract", "retry_extract"]
INTAKE_PATHS = [
    (["ok", "pass"], "succeeded", ["extract", "validate", "persist"]),
    (["ok", "fail"], "succeeded", ["extract", "validate", "human_review"]),
    (["empty"], "succeeded", ["extract", "human_review"]),
    (["schema_error", "ok", "pass"], "succeeded", [*LAP, "extract", "validate", "persist"]),
    (["schema_error", "ok", "fail"], "succeeded", [*LAP, "extract", "validate", "human_review"]),
    (["schema_error", "empty"], "succeeded", [*LAP, "extract", "human_review"]),
    (["schema_error", "schema_error", "ok", "pass"], "succeeded", [*LAP * 2, "extract", "validate", "persist"]),
    (["schema_error", "schema_error", "ok", "fail"], "succeeded", [*LAP * 2, "extract", "validate", "human_review"]),
    (["schema_error", "schema_error", "empty"], "succeeded", [*LAP * 2, "extract", "human_review"]),
    (["schema_error"] * 3, "blocked", LAP * 3),
    (["invented"], "blocked", ["extract"]),
]
CORPORA = [
    ([], "succeeded"),
    (["A bc def", "flaky Words 7 a"], "succeeded"),
    (["one 2 3 four five"], "succeeded"),
    (["incomprehensibilities antidisestablishmentarianism"], "failed"),
]


def simulated(flow, given, **options):
    run = simulate(flow, given, **options)
    return {
        "status": run.status,
        "path": run.path,
        "output": run.output if run.status == "succeeded" else None,
        "letters": sorted((letter.node, letter.key, letter.reason) for letter in run.letters),
        "effects": sorted((made.name, made.key, made.state) for made in run.effects),
    }


def real(cluster, run_id):
    client = cluster.client
    if client.wait(run_id, until=["waiting", "blocked"], timeout=60).status == "waiting":
        client.signal(run_id, "human_review", "seen")
        until(lambda: client.get(run_id).status != "waiting")
    status = client.wait(run_id, timeout=60).status
    sql = "SELECT node FROM ns.visits WHERE run_id = %s AND number > 0 AND node <> '@undo' ORDER BY sequence"
    return {
        "status": status,
        "path": [row["node"] for row in cluster.sql(sql, run_id)],
        "output": client.output(run_id) if status == "succeeded" else None,
        "letters": sorted((letter.node, letter.key, letter.reason) for letter in client.letters(run_id=run_id)),
        "effects": sorted((made.name, made.key, made.state) for made in client.effects(run_id=run_id)),
    }


def test_a_loop_of_decisions_agrees_down_every_path(cluster):
    run_ids = cluster.serve(intake).trigger_many(intake, [given for given, _, _ in INTAKE_PATHS])
    for run_id, (given, status, path) in zip(run_ids, INTAKE_PATHS, strict=True):
        expected = simulated(intake, given, signals={"human_review": "seen"})
        assert (expected["status"], expected["path"]) == (status, path)
        assert real(cluster, run_id) == expected


def test_chains_batches_children_and_effects_agree(cluster):
    run_ids = cluster.serve(corpus).trigger_many(corpus, [given for given, _ in CORPORA])
    for run_id, (given, status) in zip(run_ids, CORPORA, strict=True):
        expected = simulated(corpus, given)
        assert expected["status"] == status
        assert real(cluster, run_id) == expected
