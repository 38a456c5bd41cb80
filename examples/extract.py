"""Extracts invoices from text files with any OpenAI-compatible endpoint, and writes them to a SQLite table.

    export OPENAI_API_KEY=...  # and OPENAI_BASE_URL, for another endpoint
    fanfold run examples/extract.py --id march --input '{"folder": "examples/invoices"}'
    fanfold signal march review approve  # from another terminal, if some invoices are doubtful

Then try another prompt, see what it changes, and take it. Only the shadow pays, and only changed rows are written:

    fanfold rerun march --from extract --set prompt=@v2.txt --shadow
    fanfold diff march
    fanfold rerun march --from extract --set prompt=@v2.txt

The sample invoices are model-written.
"""

import sqlite3
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from openai import AsyncOpenAI
from pydantic import BaseModel

from fanfold import END, Context, Outputs, Quota, Reject, Workflow, effect, http_client, resource


class Job(BaseModel, extra="forbid"):
    folder: Path
    prompt: str = "Extract the invoice's vendor, number, total and currency code. Copy them exactly as written."
    model: str = "gpt-4o-mini"
    review_above: float = 10_000
    database: Path = Path("invoices.db")


class Document(BaseModel):
    name: str
    text: str


class Invoice(BaseModel):
    vendor: str
    number: str
    total: float
    currency: str


class Extracted(Invoice):
    document: str
    doubts: list[str]


class Check(BaseModel):
    next: str
    doubtful: list[Extracted]


flow = Workflow("extract", input=Job, owner="finance-ml", respond_within="4h")


@resource
def llm() -> AsyncOpenAI:
    return AsyncOpenAI(http_client=http_client(Quota("openai", tokens_per_minute=200_000)))


@flow.task()
def documents(input: Job) -> Iterator[Document]:
    paths = sorted(path for path in input.folder.glob("*") if path.suffix.lower() == ".txt")
    if not paths:
        raise Reject(f"There are no .txt files in {input.folder.absolute()}.")
    return (Document(name=path.name, text=path.read_text("utf-8-sig")) for path in paths)


@flow.fanout(over=documents, key="name", concurrency=50, timeout="2m", tolerate="1%")
async def extract(document: Document, input: Job, llm: AsyncOpenAI) -> Extracted:
    if not document.text.strip():
        raise Reject("The document is empty.")
    # An answer that does not fit `Invoice` raises here, and the retry asks afresh.
    completion = await llm.chat.completions.parse(
        model=input.model,
        messages=[{"role": "system", "content": input.prompt}, {"role": "user", "content": document.text}],
        response_format=Invoice,
        max_completion_tokens=200,
    )
    message = completion.choices[0].message
    if (invoice := message.parsed) is None:
        raise ValueError(f"The model gave no invoice: {message.refusal}")
    quoted = {"vendor": invoice.vendor, "number": invoice.number}
    doubts = [
        f"the {name} is not in the text" for name, text in quoted.items() if not text or text not in document.text
    ]
    if not 0 < invoice.total <= input.review_above:
        doubts.append("the total is unusual")
    return Extracted(**invoice.model_dump(), document=document.name, doubts=doubts)


@flow.decision(edges={"pass": "persist", "doubt": "review"})
def validate(extract: Outputs[Extracted]) -> Check:
    doubtful = [invoice for invoice in extract if invoice.doubts]
    return Check(next="doubt" if doubtful else "pass", doubtful=doubtful)


flow.wait("review", show=validate, edges={"approve": "persist", "reject": END}, timeout="2d", on_timeout="reject")


def execute(database: Path, sql: str, *values: object) -> None:
    with closing(sqlite3.connect(database, timeout=30)) as connection, connection:
        connection.execute(
            """CREATE TABLE IF NOT EXISTS invoices
               (run_id, document, vendor, number, total, currency, PRIMARY KEY (run_id, document))"""
        )
        connection.execute(sql, values)


def write_row(database: Path, run_id: str, document: str, invoice: Invoice) -> None:
    row = run_id, document, invoice.vendor, invoice.number, invoice.total, invoice.currency
    execute(database, "REPLACE INTO invoices VALUES (?, ?, ?, ?, ?, ?)", *row)


save = effect(idempotent=True)(write_row)
save.update(write_row)  # what a rerun does with an invoice that has changed


@save.undo
def delete_row(database: Path, run_id: str, document: str) -> None:
    execute(database, "DELETE FROM invoices WHERE run_id = ? AND document = ?", run_id, document)


@flow.fanout(over=extract, key="document", concurrency=4, effects=[save])
def persist(extracted: Extracted, input: Job, ctx: Context) -> str:
    save(input.database.absolute(), ctx.run_id, extracted.document, Invoice(**extracted.model_dump()))
    return extracted.document
