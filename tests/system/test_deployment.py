"""Wrong settings stop a service with the remedy, and quote no secret. Secured servers are in tests/deployment."""

import re
import socket
import traceback
from pathlib import Path

import pytest
from deployment.processes import FANFOLD, refusal

from fanfold_foundation.postgres import Database
from fanfold_foundation.settings import load_settings
from fanfold_schemas.errors import FanfoldError
from fanfold_topics.config import require_login

ROOT = Path(__file__).parents[2]
SERVICES = ["orchestrator"], ["worker", str(ROOT / "tests/apps/squares.py")], ["console", "--port", "0"]


@pytest.fixture
def nowhere():
    """An address of ours at which nothing listens."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{held.getsockname()[1]}"


@pytest.mark.parametrize(
    ("variable", "value", "words"),
    [
        ("DATABASE_URL", "postgresql://fanfold:hunter2@{postgres}/fanfold", "password authentication failed"),
        ("DATABASE_URL", "postgresql://fanfold:hunter2@{nowhere}/fanfold", "Check FANFOLD_DATABASE_URL"),
        ("DATABASE_URL", "postgresql://fanfold:x@hunter2@{postgres}/fanfold", "%40"),
        ("DATABASE_URL", "postgresql://127.0.0.1:hunter2/x@{postgres}/fanfold", "%2F"),
        ("DATABASE_URL", "postgresql://fanfold:%hunter2@{postgres}/fanfold", "%25"),
        ("DATABASE_URL", "postgresql://fanfold:%ffhunter2@{postgres}/fanfold", "not a Postgres URL"),
        ("DATABASE_URL", "postgresql+psycopg://fanfold:hunter2@{postgres}/fanfold", "not a Postgres URL"),
        ("DATABASE_URL", "postgresql://fanfold:hunter2@{postgres}/fanfold?sslmode=yes", "sslmode"),
        ("DATABASE_URL", "postgresql://fanfold:hunter2@{postgres}/fanfold?connect_timeout=soon", "connect_timeout"),
        ("WORKER_DATABASE_URL", "hunter2", "FANFOLD_WORKER_DATABASE_URL is not a Postgres URL"),
        ("KAFKA", "SASL_SSL://me:hunter2@{nowhere}", "FANFOLD_KAFKA_SASL_PASSWORD"),
        ("KAFKA", "{nowhere}", "Connection refused"),
        ("KAFKA_SASL_PASWORD", "hunter2", "sasl.pasword"),
        ("KAFKA_SECURITY_PROTOCOL", "hunter2", "security.protocol"),
        ("KAFKA_DEBUG", "hunter2", "debug"),
        ("KAFKA_SASL_JAAS_CONFIG", 'required password="hunter2";', "JAAS"),
        ("KAFKA_SSL_KEY_PEM", "hunter2", "ssl.key.pem"),
        ("LIBRDKAFKA", "sasl.password=hunter2", "FANFOLD_KAFKA_*"),
        ("DATABSE_URL", "hunter2", "Did you mean FANFOLD_DATABASE_URL?"),
        ("NAMESPACE", "My-Team", "small letters"),
        ("NAMESPACE", "pg_team", "pg_"),
        ("PARTITIONS", "0", "FANFOLD_PARTITIONS"),
        ("HEALTH_PORT", "80000", "FANFOLD_HEALTH_PORT"),
        ("RESPOND_WITHIN", "soon", "such as"),
    ],
)
def test_a_wrong_setting_is_named_and_no_secret_is(servers, nowhere, monkeypatch, caplog, variable, value, words):
    postgres = re.search("@(.*)/", servers.database_url)[1]
    given = {"KAFKA": servers.kafka, "DATABASE_URL": servers.database_url}
    given |= {name.removeprefix("FANFOLD_"): text for name, text in servers.kafka_login().items()}
    if variable == "KAFKA_SSL_KEY_PEM":
        given["KAFKA_SECURITY_PROTOCOL"] = "SSL"
    monkeypatch.delenv("FANFOLD_WORKER_DATABASE_URL", raising=False)
    for name, text in (given | {variable: value.format(postgres=postgres, nowhere=nowhere)}).items():
        monkeypatch.setenv(f"FANFOLD_{name}", text)
    with pytest.raises(FanfoldError, match=re.escape(words)) as raised:
        settings = load_settings()
        assert "hunter2" not in repr(settings)
        Database(settings, "worker").close()
        require_login(settings, 1)
    assert "hunter2" not in "".join(traceback.format_exception(raised.value)) + caplog.text


@pytest.mark.slow
def test_a_service_stops_on_a_newer_database_or_a_wrong_password(cluster):
    given = cluster.settings.environment()
    cluster.sql("INSERT INTO ns.migrations (name) VALUES ('9999_future')")
    for service in SERVICES:
        assert "Upgrade Fanfold" in refusal([*FANFOLD, *service], given)
    wrong = {name: re.sub(r":\w+@", ":hunter2@", value) for name, value in given.items()}
    assert "FANFOLD_ORCHESTRATOR_DATABASE_URL" in refusal([*FANFOLD, "orchestrator"], wrong, ["hunter2"])
