"""The local servers, each in a home of its own, so that the ones other tests use are never disturbed."""

import json
import logging
import os
import signal
import socket
import stat
import struct
import subprocess
import sys
import time
import uuid
from pathlib import Path

import psycopg
import pytest
from confluent_kafka import Consumer, KafkaError, Producer
from confluent_kafka.admin import AdminClient, NewTopic

from fanfold.local import LocalServers, programs
from fanfold_schemas.errors import FanfoldError

START = """
import json
from fanfold.local import LocalServers
print(json.dumps(LocalServers().start().env()))
"""


@pytest.fixture(scope="module")
def raced(tmp_path_factory):
    """A new home that two commands started at once, and what each printed."""
    closed = tmp_path_factory.mktemp("closed")
    closed.chmod(0o700)
    servers = LocalServers(closed / "my home, é")
    environment = {**os.environ, "FANFOLD_HOME": str(servers.home)}
    options = {"env": environment, "cwd": closed, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    commands = [subprocess.Popen([sys.executable, "-c", START], **options) for _ in range(2)]
    try:
        # This returns only if the servers have kept neither pipe.
        printed = [command.communicate() for command in commands]
        assert [command.returncode for command in commands] == [0, 0], printed
        yield servers, printed
    finally:
        servers.stop()


@pytest.fixture
def servers(raced):
    raced[0].start()
    return raced[0]


@pytest.fixture
def postgres(tmp_path):
    server = LocalServers(tmp_path).postgres
    server.start()
    yield server
    server.stop()


def port_of(address):
    return int(address.rpartition(":")[2])


def kill(server):
    os.kill(server.pid(), signal.SIGKILL)
    while server.running():
        time.sleep(0.01)


def kafka_login(servers):
    return {"bootstrap.servers": servers.kafka.address(), **servers.kafka.login()}


def write_record(servers):
    topic = uuid.uuid4().hex
    admin = AdminClient(kafka_login(servers))
    admin.create_topics([NewTopic(topic, 1)])[topic].result()
    producer = Producer(kafka_login(servers))
    producer.produce(topic, b"kept")
    assert producer.flush(30) == 0
    return topic


def read_record(servers, topic, protocol):
    settings = {"group.id": uuid.uuid4().hex, "group.protocol": protocol, "auto.offset.reset": "earliest"}
    with Consumer({**kafka_login(servers), **settings}) as consumer:
        consumer.subscribe([topic])
        return consumer.poll(30).value()


def listening_hosts(pid):
    """The addresses that a process listens on, as Linux's socket tables write them."""
    sockets = {os.path.realpath(link).rpartition("/")[2] for link in Path(f"/proc/{pid}/fd").iterdir()}
    rows = [line.split() for table in Path("/proc/net").glob("tcp*") for line in table.read_text().splitlines()[1:]]
    return [row[1].partition(":")[0] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in sockets]


def test_two_commands_at_once_start_one_pair_that_outlives_them(raced, servers):
    _, printed = raced
    assert [json.loads(stdout) for stdout, _ in printed] == [servers.endpoints().env()] * 2
    notices = "".join(stderr for _, stderr in printed)
    assert (notices.count("Starting local Kafka"), notices.count("Starting local Postgres")) == (1, 1)


def test_the_first_producer_is_not_turned_away(servers, caplog):
    servers.kafka.stop()
    servers.start()
    producer = Producer({**kafka_login(servers), "enable.idempotence": True, "logger": logging.getLogger()})
    producer.produce(write_record(servers), b"first")
    assert (producer.flush(30), caplog.messages) == (0, [])


def test_start_is_silent_and_changes_nothing_when_the_servers_are_up(servers):
    before, notices = json.dumps(servers.status()), []
    LocalServers(servers.home).start(notices.append)
    assert notices == []
    assert servers.status() == json.loads(before)


@pytest.mark.parametrize("end", [lambda server: server.stop(), kill], ids=["stop", "kill"])
@pytest.mark.slow
def test_data_and_addresses_survive(servers, end):
    endpoints = servers.endpoints()
    topic = write_record(servers)
    with psycopg.connect(endpoints.database_url) as connection:
        connection.execute(f"CREATE TABLE t{topic} AS SELECT 'kept' AS value")

    end(servers.kafka)
    assert servers.status()["kafka"] == {"running": False, "pid": None, "address": None}
    assert servers.postgres.running()
    assert servers.endpoints() is None
    end(servers.postgres)

    assert servers.start() == endpoints
    for protocol in ("classic", "consumer"):
        assert read_record(servers, topic, protocol) == b"kept"
    with psycopg.connect(endpoints.database_url) as connection:
        assert connection.execute(f"SELECT value FROM t{topic}").fetchall() == [("kept",)]


def test_the_servers_listen_on_loopback_only(servers):
    if sys.platform == "linux":
        loopback = "0100007F"
        assert listening_hosts(servers.kafka.pid()) == [loopback] * 2
        assert listening_hosts(servers.postgres.pid()) == [loopback]
    with psycopg.connect(servers.endpoints().database_url) as connection:
        assert connection.execute("SHOW listen_addresses").fetchone() == ("127.0.0.1",)
        assert connection.execute("SHOW unix_socket_directories").fetchone() == ("",)


@pytest.mark.parametrize("role", ["fanfold", "fanfold_orchestrator", "fanfold_worker"])
def test_postgres_requires_a_password(servers, role):
    with pytest.raises(psycopg.OperationalError, match="no password supplied"):
        psycopg.connect(f"postgresql://{role}@{servers.postgres.address()}/fanfold")
    with pytest.raises(psycopg.OperationalError, match="password authentication failed"):
        psycopg.connect(f"postgresql://{role}:wrong@{servers.postgres.address()}/fanfold")


@pytest.mark.parametrize("listener", ["client", "controller"])
def test_kafka_answers_nobody_who_has_not_logged_in(servers, listener):
    def error_of(*requests):
        """None if the broker hangs up."""
        with socket.create_connection(("127.0.0.1", port_of(servers.kafka.address(listener))), 30) as link:
            for request in requests:
                link.sendall(len(request).to_bytes(4) + request)
                answer = link.recv(int.from_bytes(link.recv(4, socket.MSG_WAITALL)), socket.MSG_WAITALL)
            return int.from_bytes(answer[4:6]) if answer else None

    def logging_in(password):
        token = f"\0fanfold\0{password}".encode()
        handshake = struct.pack(">hhihh", 17, 1, 0, -1, 5) + b"PLAIN"
        return handshake, struct.pack(">hhihi", 36, 0, 1, -1, len(token)) + token

    describe_configs = struct.pack(">hhihib", 32, 1, 2, -1, 0, 0)
    assert error_of(describe_configs) is None
    assert error_of(*logging_in("wrong")) == KafkaError.SASL_AUTHENTICATION_FAILED
    assert error_of(*logging_in(servers.kafka.login()["sasl.password"]), describe_configs) == 0


@pytest.mark.parametrize("service", ["orchestrator", "worker"])
def test_the_service_roles_can_only_log_in(servers, service):
    url = servers.endpoints().env()[f"FANFOLD_{service.upper()}_DATABASE_URL"]
    with psycopg.connect(url, autocommit=True) as connection:
        roles = connection.execute("SELECT rolname FROM pg_roles WHERE pg_has_role(oid, 'MEMBER')").fetchall()
        assert roles == [(f"fanfold_{service}",)]
        for statement in ("CREATE SCHEMA mine", "CREATE ROLE mine", "CREATE DATABASE mine"):
            with pytest.raises(psycopg.errors.InsufficientPrivilege):
                connection.execute(statement)


def test_passwords_stay_private_and_no_folder_is_opened_up(servers):
    of_postgres = psycopg.conninfo.conninfo_to_dict(servers.endpoints().database_url)["password"]
    files = [path for path in servers.home.glob("*/*") if path.is_file()]
    for password, count in ((of_postgres, 1), (servers.kafka.login()["sasl.password"], 3)):
        holders = [path for path in files if password.encode() in path.read_bytes()]
        assert [stat.S_IMODE(path.stat().st_mode) for path in holders] == [0o600] * count
        assert password not in repr(servers.endpoints()) + json.dumps(servers.status())
    for folder in (servers.home.parent, servers.kafka.folder, servers.postgres.folder):
        assert stat.S_IMODE(folder.stat().st_mode) == 0o700


def test_kafka_creates_no_topic_unasked_and_its_tools_run(servers):
    login = "--bootstrap-server", servers.kafka.address(), "--command-config", str(servers.kafka.client_properties)
    topic = write_record(servers)
    producer = Producer(kafka_login(servers))
    assert producer.list_topics("unasked", timeout=30).topics["unasked"].error
    command = servers.kafka.tool("org.apache.kafka.tools.TopicCommand", *login, "--list")
    topics = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()
    assert topic in topics
    assert "unasked" not in topics


def test_stale_pid_files_neither_harm_a_bystander_nor_block_a_start(postgres):
    dead = str(postgres.pid())
    kill(postgres)
    # Under the account of the server, where Postgres would take it for a live server.
    account = {"user": "nobody"} if os.geteuid() == 0 else {}
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, start_new_session=True, **account) as bystander:
        for file in (postgres.folder / "server.pid", postgres.folder / "data/postmaster.pid"):
            file.write_text(file.read_text().replace(dead, str(bystander.pid), 1))
        postgres.stop()
        postgres.start()
        assert postgres.pid() not in (None, bystander.pid)
    assert bystander.returncode == 0


