"""The report, the picture and the runbook."""

import json

import pytest

from fanfold import END, Consumer, Redrive, Workflow
from fanfold.presentation.decision_report import decision_report
from fanfold.presentation.mermaid import mermaid
from fanfold.presentation.runbook import runbook_text
from fanfold.workflow.loader import app_of


@pytest.fixture
def app():
    flow = Workflow("cases", owner="<b>ml</b>\n# team", respond_within="4h")
    partner = Consumer("partner", external=True, respond_within="90m", redrive=Redrive(2, after="5m"))
    flow.decision(name="model", edges={'say "hi" | <b>': "review", "no": END}, on_error="fail")(lambda: "no")
    flow.wait("review", edges={"ok": "end"}, timeout="2d", on_timeout="ok")
    flow.wait("end", timeout="1h")
    flow.decision(name="score", edges={"done": END}, after="end", consumer=partner)(lambda: "done")
    return app_of(flow)


def test_signals_and_external_decisions_are_run_time(app):
    (report,) = json.loads(json.dumps(decision_report(app, None)))["workflows"]
    assert [step["node"] for step in report["steps"] if step["decided"] == "run time"] == ["review", "score"]
    assert (report["run_time_share"], report["changes_in_30_days"]) == (0.5, None)
    assert ["50%" in advice for advice in report["advice"]] == [True]


@pytest.mark.parametrize(("waits", "changes", "advice"), [(3, 3, 0), (4, 3, 1), (3, 4, 1), (4, 4, 2)])
def test_advice_starts_above_the_thresholds(waits, changes, advice):
    flow = Workflow("ten")
    for n in range(10):
        flow.wait(f"n{n}", timeout=None if n < waits else "1s")
    assert len(decision_report(app_of(flow), {"ten": changes})["workflows"][0]["advice"]) == advice


def test_labels_stay_text_in_the_picture(app):
    lines = [line.strip() for line in mermaid(app.graphs["cases"]).splitlines()]
    assert 'n_model -->|"say #34;hi#34; #124; #60;b#62;"| n_review' in lines
    assert 'n_review -.->|"timeout"| n_end' in lines
    assert 'n_end[/"end<br>timer 1h"/]' in lines
    assert "n_end --> n_score" in lines


def test_the_runbook_covers_every_dlq(app):
    _, cases, partner, orchestrator = runbook_text(app, "prod", owner="platform").split("\n## ")
    assert "Owner: \\<b\\>ml\\</b\\> # team" in cases
    for fact in ("`prod.dlq.partner`", "1h30m", "2, automatically after 5m", "dlq redrive --consumer partner"):
        assert fact in partner
    assert "Owner: platform" in orchestrator
    assert "dlq redrive" not in orchestrator
