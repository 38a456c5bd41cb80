"""Notebooks, in a real kernel."""

import csv
import re
from pathlib import Path

import nbformat
import pytest
from harness import namespace_on
from model_server import ModelServer, Reply
from nbclient import NotebookClient

ROOT = Path(__file__).parents[2]
with (ROOT / "examples/tickets.csv").open(encoding="utf-8-sig", newline="") as file:
    CATEGORIES = {row["text"]: row["category"] for row in csv.DictReader(file)}


def classify(request):
    """It knows a category's name only if the prompt lists it."""
    category = CATEGORIES[request.prompt]
    return Reply(category if category in request.body["messages"][0]["content"] else "card_problem")


@pytest.fixture(scope="module")
def kernel(servers):
    """A function that runs a cell, and returns what it printed or gave. Its `model` is the provider."""
    with namespace_on(servers) as settings, ModelServer(classify) as model, pytest.MonkeyPatch.context() as patch:
        variables = settings.environment() | {"OPENAI_BASE_URL": f"{model.url}/v1", "OPENAI_API_KEY": "unused"}
        for name, value in variables.items():
            patch.setenv(name, value)
        notebook = nbformat.v4.new_notebook()
        client = NotebookClient(notebook, timeout=90, resources={"metadata": {"path": ROOT / "examples"}})

        def run(source):
            notebook.cells.append(cell := nbformat.v4.new_code_cell(source))
            client.execute_cell(cell, len(notebook.cells) - 1)
            return "".join(each.get("text") or each["data"]["text/plain"] for each in cell.outputs)

        run.model = model
        with client.setup_kernel():
            yield run


@pytest.mark.slow
def test_the_example_promotes_the_better_prompt_and_takes_an_edit(kernel):
    example = nbformat.read(ROOT / "examples/compare_prompts.ipynb", 4)
    *cells, closing = [cell.source for cell in example.cells if cell.cell_type == "code"]
    printed = "".join(map(kernel, cells))
    assert "generation 1: correct 0.0" in printed
    assert "generation 2: correct 1.0" in printed
    assert "The second prompt: better" in printed
    assert f"succeeded: {len(CATEGORIES)} tickets, 12 answers from the record" in printed
    assert len(kernel.model.requests) == 12 + len(CATEGORIES)

    [handler] = [cell for cell in cells if "def classify" in cell]
    kernel(handler.replace("-> str", "-> list[str]").replace(".lower()", ".split('_')"))
    kernel(next(cell for cell in cells if "def correct" in cell).replace("answer: str", "answer: list[str]"))
    again = "client.rerun(run_id); client.wait(run_id); client.output(run_id, 'classify')[0]"
    assert kernel(again) == "['lost', 'card']"
    assert len(kernel.model.requests) == 12 + len(CATEGORIES)
    kernel(closing)


def test_the_manuals_cells_print_what_they_say(kernel):
    page = (ROOT / "docs/how-to/use-a-notebook.md").read_text()
    promised = 0
    for cell in re.findall(r"^```python3\n(.*?)^```", page, re.DOTALL | re.MULTILINE):
        printed = kernel(cell)
        if expected := re.findall(r"print\(.*\)  # (.*)", cell):
            assert printed.splitlines() == expected
            promised += 1
    assert promised == 3


DECLARING = """
import fanfold
flow = fanfold.Workflow("edited", input=list[int])

@flow.fanout(over="input", skip_unchanged=True)
def scale(number: int) -> float:
    breakpoint() if number == 1 else None
    return float(number * factor)
"""
REFRESHING = """
await client.refresh("r")
run = await client.wait("r")
print(run.node("scale").unchanged, await client.output("r", "scale"))
"""


def test_a_refresh_skips_items_only_until_an_edit(kernel):
    kernel("from decimal import Decimal; factor = Decimal(2)")
    kernel(DECLARING)
    kernel("served = fanfold.serve(flow); client = await served.__aenter__()")
    assert "To stop there: client.debug('r', 'scale', " in kernel("await client.run(flow, [1, 2], run_id='r')")
    assert kernel(REFRESHING) == "2 [2.0, 4.0]\n"
    kernel("from unittest.mock import patch")
    answering = "with patch('builtins.input', side_effect=['p number * 1111', 'c']): served.debug('r', 'scale', 0)"
    assert "1111\n" in kernel(answering)
    kernel("factor = Decimal(3)")
    assert kernel(REFRESHING).endswith("0 [3.0, 6.0]\n")
    kernel(DECLARING.replace("number * factor", "number + factor"))
    for _ in range(2):
        assert "client.rerun('r')" in kernel("await client.run(flow, [1, 2], run_id='r')")
    assert kernel(REFRESHING).endswith("0 [4.0, 5.0]\n")
    kernel("await served.__aexit__()")
    with pytest.raises(Exception, match="declared twice"):
        kernel(DECLARING + DECLARING.partition("\n\n")[2])
