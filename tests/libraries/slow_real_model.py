"""The extraction example against a real server and a real model."""

from pathlib import Path

from small_model import counted_tokens, llama_server

from fanfold.workflow.loader import load_workflow

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_the_recorded_tokens_are_those_that_the_server_counted(cluster, tmp_path, monkeypatch):
    with llama_server(tmp_path / "server.log") as url:
        monkeypatch.setenv("OPENAI_BASE_URL", f"{url}/v1")
        monkeypatch.setenv("OPENAI_API_KEY", "unused")
        client = cluster.serve(load_workflow(str(EXAMPLES / "extract.py")))
        job = {"folder": str(EXAMPLES / "invoices"), "database": str(tmp_path / "invoices.db"), "model": "smollm2"}
        run = client.trigger("extract", job, budget="100k tokens")
        view = client.wait(run, until=("waiting", "blocked", "succeeded", "failed"), timeout=600)
        if view.status == "waiting":  # so small a model gives doubtful answers
            client.signal(run, "review", "approve")
            view = client.wait(run, timeout=60)
        assert view.status == "succeeded", view.why
        usage, counted = view.usage, counted_tokens(url)
        print(f"\n{usage}\nThe server counted {counted}.\n{client.output(run, 'extract')}")
        assert (usage.input_tokens, usage.output_tokens) == counted
        assert (usage.calls >= 4, usage.unmeasured_calls, usage.cost) == (True, 0, None)

        again = client.wait(run, generation=client.rerun(run, start="extract"), timeout=60)
        assert (again.status, again.usage.cached_calls, counted_tokens(url)) == ("succeeded", 4, counted)
