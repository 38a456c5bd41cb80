"""Framed records: what is the record's fault, and what is the registry's."""

import json
import socket
import uuid
from decimal import Decimal
from unittest import mock

import pytest
from confluent_kafka.schema_registry import Schema, SchemaReference, header_schema_id_serializer
from pydantic_core import to_json
from registry_cases import AVRO_1, AVRO_2, JSON_1, PLACED, Order, OtherProgram, avro_order, registry_settings
from registry_server import RegistryServer

from fanfold.doctor.registry_checks import check_registry
from fanfold_foundation import extras
from fanfold_foundation.settings import Settings, load_settings
from fanfold_schemas.codec.origins import ValueReader
from fanfold_schemas.codec.typed import ANY, Codec
from fanfold_schemas.errors import FanfoldError, Refused, Unavailable
from fanfold_topics.records import Record, Unframed
from fanfold_topics.registry.framing import Framing, is_framed


def at_once():
    return True


@pytest.fixture(scope="module")
def server():
    with RegistryServer() as server:
        yield server


@pytest.fixture(scope="module")
def other(server):
    return OtherProgram(server.url)


@pytest.fixture(scope="module")
def framing(server):
    return Framing(Settings(**registry_settings(server.url)), mock.Mock())


def written(framing, subject, value):
    record = Record("out", None, to_json(value, bytes_mode="hex"), [])
    return framing.write(Unframed(record, subject, value), at_once, ("", "")).value


def test_a_loose_annotation_gets_the_types_that_the_serializer_was_given(framing, other):
    data = framing.read("t", other.avro("t", AVRO_1, avro_order(1)), [], at_once)
    assert ValueReader(ANY).read(data) == avro_order(1)


def test_dates_and_uuids_are_written_and_read(framing, other):
    kinds = {"day": {"type": "int", "logicalType": "date"}, "id": {"type": "string", "logicalType": "uuid"}}
    fields = [{"name": name, "type": ["null", kind]} for name, kind in kinds.items()]
    other.client.register_schema("day", Schema(json.dumps({"type": "record", "name": "Day", "fields": fields}), "AVRO"))
    value = {"day": PLACED.date(), "id": uuid.uuid4()}
    assert ValueReader(ANY).read(framing.read("t", written(framing, "day", value), [], at_once)) == value


def test_the_id_may_be_a_guid_in_a_header(framing, other):
    headers = []
    data = other.avro("t", AVRO_2, avro_order(7), headers, **{"schema.id.serializer": header_schema_id_serializer})
    assert is_framed(data, headers) and not is_framed(data, [])
    order = ValueReader(Codec(Order)).read(framing.read("t", data, headers, at_once))
    assert (order.number, order.placed, order.price) == (7, PLACED, Decimal("19.90"))


def test_a_schema_may_refer_to_another(framing, other):
    other.client.register_schema("part", Schema(json.dumps(AVRO_1), "AVRO"))
    box = {"type": "record", "name": "Box", "fields": [{"name": "orders", "type": {"type": "array", "items": "Order"}}]}
    other.client.register_schema("box", Schema(json.dumps(box), "AVRO", [SchemaReference("Order", "part", 1)]))
    data = written(framing, "box", {"orders": (avro_order(1), avro_order(2))})
    assert ValueReader(ANY).read(framing.read("t", data, [], at_once)) == {"orders": [avro_order(1), avro_order(2)]}


def test_json_keeps_its_long_numbers_and_is_never_taken_for_a_mark(framing, other):
    other.client.register_schema("any", Schema("{}", "JSON"))
    value = [10**40, {"$fanfold": {"json": 1}, "value": 2}]
    assert ValueReader(ANY).read(framing.read("t", written(framing, "any", value), [], at_once)) == value


def test_bad_records_are_refused_with_their_reason(framing, other):
    avro, text = other.avro("t", AVRO_1, avro_order(1)), other.json("j", JSON_1, {"number": 1})
    protobuf = other.client.register_schema("p", Schema('syntax = "proto3";', "PROTOBUF"))
    for data, reason in [
        (b"\0\0\0\x30\x39{}", "no schema with the id 12345"),
        (b"\0\xff\xff\xff\xff{}", "No schema can have the id"),
        (b"\1" + bytes(20), "no schema with the GUID"),
        (b"\0\0", "does not begin with a schema's id"),
        (avro[:-3], "does not fit its schema, .*EOFError"),
        (text[:5] + b'{"number": "one"}', "'one' is not of type 'integer'"),
        (text[:-1], "does not fit its schema"),
        (b"\0" + protobuf.to_bytes(4) + b"\0", "in PROTOBUF.* as bytes"),
        (other.avro("n", "double", float("nan")), "NaN"),
    ]:
        with pytest.raises(Refused, match=reason):
            framing.read("t", data, [], at_once)