def test_a_server_whose_port_was_taken_moves_and_says_so(postgres):
    port, notices = port_of(postgres.address()), []
    postgres.stop()
    with socket.create_server(("127.0.0.1", port)):
        postgres.start(notices.append)
    assert f"Another program has port {port}" in notices[0]
    with psycopg.connect(postgres.url("fanfold")) as connection:
        assert connection.info.port != port


def test_a_server_that_cannot_start_shows_its_log(postgres):
    postgres.stop()
    (postgres.folder / "data/postgresql.auto.conf").write_text("no_such_setting = 1\n")
    with pytest.raises(FanfoldError, match=r"(?s)server\.log.*no_such_setting"):
        postgres.start()
    assert not postgres.running()


def test_an_unusable_home_names_the_remedy(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(FanfoldError, match="set FANFOLD_HOME"):
        LocalServers(tmp_path / "file").start()


def test_looking_at_an_unused_home_creates_nothing(tmp_path):
    servers = LocalServers(tmp_path / "unused")
    servers.stop()
    assert servers.endpoints() is None
    assert not servers.status()["postgres"]["running"]
    assert list(tmp_path.iterdir()) == []


def test_a_failed_download_is_explained_and_tried_again(tmp_path, monkeypatch):
    java = programs.java(print)
    maven = tmp_path / "mvn"
    maven.write_text("#!/bin/sh\necho the mirror is down; exit 1\n")
    maven.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(programs, "cache", lambda: tmp_path / "cache")
    for _ in range(2):
        with pytest.raises(FanfoldError, match=r"(?s)Check the network.*the mirror is down"):
            programs.kafka_jars(java, print)


@pytest.mark.slow
def test_a_start_after_a_killed_start_succeeds(tmp_path):
    servers = LocalServers(tmp_path)
    with subprocess.Popen([sys.executable, "-c", START], env={**os.environ, "FANFOLD_HOME": str(tmp_path)}) as first:
        # Kafka's pid file appears as its storage tool is launched, and the tool outlives the command.
        while first.poll() is None and not (servers.kafka.folder / "server.pid").exists():
            time.sleep(0.05)
        first.kill()
    try:
        endpoints = servers.start()
        assert read_record(servers, write_record(servers), "classic") == b"kept"
        with psycopg.connect(endpoints.worker_database_url) as connection:
            assert connection.info.dbname == "fanfold"
    finally:
        servers.stop()
