"""Any bytes decode, or are refused."""

import contextlib
from functools import partial

from fuzz_records import ENVELOPES, TEXTS, Records, fuzzed
from hypothesis import example, given

from fanfold import Workflow
from fanfold.workflow.loader import app_of
from fanfold_orchestrator.core.messages import CommandMessage, Unusable, interpret
from fanfold_schemas import commands, values
from fanfold_schemas.envelopes import COMMAND, REFUSAL, RESULT, Undecodable
from fanfold_schemas.errors import NotFound, Refused
from fanfold_schemas.ids import Ids, complete, parse_step_id, read_ids
from fanfold_schemas.validation import check_of
from fanfold_topics.names import Names

ANY = Records()


@fuzzed(150)
@given(ANY.data(*ENVELOPES))
@example(
    RESULT.encode({"worker": "", "started_at": 0, "seconds": 0, "replay": False, "outcomes": []})[:-1] + b"\xfe" * 9
)
def test_any_bytes_are_an_envelope_or_undecodable(data):
    for envelope in ENVELOPES:
        with contextlib.suppress(Undecodable):
            once = envelope.encode(envelope.decode(data))
            assert envelope.encode(envelope.decode(once)) == once


@fuzzed(100)
@given(ANY.headers(), TEXTS)
def test_any_headers_give_three_ids_that_can_be_written(headers, text):
    wire = [(name, value.encode() if isinstance(value, str) else value) for name, value in headers]
    ids = complete(read_ids(wire), text)
    assert all(ids) and "\0" not in "".join(ids)
    assert read_ids([(name, value.encode()) for name, value in ids.headers()]) == ids
    visit, index, attempt = parse_step_id(text) or (0, 0, 0)
    assert visit < 2**63 and max(index, attempt) < 2**31


@fuzzed(150)
@given(ANY.data(COMMAND, RESULT, REFUSAL))
def test_any_bytes_in_the_inbox_are_a_message(data):
    names = Names("test")
    for topic in names.inbox:
        message = interpret(names, topic, Ids("", "", ""), "origin", data)
        assert all(message.ids) and message.record == data
        if isinstance(message, CommandMessage):
            assert commands.decode_command(message.command.encode()).body == message.command.body
        elif isinstance(message, Unusable):
            assert message.error


class NoValues:
    def get(self, run_id, blob_id, part):
        assert "\0" not in run_id + blob_id
        raise NotFound("It is gone.")

    def outputs(self, visit, chained):
        assert 0 <= visit < 2**63
        return iter(())


flow = Workflow("fuzzed", input=list[int])
flow.wait("end", timeout="1s")
GRAPH = app_of(flow).graphs["fuzzed"]


@fuzzed(150)
@given(ANY.value)
def test_any_value_fits_or_is_refused(value):
    with contextlib.suppress(Refused):
        parsed = check_of(GRAPH, "input").parse(value, partial(values.read_untrusted, NoValues()))
        assert all(number == int(number) for number in parsed) and values.fingerprint(value)
