"""The chart under Helm and a real API server. Its pods' commands run as plain processes, and no pod is run."""

import contextlib
import json
import re
import subprocess
from urllib.parse import urlsplit
from urllib.request import Request

import pytest
import yaml
from deployment.processes import output, serving
from harness import until
from promtool import promtool

from fanfold.local.system import LOOPBACK, free_port
from kube import app, charts
from kube.charts import CHART, REQUIRED, container_of, helm, passes, process_of, rendered
from kube.control_plane import ControlPlane, path_of

either_helm = pytest.mark.parametrize("major", [3, 4])
PROBES = "startupProbe", "readinessProbe", "livenessProbe"
AWKWARD = [
    *("yes", "null", "0123", "1e3", "~", "", " padded ", "a: b", "- a", "#", "'\"\\", "*a &b !c", "é 日本 🙂"),
    *("{{ .Release.Name }}", "<no value>", "$(FANFOLD_KAFKA) $$ $", "one\n---\nkind: Secret\n", "\t\r\u2028"),
]


def merged(first, *others):
    for other in others:
        first = first | {
            key: merged(first[key], value) if isinstance(first.get(key), dict) else value
            for key, value in other.items()
        }
    return first


def everything():
    return merged(*charts.documented_values())


@pytest.fixture(scope="module")
def plane(tmp_path_factory):
    with ControlPlane(tmp_path_factory.mktemp("plane")) as plane:
        plane.start().add_namespace("team")
        yield plane


@either_helm
def test_lint_passes(tmp_path, major):
    for values in ({}, REQUIRED, everything()):
        done = helm(tmp_path, "lint", "--strict", CHART, values=values, major=major)
        assert done.returncode == 0, done.stdout + done.stderr


@either_helm
def test_the_api_server_accepts_every_object_and_admits_every_pod_as_restricted(plane, tmp_path, major):
    def refusal(it):
        path = path_of(it["apiVersion"], it["kind"], "team")
        status, text, warnings = plane.ask("POST", f"{path}?dryRun=All&fieldValidation=Strict", it)
        return text if status >= 300 else warnings

    objects = rendered(tmp_path, everything(), major)
    assert {kind for kind, _ in objects} == {
        *("Job", "Deployment", "Service", "Ingress", "PodDisruptionBudget", "ScaledObject"),
        *("PodMonitor", "PrometheusRule", "ConfigMap"),
    }
    for it in [*objects.values(), *rendered(tmp_path, REQUIRED, major).values()]:
        assert not refusal(it)
        if template := it.get("spec", {}).get("template"):
            pod = merged(template, {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "pod"}})
            assert not refusal(pod)
    assert "runAsUser=0" in refusal(merged(pod, {"spec": {"securityContext": {"runAsUser": 0}}}))
    scaled = next(it for it in objects.values() if it["kind"] == "ScaledObject")
    assert "unknown field" in refusal(merged(scaled, {"spec": {"coolDownPeriod": 1}}))


def test_each_selector_finds_its_own_pods_and_each_pod_has_one_login(tmp_path):
    objects = rendered(tmp_path, everything())
    workloads = {name: it for (kind, name), it in objects.items() if kind in ("Job", "Deployment")}
    for (kind, name), it in objects.items():
        if selector := it.get("spec", {}).get("selector"):
            wanted = selector.get("matchLabels", selector).items()
            pods = {of: each["spec"]["template"]["metadata"]["labels"] for of, each in workloads.items()}
            assert [of for of, labels in pods.items() if wanted <= labels.items()] == [name]
        if kind == "ScaledObject":
            assert "replicas" not in workloads[it["spec"]["scaleTargetRef"]["name"]]["spec"]
            url = urlsplit(it["spec"]["triggers"][0]["metadata"]["url"])
            service = objects["Service", url.hostname.removesuffix(".team.svc")]
            assert (service["metadata"]["name"], service["spec"]["ports"][0]["port"]) == (
                "fanfold-orchestrator",
                url.port,
            )
    for name, it in workloads.items():
        [url] = [each["valueFrom"] for each in container_of(it)["env"] if "DATABASE" in each["name"]]
        role = {"fanfold-migrate": "owner", "fanfold-orchestrator": "orchestrator"}.get(name, "worker")
        assert url["secretKeyRef"]["key"] == f"{role}-url"


def test_the_rules_and_the_dashboard_arrive_whole(tmp_path):
    objects = rendered(tmp_path, everything())
    rules = objects["PrometheusRule", "fanfold-alerts"]["spec"]
    assert rules == yaml.safe_load((CHART / "alerts.yml").read_text())
    promtool("check", "rules", CHART / "alerts.yml")
    assert objects["ConfigMap", "fanfold-dashboard"]["data"]["fanfold.json"] == (CHART / "grafana.json").read_text()


