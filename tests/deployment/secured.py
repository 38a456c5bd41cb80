"""Kafka, Postgres and PgBouncer on loopback, locked down as docs/how-to/deploy.md says."""

import contextlib
import re
import secrets
import shutil
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import psycopg
from confluent_kafka import admin as kafka_admin
from harness import until

from deployment import programs
from fanfold.local import kafka, postgres
from fanfold.local.server import Server
from fanfold.local.system import LOOPBACK

ROOT = Path(__file__).parents[2]
DEPLOY_GUIDE = (ROOT / "docs/how-to/deploy.md").read_text()
KAFKA_REFERENCE = (ROOT / "docs/reference/kafka.md").read_text()
KAFKA_USERS = {
    "migrate": {"all"},
    "orchestrator": {"all", "orchestrator"},
    "worker": {"all", "worker"},
    "client": {"all", "client"},
    "operator": {"all", "client", "operator"},
}
LOGINS = {"owner": "fanfold", "orchestrator": "fanfold_orchestrator", "worker": "fanfold_worker"}

# The listener `admin` has no login, and its anonymous user is the only one above the ACLs.
_KAFKA = """
listeners=SECURE://{client},ADMIN://{admin},CONTROLLER://{controller}
advertised.listeners=SECURE://{client},ADMIN://{admin}
listener.security.protocol.map=SECURE:SASL_SSL,ADMIN:PLAINTEXT,CONTROLLER:PLAINTEXT
inter.broker.listener.name=ADMIN
sasl.enabled.mechanisms=PLAIN
listener.name.secure.plain.sasl.jaas.config=org.apache.kafka.common.security.plain.PlainLoginModule required USERS;
ssl.keystore.type=PEM
ssl.keystore.location=KEYSTORE
authorizer.class.name=org.apache.kafka.metadata.authorizer.StandardAuthorizer
super.users=User:ANONYMOUS
group.min.session.timeout.ms=6000
"""
_PGBOUNCER = """
[databases]
fanfold = host={host} port={behind}
[pgbouncer]
listen_addr = {host}
listen_port = {port}
unix_socket_dir =
pool_mode = transaction
default_pool_size = 6
server_round_robin = 1
auth_type = scram-sha-256
auth_file = {folder}/users
client_tls_sslmode = require
client_tls_cert_file = {folder}/server.crt
client_tls_key_file = {folder}/server.key
server_tls_sslmode = require
"""


def make_certificate(folder):
    folder.mkdir(parents=True, exist_ok=True)
    subject = "-subj", "/CN=fanfold tests", "-addext", f"subjectAltName=IP:{LOOPBACK}"
    files = "-keyout", "server.key", "-out", "server.crt"
    command = "openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-days", "2", *subject, *files
    subprocess.run(command, cwd=folder, check=True, capture_output=True)
    return folder / "server.crt"


def copy_keys(source, folder):
    for name in ("server.crt", "server.key"):
        shutil.copy(source / name, folder)
        postgres._give_to_server(folder / name)


def documented_acls():
    """User, resource type, name and operation, for each name in the manual's table."""
    rows = re.findall(r"^\| (\w+) \| (Topic|Group) \| (.+?) \| (\w+) \|", KAFKA_REFERENCE, re.MULTILINE)
    return [(who, kind, name, allow) for who, kind, names, allow in rows for name in re.findall(r"`(.+?)`", names)]


class Kafka(kafka.Kafka):
    listeners = ("client", "admin", "controller")

    def _set_up_login(self):
        return ""  # it has logins of its own


class PgBouncer(Server):
    name = "PgBouncer"
    stop_signal = signal.SIGQUIT

    def __init__(self, home, servers, extra=""):
        super().__init__(home)
        self._servers, self._extra = servers, extra

    def _launch(self, notify):
        program, env = programs.pgbouncer()
        self._data.mkdir()
        postgres._give_to_server(self._data)
        copy_keys(self._servers.home, self._data)
        users = (f'"{login}" "{self._servers.passwords[login]}"\n' for login in LOGINS.values())
        (self._data / "users").write_text("".join(users))
        ports = {"port": self._ports()["client"], "behind": self._servers.postgres._ports()["client"]}
        with postgres._as_server(self._data) as (folder, options):
            (self._data / "config").write_text(_PGBOUNCER.format(host=LOOPBACK, folder=folder, **ports) + self._extra)
            self._spawn([program, folder / "config"], **{**options, "env": env})

    def _serves(self):
        with socket.socket() as probe:
            return probe.connect_ex((LOOPBACK, self._ports()["client"])) == 0


