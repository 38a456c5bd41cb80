"""SCRAM, OAUTHBEARER and client certificates, against a real broker. Run: make test-logins"""

import contextlib
import dataclasses
import multiprocessing
import time
from pathlib import Path

import pytest
from harness import Cluster, namespace_on, until

from deployment import tokens
from deployment.logins import LOGINS, ManagedKafka
from deployment.processes import FANFOLD, output, refusal, serving
from deployment.secured import make_certificate
from fanfold_foundation.settings import load_settings
from fanfold_schemas.errors import FanfoldError
from fanfold_topics.admin import Admin, Topic
from fanfold_topics.doorbell import Doorbell
from fanfold_topics.producer import Producer
from fanfold_topics.reader import Reader
from fanfold_topics.records import Record
from fanfold_topics.relief_reader import ReliefReader

APP = str(Path(__file__).with_name("login_app.py"))


@pytest.fixture(scope="module")
def broker(tmp_path_factory):
    broker = ManagedKafka(tmp_path_factory.mktemp("managed"))
    try:
        broker.start()
        broker.add_scram_user()
        yield broker
    finally:
        broker.stop()


@pytest.fixture
def cluster(servers, broker, tmp_path):
    """The test itself uses the port that has no login."""
    endpoints = dataclasses.replace(servers, kafka=broker.address(), librdkafka={})
    with namespace_on(endpoints, worker_timeout=20) as settings, Cluster(settings, tmp_path) as cluster:
        yield cluster


@contextlib.contextmanager
def services(cluster, env):
    output([*FANFOLD, "migrate", APP], env)
    with (
        serving([*FANFOLD, "orchestrator"], env, cluster.folder / "orchestrator.log"),
        serving([*FANFOLD, "worker", APP], env, cluster.folder / "worker.log"),
    ):
        yield


def echo_of(cluster, word):
    until(lambda: cluster.sql("SELECT 1 FROM ns.runs WHERE id = %s", f"echo-{word}"), 180)
    cluster.client.wait(f"echo-{word}", timeout=120)
    return cluster.client.output(f"echo-{word}", "repeat")


def logs_of(cluster):
    return "".join(path.read_text() for path in cluster.folder.glob("*.log"))


def outlive_tokens(folder):
    expiry = max(each["expiry"] for each in tokens.issued(folder))
    until(lambda: time.time() > expiry + 1)


@pytest.mark.parametrize("login", [login for login in LOGINS if login != "OAUTHBEARER"])
def test_services_and_commands_log_in(cluster, broker, login):
    env = cluster.settings.environment() | broker.env(login, cluster.folder)
    with services(cluster, env):
        output([*FANFOLD, "trigger", "relay", "--input", '"one"'], env)
        assert echo_of(cluster, "one") == "oneone"
        said = output([*FANFOLD, "doctor"], env)
    assert broker.password not in said + logs_of(cluster)


def test_services_outlive_their_tokens_and_an_outage_of_the_callback(cluster, broker):
    folder = cluster.folder
    env = cluster.settings.environment() | broker.env("OAUTHBEARER", folder)
    with services(cluster, env):
        output([*FANFOLD, "trigger", "relay", "--input", '"one"', "--id", "one"], env)
        assert echo_of(cluster, "one") == "oneone"
        assert cluster.client.output("one", "say") in {each["pid"] for each in tokens.issued(folder)}

        outlive_tokens(folder)
        cluster.client.trigger("relay", "two")
        assert echo_of(cluster, "two") == "twotwo"

        (folder / "down").touch()
        outlive_tokens(folder)
        assert "The token service is down" in refusal([*FANFOLD, "doctor"], env)
        cluster.client.trigger("relay", "three", run_id="three")
        until(lambda: all("invalid_token" in path.read_text() for path in folder.glob("*.log")))
        assert not cluster.sql("SELECT 1 FROM ns.runs WHERE id = 'three'")
        (folder / "down").unlink()
        assert echo_of(cluster, "three") == "threethree"
        assert cluster.client.letters() == []
    logs = logs_of(cluster)
    assert "The token service is down" in logs and "Traceback" not in logs
    assert [each for each in tokens.issued(folder) if each["token"] in logs] == []