@either_helm
def test_a_group_adds_to_the_shared_options_and_leaves_the_others_alone(tmp_path, major):
    gpu = {
        "image": "images.invalid/gpu:1",
        "env": {"SHARED": "", "OWN": "1"},
        "tolerations": [{"key": "gpu"}],
        "drainSeconds": 1_000_000,
        "replicas": 0,
        "disruptionBudget": False,
        "autoscaling": {"enabled": False},
    }
    given = {
        "pods": {"env": {"SHARED": "a"}, "tolerations": [{"key": "all"}]},
        "workerDefaults": {"autoscaling": {"enabled": True}},
        "workers": {"gpu": gpu, "rest": {}},
    }
    objects = rendered(tmp_path, merged(REQUIRED, given), major)

    def seen(name):
        it = objects["Deployment", name]
        env, pod = process_of(it, {"fanfold-database": {"worker-url": ""}})[1], it["spec"]["template"]["spec"]
        return (
            container_of(it)["image"][15:],
            (env["SHARED"], env.get("OWN")),
            [each["key"] for each in pod["tolerations"]],
            (env["FANFOLD_DRAIN_TIMEOUT"], pod["terminationGracePeriodSeconds"]),
            it["spec"].get("replicas"),
            [(kind, name) in objects for kind in ("PodDisruptionBudget", "ScaledObject")],
        )

    assert seen("fanfold-worker-gpu") == ("gpu:1", ("", "1"), ["all", "gpu"], ("1000000s", 1000030), 0, [False] * 2)
    assert seen("fanfold-worker-rest") == ("app:1", ("a", None), ["all"], ("30s", 60), None, [True] * 2)


@either_helm
def test_adding_older_workers_keeps_those_of_the_current_code(tmp_path, major):
    def groups(**workers):
        objects = rendered(tmp_path, merged(REQUIRED, {"workers": workers}), major)
        return {name.removeprefix("fanfold-worker-") for _, name in objects if "worker" in name}

    older = {"image": "images.invalid/app:0", "versions": ["3f9c2a71b0de"]}
    assert groups() == {"all"}
    assert groups(previous=older) == {"all", "previous"}
    assert groups(previous=older, main={}) == {"main", "previous"}


@either_helm
def test_default_requests_follow_the_processes_and_give_way_to_limits(tmp_path, major):
    workers = {"four": {"processes": 4}, "small": {"resources": {"limits": {"cpu": "100m"}}}}
    objects = rendered(tmp_path, merged(REQUIRED, {"workers": workers}), major)
    assert [container_of(objects["Deployment", f"fanfold-worker-{name}"])["resources"] for name in workers] == [
        {"requests": {"cpu": "1000m", "memory": "1024Mi"}},
        {"requests": {"memory": "256Mi"}, "limits": {"cpu": "100m"}},
    ]


def storing_in(place, volume=None):
    volumes = [{"name": "data", **(volume or {"persistentVolumeClaim": {"claimName": "data"}})}]
    mounts = [{"name": "data", "mountPath": "/data/"}]
    return {"pods": {"env": {"FANFOLD_STORAGE": place}, "volumes": volumes, "volumeMounts": mounts}}


@pytest.mark.parametrize("place", ["s3://bucket/files", "/data", "/data/files"])
def test_files_may_go_to_a_bucket_or_a_lasting_volume(tmp_path, place):
    worker = rendered(tmp_path, merged(REQUIRED, storing_in(place)))["Deployment", "fanfold-worker-all"]
    assert {"name": "FANFOLD_STORAGE", "value": place} in container_of(worker)["env"]


@either_helm
def test_values_stay_text(tmp_path, major):
    texts = {f"V{number}": text for number, text in enumerate(AWKWARD)}
    given = {"app": "my $(HOME): app.py", "owner": "".join(AWKWARD), "pods": {"env": texts, "podAnnotations": texts}}
    objects = rendered(tmp_path, merged(REQUIRED, given), major)
    assert objects.keys() == rendered(tmp_path, REQUIRED, major).keys()
    worker = objects["Deployment", "fanfold-worker-all"]
    command, env = process_of(worker, {"fanfold-database": {"worker-url": ""}})
    assert (command[2], env["FANFOLD_OWNER"]) == (given["app"], given["owner"])
    assert {name: env[name] for name in texts} == worker["spec"]["template"]["metadata"]["annotations"] == texts


