"""Faults that stay until they are lifted. Each must stop only the runs that it touches, and must be named."""

import contextlib
import json
import time
from pathlib import Path

import broken_topics
from confluent_kafka.admin import AclBinding, AclBindingFilter, AclOperation, AclPermissionType, ResourcePatternType
from confluent_kafka.admin import ResourceType as Resource
from promtool import promtool

from chaos.checker import Problem
from fanfold.doctor.checks import examine
from fanfold.monitoring.prometheus import scrape
from fanfold_schemas.envelopes import EVENT

ALERTS = Path(__file__).parents[2] / "deploy/alerts.yml"
ON_TIME_SECONDS = 20
_PATIENCE = 60
_NUMBERS = list(range(50))

KINDS = ("refuse_writes", "delete_topics", "withdraw_write_acl", "withdraw_read_acl", "lack_replicas")


class LastingFaults:
    """Each fault is a context manager, which gives the code of its cause and the words that the doctor must use."""

    def __init__(self, cluster, servers, client, home):
        self.problems, self.figures = [], {}
        self._cluster, self._servers, self._client, self._home = cluster, servers, client, home
        self._work, self._events = cluster.names.work("frail"), cluster.names.events("frail")

    @contextlib.contextmanager
    def refuse_writes(self):
        for topic in (self._work, self._events):
            broken_topics.limit_records(self._cluster, topic, 100)
        yield "record_refused", f"Kafka refuses a record for {self._work}"
        for topic in (self._work, self._events):
            broken_topics.limit_records(self._cluster, topic)

    @contextlib.contextmanager
    def delete_topics(self):
        make_again = broken_topics.delete(self._cluster, self._work, self._events, self._cluster.names.dlq("frail"))
        yield "topic_gone", f"{self._work} does not exist"
        make_again()

    @contextlib.contextmanager
    def _denying(self, operation, topics):
        admin, rules = self._cluster.admin.client, []
        for topic in topics:
            anyone = Resource.TOPIC, topic, ResourcePatternType.LITERAL, "User:*", "*"
            rules += [
                (*anyone, AclOperation.ALL, AclPermissionType.ALLOW),
                (*anyone, operation, AclPermissionType.DENY),
            ]
        for answer in admin.create_acls([AclBinding(*rule) for rule in rules]).values():
            answer.result()
        yield
        for answer in admin.delete_acls([AclBindingFilter(*rule) for rule in rules]).values():
            answer.result()

    @contextlib.contextmanager
    def withdraw_write_acl(self):
        with self._denying(AclOperation.WRITE, [self._work, self._events]):
            yield "acl_missing", f"to write {self._work}"

    @contextlib.contextmanager
    def withdraw_read_acl(self):
        with self._denying(AclOperation.READ, [self._work]):
            yield "acl_missing", f"to read {self._work}"

    @contextlib.contextmanager
    def lack_replicas(self):
        """Kafka's client takes this for an outage, and would retry for ever."""
        brokers = self._servers.brokers
        broken_topics.configure(self._cluster, self._work, "min.insync.replicas", len(brokers))
        brokers[-1].stop()
        yield "writes_unanswered", f"does not acknowledge writes to {self._work}"
        brokers[-1].start()
        broken_topics.configure(self._cluster, self._work, "min.insync.replicas", len(brokers) - 1)

    def deal(self, kind):
        client, touched, seconds = self._client, f"{kind}-touched", []

        def expect(verdict, text, condition, patience=_PATIENCE):
            began = time.time()
            while not condition():
                if time.time() > began + patience:
                    self.problems.append(Problem(verdict, f"{kind}: {text} within {patience} s"))
                    break
                time.sleep(0.25)
            return round(time.time() - began, 1)

        def ends(run_id):
            return lambda: client.get(run_id).status == "succeeded"

        with getattr(self, kind)() as (code, words):
            client.trigger("frail", _NUMBERS, run_id=touched)
            for number in range(3):
                client.trigger("bystander", _NUMBERS, run_id=(run_id := f"{kind}-{number}"))
                seconds.append(expect("slow", f"{run_id} did not end", ends(run_id), ON_TIME_SECONDS))
            expect("silent", "the doctor did not name it", lambda: any(words in text for text in self._findings()))
            expect("silent", "its run did not say why", lambda: words in client.get(touched).why)
            expect("silent", "no alert fired", lambda: self._alert_fires(code))
            if ends(touched)():
                self.problems.append(Problem("wrong", f"{kind}: the fault stopped nothing"))
        recovery = expect("stuck", f"{touched} did not end once it was lifted", ends(touched))
        expect(
            "lost", "its events did not arrive", lambda: {"run.started", "run.succeeded"} <= self._events_of(touched)
        )
        expect("stuck", "the doctor did not drop it", lambda: not self._findings())
        if ends(touched)() and client.output(touched) != {"total": 2 * sum(_NUMBERS)}:
            self.problems.append(Problem("wrong", f"{kind}: the output is {client.output(touched)}"))
        self.figures[f"seconds under {kind}"] = f"other runs {max(seconds)} at most, its own {recovery} once lifted"

    def _findings(self):
        return [
            one.message for one in examine(self._cluster.settings) if (one.check, one.status) == ("faults", "problem")
        ]

    def _events_of(self, run_id):
        events = (EVENT.decode(record.value()) for record in self._cluster.records(self._events))
        return {event["type"] for event in events if event["run_id"] == run_id}

    def _alert_fires(self, code):
        """If the metrics stay as they are now for five minutes."""
        samples = [line.rpartition(" ") for line in scrape(self._cluster.database).splitlines() if line[:1] != "#"]
        check = {
            "expr": f'group(ALERTS{{alertname="FanfoldLastingFault", alertstate="firing", cause="{code}"}})',
            "eval_time": "5m",
            "exp_samples": [{"labels": "{}", "value": 1}],
        }
        series = [{"series": name, "values": f"{value}+0x5"} for name, _, value in samples]
        tests = [{"interval": "1m", "input_series": series, "promql_expr_test": [check]}]
        (path := self._home / "alerts-test.yml").write_text(json.dumps({"rule_files": [str(ALERTS)], "tests": tests}))
        with contextlib.suppress(AssertionError):
            promtool("test", "rules", path)
            return True
        return False