def test_every_kind_of_client_and_a_fork_renew_the_token(cluster, broker, monkeypatch):
    for name, value in (cluster.settings.environment() | broker.env("OAUTHBEARER", cluster.folder)).items():
        monkeypatch.setenv(name, value)
    settings, topic, group = load_settings(), f"{cluster.settings.namespace}.t", f"{cluster.settings.namespace}.g"
    admin, producer, place = Admin(settings, 30), Producer(settings), (topic, 0)
    admin.provision([Topic(topic, 1, None)])
    admin.move(f"{group}.relief", {place: 0})
    reader, bell = Reader(settings, group, [topic]), Doorbell(settings, group)
    relief = ReliefReader(settings, f"{group}.relief", [place])
    bell.watch({topic: {0: 0}})
    relief.stand_by()

    def send(sender):
        return sender.deliver([Record(topic, None, b"1", [])], timeout=60)

    with contextlib.closing(reader), contextlib.closing(bell), contextlib.closing(relief):
        for offset in range(2):
            assert send(producer) == [offset]
            assert admin.end_offsets([place]) == {place: offset + 1}
            assert [each.offset() for each in until(lambda: reader.read(9, 0.1))] == [offset]
            assert [each.offset() for each in until(lambda: relief.read(9))] == [offset]
            assert until(lambda: bell.rings(0.1)) == {topic: {0: offset}}
            assert sum(map(len, admin.records(group, {place: 0}, {place: offset + 1}))) == offset + 1
            reader.commit()
            until(lambda: admin.committed(group, [place]) == {place: offset + 1})  # noqa: B023
            assert admin.member_count(group) == 1
            if offset == 0:
                outlive_tokens(cluster.folder)  # with no client polled

        def in_child():
            own = Producer(settings)
            send(own)
            outlive_tokens(cluster.folder)
            send(own)

        child = multiprocessing.get_context("fork").Process(target=in_child)
        child.start()
        child.join()
        assert (child.exitcode, admin.end_offsets([place])) == (0, {place: 4})
        assert child.pid in {each["pid"] for each in tokens.issued(cluster.folder)}


def test_a_refused_login_stops_a_service_with_its_cause(cluster, broker, tmp_path):
    stranger = make_certificate(tmp_path / "stranger")
    files = {"SSL_CERTIFICATE_LOCATION": stranger, "SSL_KEY_LOCATION": stranger.with_suffix(".key")}
    for login, change, words in [
        ("SCRAM-SHA-512", {"SASL_PASSWORD": "hunter2"}, "invalid credentials"),
        ("OAUTHBEARER", {"OAUTH_CB": "deployment.tokens:stale"}, "invalid_token"),
        ("OAUTHBEARER", {"OAUTH_CB": "nowhere:issue"}, "No module named 'nowhere'"),
        ("certificate", files, "_SSL_CERTIFICATE_LOCATION"),
    ]:
        env = cluster.settings.environment() | broker.env(login, tmp_path)
        env |= {f"FANFOLD_KAFKA_{name}": str(value) for name, value in change.items()}
        assert words in refusal([*FANFOLD, "orchestrator"], env, ["hunter2", broker.password])


def test_topics_are_made_where_min_insync_replicas_cannot_be_set(cluster, caplog):
    topic = f"{cluster.settings.namespace}.new"
    assert cluster.admin.provision([Topic(topic, 3, 60)]) == {topic: 3}
    assert "refused to set min.insync.replicas" in caplog.text
    with pytest.raises(FanfoldError, match="That name is not allowed"):
        cluster.admin.provision([Topic("forbidden", 1, 60)])
