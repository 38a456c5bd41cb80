import contextlib
import json
import re
import sqlite3
from pathlib import Path

from model_server import ModelServer, Reply

from fanfold.workflow.loader import load_workflow

EXAMPLES = Path(__file__).parents[2] / "examples"


def read_invoice(request):
    prompt, text = (message["content"] for message in request.body["messages"])
    total, currency = re.search(r"([\d.]+) (EUR|USD|GBP)", text).groups()
    vendor = re.search(r"[A-Z][a-z]{6,} [A-Z]\w+", text)[0]
    number = re.search(r"([A-Z]{2}-)?\d{3,}", text)[0]
    if prompt == "Write pounds as a sign." and currency == "GBP":
        currency = "£"
    return Reply(json.dumps({"vendor": vendor, "number": number, "total": float(total), "currency": currency}))


def test_invoices_are_extracted_reviewed_written_and_improved(cluster, tmp_path, monkeypatch):
    def table():
        with contextlib.closing(sqlite3.connect(tmp_path / "invoices.db")) as connection:
            return connection.execute("SELECT number, total, currency FROM invoices ORDER BY document").fetchall()

    with ModelServer(read_invoice) as server:
        server.script.append(Reply("Sure! Here is the invoice."))
        monkeypatch.setenv("OPENAI_BASE_URL", server.url)
        monkeypatch.setenv("OPENAI_API_KEY", "sk-test")
        client = cluster.serve(load_workflow(str(EXAMPLES / "extract.py")))
        run = client.trigger(
            "extract", {"folder": str(EXAMPLES / "invoices"), "database": str(tmp_path / "invoices.db")}
        )

        assert client.wait(run, until=("waiting", "blocked", "succeeded"), timeout=60).status == "waiting"
        assert [invoice["document"] for invoice in client.output(run, "validate")["doubtful"]] == ["machine.txt"]
        assert not (tmp_path / "invoices.db").exists()
        client.signal(run, "review", "approve")
        assert client.wait(run, timeout=60).status == "succeeded"
        rows = [("GC-118", 95.5, "GBP"), ("7730", 178, "USD"), ("CM-5502", 12400, "EUR"), ("HP-2041", 258, "EUR")]
        assert (table(), len(server.requests)) == (rows, 5)

        for shadow, first_row in ((True, rows[0]), (False, ("GC-118", 95.5, "£"))):
            generation = client.rerun(run, start="extract", set={"prompt": "Write pounds as a sign."}, shadow=shadow)
            assert client.wait(run, generation=generation, timeout=60).status == "succeeded"
            assert (table(), len(server.requests)) == ([first_row, *rows[1:]], 9)