def test_a_value_is_written_as_it_is_or_refused(framing, other):
    other.avro("a", AVRO_1, avro_order(1))
    other.json("j", JSON_1, {"number": 1})
    for subject, value, reason in [
        ("a-value", avro_order(1.5), "number"),
        ("a-value", avro_order(1, colour="red"), "colour"),
        ("a-value", avro_order(1, price=Decimal("0.001")), "does not fit version"),
        ("a-value", {"number": 1}, "placed"),
        ("a-value", None, "None cannot be written"),
        ("j-value", {}, "'number' is a required property"),
        ("nobody-value", {}, "no subject 'nobody-value'"),
    ]:
        with pytest.raises(Refused, match=reason):
            written(framing, subject, value)


def test_a_field_that_an_optional_record_lacks_is_not_dropped(framing, other):
    box = {"type": "record", "name": "Box", "fields": [{"name": "order", "type": ["null", AVRO_1]}]}
    other.client.register_schema("optional", Schema(json.dumps(box), "AVRO"))
    assert written(framing, "optional", {"order": avro_order(1)})
    with pytest.raises(Refused):
        written(framing, "optional", {"order": avro_order(1, colour="red")})


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("hang up", "RemoteProtocolError"),
        ((503, b"<html>hunter2</html>"), "HTTP 503"),
        ((403, {"error_code": 40301, "message": "hunter2"}), "refuses our credentials"),
        ((404, b"<html>No such page</html>"), "HTTP 404"),
        ((200, b"<html>Sign in</html>"), "JSONDecodeError"),
        ((200, {}), "its answer"),
    ],
)
def test_a_registry_that_fails_makes_no_record_poison(server, other, monkeypatch, fault, words):
    data, faults = other.avro("t", AVRO_1, avro_order(1)), mock.Mock()
    settings = Settings(**registry_settings(server.url))
    framing = Framing(settings, faults)
    with monkeypatch.context() as patch:
        patch.setattr(server, "fault", fault)
        for action in (lambda: framing.read("t", data, [], at_once), lambda: written(framing, "t-value", {})):
            with pytest.raises(Unavailable, match=words) as raised:
                action()
            assert faults.report.call_args.args[1] == raised.value.cause and "hunter2" not in str(raised.value)
        [finding] = check_registry(settings)
        assert finding.status == "problem" and words in finding.message
    assert framing.read("t", data, [], at_once)


def test_wrong_settings_are_named_and_no_secret_is(server, monkeypatch):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        token = {"bearer.auth.credentials.source": "STATIC_TOKEN", "bearer.auth.logical.cluster": "c"}
        for change, words in [
            ({"schema_registry": f"http://127.0.0.1:{unused.getsockname()[1]}"}, "Connection refused"),
            ({"schema_registry": f"{server.url}/wrong"}, "HTTP 404"),
            ({"registry_properties": {"basic.auth.user.info": "other:hunter2"}}, "refuses our credentials"),
            ({"registry_properties": {"basic.auth.user.info": "hunter2"}}, "must be in the form"),
            ({"registry_properties": {"timeout": "hunter2"}}, "settings are wrong"),
            ({"registry_properties": {"pasword": "hunter2"}}, "Unrecognized properties: pasword"),
            ({"registry_properties": {**token, "bearer.auth.token": "hunter2\n"}}, "LocalProtocolError"),
        ]:
            [finding] = check_registry(Settings(**registry_settings(server.url) | change))
            assert finding.status == "problem" and words in finding.message and "hunter2" not in repr(finding)
    monkeypatch.setenv("FANFOLD_SCHEMA_REGISTRY", server.url.replace("//", "//reader:hunter2@"))
    with pytest.raises(FanfoldError, match="A login goes in") as raised:
        load_settings()
    assert "hunter2" not in str(raised.value)
    monkeypatch.setenv("FANFOLD_SCHEMA_REGISTRY_URL", server.url)
    with pytest.raises(FanfoldError, match=r"Did you mean FANFOLD_SCHEMA_REGISTRY\?"):
        load_settings()


def test_the_variables_reach_the_client_and_other_processes(server, monkeypatch):
    variables = {"": server.url, "_BASIC_AUTH_USER_INFO": server.login, "_TIMEOUT": "9"}
    variables = {f"FANFOLD_SCHEMA_REGISTRY{name}": value for name, value in variables.items()}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    settings = load_settings()
    assert [finding.status for finding in check_registry(settings)] == ["ok"]
    assert variables.items() <= settings.environment().items() and "hunter2" not in repr(settings)


def test_what_is_missing_is_named(server, monkeypatch):
    unset = Framing(Settings(), mock.Mock())
    for action in (lambda: unset.read("t", b"\0\0\0\0\1{}", [], at_once), lambda: written(unset, "t-value", {})):
        with pytest.raises(Refused, match="Set FANFOLD_SCHEMA_REGISTRY"):
            action()
    monkeypatch.setattr(extras, "find_spec", lambda name: None)
    with pytest.raises(Refused, match=r"fanfold\[registry\]"):
        Framing(Settings(schema_registry=server.url), mock.Mock())
