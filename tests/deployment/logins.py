"""A broker on loopback that is set up as managed ones are: a port for each login, and no say in min.insync.replicas."""

import secrets
import subprocess
from pathlib import Path
from unittest import mock

from confluent_kafka import admin as kafka_admin

from deployment.secured import make_certificate
from fanfold.local import kafka, programs
from fanfold.local.system import to_stderr

# With connections.max.reauth.ms, the broker ends a session when its token expires.
_PROPERTIES = """
listeners=ADMIN://{client},SCRAM://{scram},OAUTH://{oauth},MUTUAL://{mutual},CONTROLLER://{controller}
advertised.listeners=ADMIN://{client},SCRAM://{scram},OAUTH://{oauth},MUTUAL://{mutual}
listener.security.protocol.map=ADMIN:PLAINTEXT,SCRAM:SASL_SSL,OAUTH:SASL_SSL,MUTUAL:SSL,CONTROLLER:PLAINTEXT
inter.broker.listener.name=ADMIN
listener.name.scram.sasl.enabled.mechanisms=SCRAM-SHA-256,SCRAM-SHA-512
listener.name.scram.scram-sha-256.sasl.jaas.config=org.apache.kafka.common.security.scram.ScramLoginModule required;
listener.name.scram.scram-sha-512.sasl.jaas.config=org.apache.kafka.common.security.scram.ScramLoginModule required;
listener.name.oauth.sasl.enabled.mechanisms=OAUTHBEARER
listener.name.oauth.oauthbearer.sasl.jaas.config=\
org.apache.kafka.common.security.oauthbearer.OAuthBearerLoginModule required unsecuredLoginStringClaim_sub="broker";
connections.max.reauth.ms=3600000
listener.name.mutual.ssl.client.auth=required
ssl.keystore.type=PEM
ssl.keystore.location=HOME/keystore.pem
ssl.truststore.type=PEM
ssl.truststore.location=HOME/client/server.crt
create.topic.policy.class.name=NoInSync
"""
_POLICY = """
import java.util.Map;
import org.apache.kafka.common.errors.PolicyViolationException;
import org.apache.kafka.server.policy.CreateTopicPolicy;

public class NoInSync implements CreateTopicPolicy {
    public void validate(RequestMetadata topic) {
        if (topic.topic().startsWith("forbidden")) throw new PolicyViolationException("That name is not allowed.");
        if (!topic.topic().startsWith("__") && topic.configs().containsKey("min.insync.replicas"))
            throw new PolicyViolationException("That setting is not allowed.");
    }
    public void configure(Map<String, ?> settings) {}
    public void close() {}
}
"""
_SCRAMS = ("SCRAM-SHA-256", "SCRAM-SHA-512")
LOGINS = (*_SCRAMS, "OAUTHBEARER", "certificate")


class ManagedKafka(kafka.Kafka):
    listeners = ("client", "scram", "oauth", "mutual", "controller")

    def __init__(self, home):
        super().__init__(home)
        self.home, self.password = home, secrets.token_hex(12)
        self._authority = make_certificate(home)
        self._own = make_certificate(home / "client")

    def _launch(self, notify):
        (self.home / "keystore.pem").write_text((self.home / "server.key").read_text() + self._authority.read_text())
        (self.home / "NoInSync.java").write_text(_POLICY)
        *java, jars = kafka._java(notify)
        javac = programs.java(to_stderr).with_name("javac")
        subprocess.run([javac, "-cp", jars, "NoInSync.java"], cwd=self.home, check=True)
        properties = kafka.PROPERTIES + _PROPERTIES.replace("HOME", str(self.home))
        with mock.patch.multiple(kafka, PROPERTIES=properties, _java=lambda _: [*java, f"{jars}:{self.home}"]):
            super()._launch(notify)

    def _set_up_login(self):
        return ""  # it has logins of its own

    def add_scram_user(self):
        admin = kafka_admin.AdminClient({"bootstrap.servers": self.address()})
        for name in _SCRAMS:
            kind = kafka_admin.ScramCredentialInfo(kafka_admin.ScramMechanism[name.replace("-", "_")], 4096)
            user = kafka_admin.UserScramCredentialUpsertion("service", kind, self.password.encode())
            admin.alter_user_scram_credentials([user])["service"].result()

    def env(self, login, folder):
        """The token callback keeps its files in `folder`."""
        sasl = {"SECURITY_PROTOCOL": "SASL_SSL", "SASL_MECHANISM": login}
        if login in _SCRAMS:
            port, properties = "scram", sasl | {"SASL_USERNAME": "service", "SASL_PASSWORD": self.password}
        elif login == "OAUTHBEARER":
            port, properties = (
                "oauth",
                sasl | {"OAUTH_CB": "deployment.tokens:issue", "SASL_OAUTHBEARER_CONFIG": folder},
            )
        else:
            files = {"SSL_CERTIFICATE_LOCATION": self._own, "SSL_KEY_LOCATION": self._own.with_suffix(".key")}
            port, properties = "mutual", {"SECURITY_PROTOCOL": "SSL", **files}
        properties["SSL_CA_LOCATION"] = self._authority
        variables = {f"FANFOLD_KAFKA_{name}": str(value) for name, value in properties.items()}
        return {"FANFOLD_KAFKA": self.address(port), "PYTHONPATH": str(Path(__file__).parents[1]), **variables}
