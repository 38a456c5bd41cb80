"""Which of the shipped alert rules fire on a scrape."""

import json
import re
import subprocess
from pathlib import Path

from promtool import program

RULES = Path(__file__).parents[1] / "deploy/alerts.yml"


def firing(folder, scraped):
    """The names of the alerts, after a quarter of an hour of this scrape from a healthy orchestrator."""
    samples = [line.rpartition(" ") for line in scraped.splitlines() if not line.startswith("#")]
    namespace = re.search('fanfold_namespace="(.*?)"', scraped)[1]
    series = {f'fanfold_orchestrator_up{{fanfold_namespace="{namespace}",owner="platform"}}': "1"}
    series |= {name: value for name, _, value in samples}
    # Expecting none makes promtool print those that there are.
    check = {"expr": 'count by (alertname) (ALERTS{alertstate="firing"})', "eval_time": "15m", "exp_samples": []}
    inputs = [{"series": name, "values": f"{float(value):f}+0x15"} for name, value in series.items()]
    tests = [{"interval": "1m", "input_series": inputs, "promql_expr_test": [check]}]
    (folder / "alerts-test.yml").write_text(json.dumps({"rule_files": [str(RULES)], "tests": tests}))
    done = subprocess.run([program(), "test", "rules", folder / "alerts-test.yml"], capture_output=True, text=True)
    names = set(re.findall(r'alertname="(\w+)"', done.stdout + done.stderr))
    assert bool(names) == bool(done.returncode), done.stdout + done.stderr
    return names
