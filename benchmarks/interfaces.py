"""The same operations through Python, the command and HTTP."""

import json
import subprocess
import time
from typing import Any

import httpx2

from benchmarks.deployment import FANFOLD, Deployment
from fanfold.local.system import LOOPBACK, free_port


class Python:
    def __init__(self, deployment: Deployment) -> None:
        client = self._client = deployment.client
        self.trigger, self.output, self.rerun = client.trigger, client.output, client.rerun
        self.replay, self.delete = client.replay, client.delete

    def redrive(self, run: str) -> None:
        self._client.redrive(run_id=run)

    def changed(self, run: str) -> int:
        return self._client.diff(run, node="handle").changed

    def undo(self, run: str) -> None:
        self._client.cancel(run, undo=True)


class Cli:
    def __init__(self, deployment: Deployment) -> None:
        self._environment = deployment.environment

    def _call(self, *arguments: str, stdin: str = "") -> str:
        command = [*FANFOLD, *arguments]
        done = subprocess.run(command, env=self._environment, input=stdin, capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(f"fanfold {arguments[0]} failed: {done.stderr}")
        return done.stdout

    def trigger(self, workflow: str, input: object) -> str:
        return self._call("trigger", workflow, "--input", "@-", stdin=json.dumps(input)).strip()

    def output(self, run: str) -> Any:
        return json.loads(self._call("runs", "output", run))

    def redrive(self, run: str) -> None:
        self._call("dlq", "redrive", "--run", run)

    def rerun(self, run: str, *, start: str, items: tuple[str, ...] = ()) -> None:
        self._call("rerun", run, "--from", start, *(f"--item={key}" for key in items))

    def changed(self, run: str) -> int:
        return json.loads(self._call("diff", run, "--node", "handle", "--json"))["changed"]

    def replay(self, consumer: str, to: str) -> None:
        self._call("replay", consumer, "--to", to)

    def undo(self, run: str) -> None:
        self._call("cancel", run, "--undo")

    def delete(self, run: str) -> None:
        self._call("runs", "delete", run)


class Http:
    def __init__(self, deployment: Deployment) -> None:
        port, token = free_port(), deployment.environment.get("FANFOLD_CONSOLE_TOKEN")
        deployment.spawn(*FANFOLD, "console", "--port", port)
        headers = {"authorization": f"Bearer {token}"} if token else {}
        client = httpx2.Client(base_url=f"http://{LOOPBACK}:{port}/api", headers=headers, timeout=300, trust_env=False)
        self._client = deployment.enter_context(client)
        deployment.until(self._answers, 60, pause=0.1)

    def _answers(self) -> bool:
        try:
            return bool(self._get("workflows"))
        except httpx2.ConnectError:
            return False

    def _get(self, path: str, **query: str) -> Any:
        while (response := self._client.get(path, params=query).raise_for_status()).status_code == 202:
            time.sleep(float(response.headers["retry-after"]))
        return response.json()

    def _post(self, path: str, **body: object) -> Any:
        return self._client.post(path, json=body).raise_for_status().json()

    def trigger(self, workflow: str, input: object) -> str:
        return self._post("runs", workflow=workflow, input=input)["run_id"]

    def output(self, run: str) -> Any:
        return self._get("run/output", run_id=run)

    def redrive(self, run: str) -> None:
        self._post("letters/redrive", run_id=run)

    def rerun(self, run: str, *, start: str, items: tuple[str, ...] = ()) -> None:
        self._post("run/rerun", run_id=run, start=start, items=items)

    def changed(self, run: str) -> int:
        return self._get("run/diff", run_id=run, node="handle")["changed"]

    def replay(self, consumer: str, to: str) -> None:
        self._post("consumer/replay", consumer=consumer, to=to)

    def undo(self, run: str) -> None:
        self._post("run/cancel", run_id=run, undo=True)

    def delete(self, run: str) -> None:
        self._post("runs/delete", run_ids=[run])


Interface = Python | Cli | Http
INTERFACES = {"python": Python, "cli": Cli, "http": Http}