class SecuredServers(contextlib.ExitStack):
    def __init__(self, home):
        super().__init__()
        self.home = home
        self.passwords = {user: secrets.token_hex(12) for user in (*KAFKA_USERS, *LOGINS.values())}
        self.certificate = make_certificate(home)
        self.kafka, self.postgres, self.pooler = Kafka(home), postgres.Postgres(home), PgBouncer(home, self)

    def start(self):
        for server in (self.kafka, self.postgres, self.pooler):
            self.callback(server.stop)
        with ThreadPoolExecutor() as pool:
            for started in [pool.submit(self._start_kafka), pool.submit(self._start_postgres)]:
                started.result()

    def _start_kafka(self):
        keystore = self.home / "keystore.pem"
        keystore.write_text((self.home / "server.key").read_text() + self.certificate.read_text())
        users = " ".join(f'user_{user}="{self.passwords[user]}"' for user in KAFKA_USERS)
        secured = kafka.PROPERTIES + _KAFKA.replace("USERS", users).replace("KEYSTORE", str(keystore))
        audited = (*kafka.BROKER_OPTIONS, "-Dorg.slf4j.simpleLogger.log.kafka.authorizer.logger=info")
        with mock.patch.multiple(kafka, PROPERTIES=secured, BROKER_OPTIONS=audited):
            self.kafka.start()
        self.admin = kafka_admin.AdminClient({"bootstrap.servers": self.kafka.address("admin"), "log_level": 0})
        bindings = [
            kafka_admin.AclBinding(
                kind, name.removesuffix("*"), "PREFIXED" if name.endswith("*") else "LITERAL", f"User:{user}", "*",
                re.sub(r"\B([A-Z])", r"_\1", allow), "ALLOW",
            )
            for user, kinds in KAFKA_USERS.items()
            for who, kind, name, allow in documented_acls()
            if who in kinds
        ]  # fmt: skip
        for created in self.admin.create_acls(list(set(bindings)), request_timeout=60).values():
            created.result()

    def _start_postgres(self):
        self.postgres.start()
        data = self.postgres._data
        copy_keys(self.home, data)
        with psycopg.connect(self.postgres.url(postgres.OWNER, "postgres"), autocommit=True) as first:
            first.execute("CREATE ROLE administrator SUPERUSER")
            first.execute("SET SESSION AUTHORIZATION administrator")
            # The server is left as a new one is, and then given what the manual tells an administrator to run.
            first.execute("DROP DATABASE fanfold")
            first.execute("DROP ROLE fanfold_orchestrator, fanfold_worker; ALTER ROLE fanfold RENAME TO postgres")
            script = re.search(r"```sql\n(.*?)```", DEPLOY_GUIDE, re.DOTALL)[1]
            for role, login in LOGINS.items():
                script = script.replace(f"{role}-password", self.passwords[login])
            for statement in script.splitlines():
                first.execute(statement)
            (data / "pg_hba.conf").write_text(f"hostssl all all {LOOPBACK}/32 scram-sha-256\n")
            first.execute("ALTER SYSTEM SET ssl = on")
            first.execute("SELECT pg_reload_conf()")
            until(lambda: first.execute("SHOW ssl").fetchone() == ("on",))
        self.pooler.start()

    def url(self, role, server=None):
        login, address = LOGINS[role], (server or self.pooler).address()
        tls = f"sslmode=verify-full&sslrootcert={self.certificate}"
        return f"postgresql://{login}:{self.passwords[login]}@{address}/fanfold?{tls}"

    def env(self, user):
        """All that one service is given."""
        return {
            "FANFOLD_KAFKA": self.kafka.address(),
            "FANFOLD_KAFKA_SECURITY_PROTOCOL": "SASL_SSL",
            "FANFOLD_KAFKA_SASL_MECHANISM": "PLAIN",
            "FANFOLD_KAFKA_SASL_USERNAME": user,
            "FANFOLD_KAFKA_SASL_PASSWORD": self.passwords[user],
            "FANFOLD_KAFKA_SSL_CA_LOCATION": str(self.certificate),
            "FANFOLD_DATABASE_URL": self.url({"migrate": "owner", "orchestrator": user}.get(user, "worker")),
            "FANFOLD_OWNER": "platform",
            "FANFOLD_RESPOND_WITHIN": "1h",
            "FANFOLD_PARTITIONS": "2",
            "FANFOLD_REPLICATION": "1",
        }

    def denials(self):
        return [line for line in self.kafka.log.read_text().splitlines() if "is Denied" in line]