@pytest.mark.parametrize(
    ("given", "said"),
    [
        ({"app": ""}, "Set `app`"),
        ({"pods": {"image": ""}}, "Set `pods.image`"),
        ({"kafka": "me:secret@kafka:9092"}, "/kafka"),
        ({"respondWithin": "soon"}, "/respondWithin"),
        ({"worker": {}}, "'worker' not allowed"),
        ({"workers": {"GPU": {}}}, "GPU"),
        ({"workers": {"a" * 50: {}}}, "more than 63 characters"),
        ({"workers": {"a": {"replica": 2}}}, "'replica' not allowed"),
        ({"workers": {"a": {"consumers": ["--help"]}}}, "/workers/a/consumers/0"),
        ({"workers": {"a": {"versions": [123456789012], "image": "a"}}}, "want string"),
        ({"workers": {"a": {"versions": ["3f9c2a71b0de"]}}}, "give it the `image`"),
        ({"workers": {"a": {"app": "other.py"}}}, "nothing would deploy"),
        ({"workers": {"a": {"autoscaling": {"enabled": True, "minReplicas": 9}}}}, "minReplicas is above"),
        ({"pods": {"env": {"FANFOLD_PARTITIONS": 16}}}, "want string"),
        ({"pods": {"env": {"FANFOLD_KAFKA_SASL_PASSWORD": "hunter2"}}}, "looks like a secret"),
        ({"pods": {"env": {"FANFOLD_SCHEMA_REGISTRY_BASIC_AUTH_USER_INFO": "me:hunter2"}}}, "looks like a secret"),
        ({"pods": {"env": {"PGPASSWORD": "hunter2"}}}, "looks like a secret"),
        ({"pods": {"env": {"STRIPE_SECRET_KEY": "hunter2"}}}, "looks like a secret"),
        ({"workerDefaults": {"env": {"FANFOLD_NAMESPACE": "team"}}}, "Set it under `pods.env`"),
        ({"workers": {"all": {"versions": ["3f9c2a71b0de"], "image": "a"}}}, "no group has the current code"),
        (storing_in("/tmp/files"), "would go with that pod"),
        (storing_in("/database"), "would go with that pod"),
        (storing_in("/data", {"emptyDir": {}}), "would go with that pod"),
        ({"pods": {"env": {"CRM": "postgresql://me:hunter2@db/crm"}}}, "looks like a secret"),
        ({"pods": {"env": {"FANFOLD_DRAIN_TIMEOUT": "1h"}}}, "The chart sets FANFOLD_DRAIN_TIMEOUT"),
        ({"pods": {"env": {"A": "1"}, "secretEnv": {"A": {"name": "a", "key": "a"}}}}, "in both"),
    ],
)
def test_a_wrong_value_is_refused(tmp_path, given, said):
    done = helm(tmp_path, "template", "fanfold", CHART, values=merged(REQUIRED, given))
    assert done.returncode and said in done.stderr and "hunter2" not in done.stderr, done.stderr


