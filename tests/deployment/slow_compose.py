"""What the containers would run, as plain processes. No image is built. Run: make test-deployment"""

import contextlib
import json
import re
import shutil
import sys
from urllib.parse import urlsplit

import psycopg
import pytest
from harness import until

from deployment import programs
from deployment.processes import finished, output, serving
from deployment.secured import ROOT
from fanfold.local import LocalServers
from fanfold.local.programs import postgres as postgres_programs
from fanfold.local.system import LOOPBACK, free_port


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    shutil.copy(ROOT / "docker-compose.yml", folder)
    shutil.copytree(ROOT / "deploy", folder / "deploy")
    return folder


@pytest.fixture(scope="module")
def services(project):
    config, env = [programs.compose(), "config", "--format", "json"], {"DOCKER_HOST": f"unix://{project}/no-engine"}
    assert "run deploy/make-env" in finished(config, env, cwd=project).stderr
    output([project / "deploy/make-env"], {})
    return json.loads(output(config, env, cwd=project))["services"]


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    """A folder that stands for the image's root, filled by the Dockerfile's first stage and its copy of the app."""
    root, context = tmp_path_factory.mktemp("image"), tmp_path_factory.mktemp("context")
    for name in re.findall(r"^!(.+)", (ROOT / ".dockerignore").read_text(), re.MULTILINE):
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, context / name)
    dockerfile = re.sub(r"(?<=[ '=])/(?=opt/|source|app)", f"{root}/", (ROOT / "Dockerfile").read_text())
    for source, target in re.findall(r"^COPY (?:--chown=\S+ )?([^-]\S*) (\S+)$", dockerfile, re.MULTILINE):
        shutil.copytree(context / source, target)
    for step in re.findall(r"^RUN (.+)", dockerfile.split("\nFROM ")[0], re.MULTILINE):
        output(["sh", "-c", re.sub(r"^python ", f"{sys.executable} ", step)], {})
    shutil.rmtree(root / "source")
    return root


@pytest.fixture(scope="module")
def local(services, project, tmp_path_factory):
    """Servers whose roles are made as the Postgres container makes them."""
    servers = LocalServers(tmp_path_factory.mktemp("home"))
    try:
        url, given = servers.start().database_url, services["postgres"]["environment"]
        with psycopg.connect(url, autocommit=True) as connection:
            connection.execute("DROP ROLE fanfold_orchestrator, fanfold_worker")
            psql, script = postgres_programs(None, print) / "psql", project / "deploy/create-roles.sql"
            output([psql, "--no-psqlrc", "--set=ON_ERROR_STOP=1", "--file", script, url], given)
            connection.execute(f"ALTER ROLE {given['POSTGRES_USER']} PASSWORD '{given['POSTGRES_PASSWORD']}'")
        yield servers
    finally:
        servers.stop()


def test_ports_are_private_and_each_service_has_one_login(services):
    assert {port["host_ip"] for service in services.values() for port in service.get("ports", ())} == {LOOPBACK}
    logins = {
        name: [urlsplit(value).username for key, value in service["environment"].items() if "DATABASE_URL" in key]
        for name, service in services.items()
        if "build" in service
    }
    assert logins == {
        "migrate": ["fanfold"],
        "orchestrator": ["fanfold_orchestrator"],
        "worker": ["fanfold_worker"],
        "console": ["fanfold_worker"],
    }


def test_the_image_has_what_registries_and_tables_need(image):
    modules = "confluent_kafka.schema_registry.avro, confluent_kafka.schema_registry.json_schema, pyarrow.parquet"
    imported = finished([image / "opt/fanfold/bin/python", "-c", f"import {modules}"], {})
    assert imported.returncode == 0, imported.stderr


def test_each_service_runs_with_its_command_and_environment(services, image, local, tmp_path):
    def placed(name):
        """The service, with its addresses changed to ones on this machine's loopback."""
        text = json.dumps(services[name]).replace("kafka:19092", local.kafka.address())
        text = text.replace("@postgres/", f"@{local.postgres.address()}/").replace("0.0.0.0", LOOPBACK)
        port = str(free_port())
        service = json.loads(re.sub(r"\b832[12]\b", port, text))
        path = f"{image}/opt/fanfold/bin:/usr/bin:/bin"
        login = local.endpoints().kafka_login()
        env = service["environment"] | login | {"PATH": path}
        return ["fanfold", *service["command"]], env, service.get("healthcheck")

    cwd = image / "app"
    output(*placed("migrate")[:2], cwd=cwd)
    with contextlib.ExitStack() as stack:
        for name in ("orchestrator", "worker", "console"):
            command, env, health = placed(name)
            process = stack.enter_context(serving(command, env, tmp_path / f"{name}.log", cwd=cwd))
            check = health["test"][1:]
            until(lambda env=env, check=check, it=process: it.poll() or not finished(check, env).returncode, 120)
            assert process.poll() is None

        env = placed("worker")[1]
        job = json.dumps({"path": "examples/tickets.csv", "out": str(tmp_path)})
        run = output(["fanfold", "trigger", "triage", "--input", job], env).strip()
        listed = ["fanfold", "runs", "list", "--status", "succeeded"]
        until(lambda: run in output(listed, env), 300)
        assert json.loads(output(["fanfold", "runs", "output", run], env))["report"]["tickets"] == 24

    with psycopg.connect(env["FANFOLD_DATABASE_URL"], autocommit=True) as worker:
        for table in ("runs", "generations", "visits", "items", "attempts", "letters", "commands", "outbox"):
            for write in ("INSERT INTO {} DEFAULT VALUES", "DELETE FROM {}", "TRUNCATE {}"):
                with pytest.raises(psycopg.errors.InsufficientPrivilege):
                    worker.execute(write.format(f"fanfold.{table}"))
        for statement in ("UPDATE fanfold.runs SET status = 'failed'", "SET ROLE fanfold_orchestrator"):
            with pytest.raises(psycopg.errors.InsufficientPrivilege):
                worker.execute(statement)
