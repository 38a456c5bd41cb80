"""SASL, TLS, ACLs, topics made in advance, a plain owner and PgBouncer, all at once. Run: make test-deployment"""

import contextlib
import json
from pathlib import Path

import psycopg
import pytest
from confluent_kafka.admin import NewTopic
from harness import until
from model_server import ModelServer, Reply

from deployment.processes import FANFOLD, finished, output, refusal, serving
from deployment.secured import PgBouncer, SecuredServers, make_certificate
from fanfold import Client
from fanfold_foundation.settings import load_settings

APP = str(Path(__file__).with_name("app.py"))


@pytest.fixture(scope="module")
def secured(tmp_path_factory):
    with SecuredServers(tmp_path_factory.mktemp("secured")) as servers:
        servers.start()
        yield servers


@pytest.fixture(scope="module")
def deployed(secured):
    env = secured.env("migrate")
    assert "made in advance" in refusal([*FANFOLD, "migrate"], env)

    first, *_ = output([*FANFOLD, "topics", APP], env).splitlines()
    tool = "org.apache.kafka.tools.TopicCommand", "--bootstrap-server", secured.kafka.address("admin"), "--create"
    output(secured.kafka.tool(*tool, *first.split()), {})
    _, *needed = json.loads(output([*FANFOLD, "topics", APP, "--json"], env))
    topics = [NewTopic(one["name"], one["partitions"], one["replication"], config=one["config"]) for one in needed]
    for created in secured.admin.create_topics(topics).values():
        created.result()

    output([*FANFOLD, "migrate", APP], env)
    with psycopg.connect(secured.url("owner")) as owner:
        assert owner.execute("SELECT rolsuper OR rolcreaterole FROM pg_roles WHERE rolname = user").fetchone() == (
            False,
        )
        owner.execute("CREATE TABLE public.answers (text text); GRANT INSERT ON public.answers TO fanfold_worker")
    return secured


def test_a_workflow_runs_with_only_the_documented_rights(deployed, tmp_path, monkeypatch):
    denied_before, said = len(deployed.denials()), []

    def operate(*arguments):
        said.append(output([*FANFOLD, *arguments], deployed.env("operator")))
        return said[-1]

    def sql(query):
        with psycopg.connect(deployed.url("owner")) as owner:
            cursor = owner.execute(query)
            return [row[0] for row in cursor] if cursor.description else None

    for name, value in deployed.env("client").items():
        monkeypatch.setenv(name, value)
    with contextlib.ExitStack() as stack:
        model = stack.enter_context(ModelServer(lambda request: Reply(f"answer {request.prompt}")))
        for service, *arguments in (["orchestrator"], ["worker", APP]):
            env = deployed.env(service) | {"MODEL_URL": model.url}
            stack.enter_context(serving([*FANFOLD, service, *arguments], env, tmp_path / f"{service}.log"))
        client = stack.enter_context(Client(load_settings()))

        answers = [f"answer {number}" for number in range(40)]
        run = client.trigger("orders", [-1, *range(40)])
        view = client.wait(run, until=["succeeded", "failed", "blocked"], timeout=120)
        assert view.status == "succeeded", view.reason
        assert client.output(run, "report") == "".join(answer * 5000 for answer in answers)
        assert sorted(sql("SELECT text FROM public.answers")) == sorted(answers)

        (letter,) = client.letters()
        assert letter.reason == "rejected"
        client.discard([letter.id])
        assert client.wait(run, generation=client.rerun(run, start="ask"), timeout=120).status == "succeeded"
        operate("replay", "orders.persist", "--to", "earliest")
        until(lambda: sql("SELECT sum(repeats) FROM fanfold.node_stats WHERE minute = 0 AND node = 'persist'")[0] >= 40)
        assert (len(model.requests), len(sql("SELECT text FROM public.answers"))) == (40, 40)

        sql("UPDATE fanfold.schedules SET settled_until = settled_until - 60, due_at = NULL")
        until(lambda: client.runs(workflow="nightly", status="succeeded"))
        operate("stats")
        said.append(finished([*FANFOLD, "doctor"], deployed.env("operator")).stdout)
        assert "topics" in said[-1] and "cannot be read" not in said[-1]

    assert deployed.denials()[denied_before:] == []
    logs = "".join(path.read_text() for path in tmp_path.glob("*.log"))
    assert '"level": "error"' not in logs and "Waiting for Postgres" not in logs
    assert [user for user, password in deployed.passwords.items() if password in logs + "".join(said)] == []


def test_the_rights_are_enforced(deployed):
    as_migrator = deployed.env("migrate") | {"FANFOLD_DATABASE_URL": deployed.url("orchestrator")}
    assert "refused" in refusal([*FANFOLD, "orchestrator"], as_migrator)
    assert deployed.denials()
    with psycopg.connect(deployed.url("worker")) as worker, pytest.raises(psycopg.errors.InsufficientPrivilege):
        worker.execute("DELETE FROM fanfold.runs")
    with pytest.raises(psycopg.OperationalError, match="no encryption"):
        psycopg.connect(deployed.url("worker", deployed.postgres), sslmode="disable")


@pytest.mark.parametrize("service", [["orchestrator"], ["worker", APP]], ids=lambda service: service[0])
def test_a_refused_login_or_certificate_stops_a_service_and_quotes_no_secret(deployed, service, tmp_path):
    env, stranger = deployed.env(service[0]), str(make_certificate(tmp_path))
    url = env["FANFOLD_DATABASE_URL"]
    for change, words in [
        ({"FANFOLD_KAFKA_SASL_PASSWORD": "hunter2"}, "Invalid username or password"),
        ({"FANFOLD_KAFKA_SASL_MECHANISM": "SCRAM-SHA-512"}, "FANFOLD_KAFKA_SASL_MECHANISM"),
        ({"FANFOLD_KAFKA_SSL_CA_LOCATION": stranger}, "certificate verify failed"),
        ({"FANFOLD_KAFKA_SECURITY_PROTOCOL": "SASL_PLAINTEXT"}, "FANFOLD_KAFKA_SECURITY_PROTOCOL"),
        ({"FANFOLD_DATABASE_URL": url.replace(str(deployed.certificate), stranger)}, "certificate verify failed"),
        ({"FANFOLD_DATABASE_URL": url.replace("@", "hunter2@")}, "authentication failed"),
    ]:
        assert words in refusal([*FANFOLD, *service], env | change, ["hunter2", *deployed.passwords.values()])


def test_an_owner_becomes_a_worker_or_refuses_to_start(deployed, tmp_path):
    def as_owner(server):
        return deployed.env("worker") | {"FANFOLD_DATABASE_URL": deployed.url("owner", server)}

    output([*FANFOLD, "runs", "list"], as_owner(deployed.postgres))
    careless = PgBouncer(tmp_path, deployed, "ignore_startup_parameters = options\n")
    deployed.callback(careless.stop)
    careless.start()
    for pooler in (deployed.pooler, careless):
        assert "a login of fanfold_worker" in refusal([*FANFOLD, "worker", APP], as_owner(pooler))