class Release:
    """It is installed by Helm itself. The test does a kubelet's part for the hook."""

    def __init__(self, plane, namespace, secrets, folder):
        self._plane, self._namespace, self._secrets, self._folder = plane, namespace, secrets, folder
        self._finished_jobs = set()
        plane.add_namespace(namespace)

    def objects(self, api_version, kind):
        items = self._plane.do("GET", path_of(api_version, kind, self._namespace))["items"]
        return {it["metadata"]["name"].removeprefix("fanfold-"): it for it in items}

    def image(self, workload):
        """A folder stands for the working directory of each image."""
        return self._folder / container_of(workload)["image"].partition(":")[2]

    def change(self, *arguments, values=None):
        """Returns what the hook printed."""
        before, options = self.objects("apps/v1", "Deployment"), ["--namespace", self._namespace]
        if values:
            (self._folder / "values.json").write_text(json.dumps(values))
            options += [CHART, "--values", self._folder / "values.json"]
        command = charts.helm_command(self._plane.folder, arguments[0], "fanfold", *arguments[1:], *options)
        with subprocess.Popen(**command) as process:
            try:
                until(lambda: self._new_job() or process.poll() is not None, 120)
                job = self._new_job()
                said = output(*process_of(job, self._secrets), cwd=self.image(job))
                assert self.objects("apps/v1", "Deployment") == before
                self._finish(job)
                assert process.wait(120) == 0
            finally:
                process.kill()
        return said

    def _new_job(self):
        job = self.objects("batch/v1", "Job").get("migrate")
        return job if job and job["metadata"]["uid"] not in self._finished_jobs else None

    def _finish(self, job):
        self._finished_jobs.add(job["metadata"]["uid"])
        conditions = [{"type": kind, "status": "True"} for kind in ("SuccessCriteriaMet", "Complete")]
        times = dict.fromkeys(("startTime", "completionTime"), job["metadata"]["creationTimestamp"])
        path = f"{path_of('batch/v1', 'Job', self._namespace)}/fanfold-migrate/status"
        self._plane.do("PATCH", path, {"status": {"succeeded": 1, "conditions": conditions, **times}})

    @contextlib.contextmanager
    def running(self, name):
        """One pod's process, on a port of its own. It must stop cleanly."""
        port, stored = free_port(), json.dumps(self.objects("apps/v1", "Deployment")[name])
        workload = json.loads(re.sub(r"(?<=[ \"])832[12](?=[,\"])", str(port), stored))
        command, env = process_of(workload, self._secrets)
        with serving(command, env, self._folder / f"{name}.log", cwd=self.image(workload)) as process:
            for probe in PROBES:
                until(lambda probe=probe: process.poll() is not None or passes(workload, probe, LOOPBACK), 180)
            assert process.poll() is None
            yield port
        assert not passes(workload, "readinessProbe", LOOPBACK)

    def wanted(self, port):
        """By group."""
        text = json.dumps(self.objects("keda.sh/v1alpha1", "ScaledObject")).replace(":8322/", f":{port}/")
        return {name[7:]: charts.wanted_replicas(it, LOOPBACK) for name, it in json.loads(text).items()}


def test_an_install_an_upgrade_that_keeps_older_workers_and_a_rollback(plane, cluster, servers, tmp_path):
    source = (charts.ROOT / "tests/kube/app.py").read_text()
    for tag, text in (("1", source), ("2", source.replace("host: str", "node: str").replace("host=", "node="))):
        (tmp_path / tag).mkdir()
        (tmp_path / tag / "app.py").write_text(text)
    cluster.sql(f"DROP SCHEMA {cluster.settings.namespace} CASCADE")
    urls = servers.database_url, servers.orchestrator_database_url, servers.worker_database_url
    secrets = {"fanfold-database": charts.database_secret(urls), "fanfold-console": {"token": "t" * 16}}
    secrets["kafka-login"] = servers.kafka_login()
    variables = {"FANFOLD_NAMESPACE": cluster.settings.namespace, "FANFOLD_PARTITIONS": "2"}
    given = {
        "kafka": servers.kafka,
        "listenAddress": LOOPBACK,
        "pods": {"env": variables, "envFromSecrets": ["kafka-login"]},
        "workerDefaults": {"autoscaling": {"enabled": True}},
        "workers": {"main": {}},
    }
    first, release, client = merged(REQUIRED, given), Release(plane, "live", secrets, tmp_path), cluster.client
    assert "Applied 0001" in release.change("install", values=first)
    [old] = client.versions("scans")

    with release.running("orchestrator") as port, release.running("console") as console:
        for domain in ("", ".live", ".live.svc", ".live.svc.cluster.local"):
            login = Request(f"http://{LOOPBACK}:{console}/login", None, {"Host": f"fanfold-console{domain}"})
            charts.DIRECT.open(login).close()
        assert release.wanted(port) == {"main": 0}
        client.trigger("scans", 3, run_id="older")
        until(lambda: release.wanted(port) == {"main": 1})

        kept = {"image": first["pods"]["image"], "versions": [old.version]}
        second = merged(first, {"pods": {"image": "images.invalid/app:2"}, "workers": {"old": kept}})
        assert "older" in release.change("upgrade", values=second)
        with release.running("worker-main"):
            client.trigger("scans", 2, run_id="newer")
            assert client.wait("newer", timeout=120).status == "succeeded"
            until(lambda: release.wanted(port) == {"main": 0, "old": 1})
        assert (
            process_of(release.objects("apps/v1", "Deployment")["worker-old"], secrets)[1]["FANFOLD_OLDER_VERSIONS"]
            == old.version
        )
        with release.running("worker-old"):
            assert client.wait("older", timeout=120).status == "succeeded"
        assert client.read_file(client.output("older", "report")) == app.expected_report(3)
        until(lambda: release.wanted(port) == {"main": 0, "old": 0})
        assert [it.state for it in client.versions("scans")] == ["current", "can be retired"]

        assert f"version {old.version} is now current" in release.change("rollback", "1")
        assert release.wanted(port) == {"main": 0}
