"""Past each limit the refusal is clear, and needs little memory and time."""

import itertools
import resource
import subprocess
import sys
from functools import partial
from pathlib import Path
from typing import Any

import pytest

from fanfold import Refused, Workflow
from fanfold.workflow.loader import app_of
from fanfold_schemas import limits, values
from fanfold_schemas.commands import build, decode_plain
from fanfold_schemas.envelopes import RESULT, Undecodable
from fanfold_schemas.keys import field_key
from fanfold_schemas.validation import check_of

MEMORY, CPU_SECONDS = 1 << 30, 30

flow = Workflow("limited", input=list[Any])


@flow.fanout(over="input")
def each(value: Any) -> Any:
    return value


class Blobs:
    """Keeps nothing, and has a megabyte under every name."""

    def put(self, blob):
        pass

    def get(self, run_id, blob_id, part):
        return values.Blob(run_id, blob_id, part, b'"%b"' % (b"x" * 2**20))


def check(value):
    return check_of(app_of(flow).graphs["limited"], "input").parse(value, partial(values.read_untrusted, Blobs()))


def refuse_all():
    terabyte = values.array_of([values.refer(blob="", run="")] * 2**20)
    nothing = RESULT.encode({"worker": "", "started_at": 0, "seconds": 0, "replay": False, "outcomes": []})
    for attempt, words in [
        (lambda: values.stow(Blobs(), "run", bytes(limits.VALUE_BYTES + 1)), "limit of 128 MB"),
        (lambda: values.stow_list(Blobs(), "run", [b"1", bytes(limits.VALUE_BYTES + 1)]), "limit of 128 MB"),
        (lambda: check(bytes(limits.VALUE_BYTES + 1)), "limit of 128 MB"),
        (lambda: check(terabyte), "limit of 128 MB"),
        (lambda: check(values.refer(chunks="", run="", parts=2**62, count=1, digest="")), "limit of 128 MB"),
        (lambda: check(b"[%b0]" % (b"0," * limits.WHOLE_LIST_ITEMS)), "2,000,000 items"),
        (lambda: check(b"[" * 50_000_000), "over 100 levels"),
        (lambda: check(b"[%b]" % (b"9" * 50_000_000)), "out of range"),
        (lambda: decode_plain(b'{"input":' * 100_000, "trigger", "", "run"), "recursion limit"),
        (lambda: RESULT.decode(nothing[:-1] + b"\xfe" * 8 + b"\1"), "damaged"),
        (lambda: build("trigger", workflow="w", run_id="r" * 50_000_000), "1 to 200 characters"),
        (lambda: build("trigger", workflow="w", run_id="r", labels=dict.fromkeys(map(str, range(33)), "")), "32"),
        (lambda: field_key({"id": "k" * 50_000_000}, "id"), "256 characters"),
    ]:
        with pytest.raises((Refused, Undecodable), match=words) as raised:
            attempt()
        assert len(str(raised.value)) < 500


def test_refusals_stay_under_a_cap_on_memory_and_time():
    capped = subprocess.run([sys.executable, __file__], capture_output=True, text=True)
    assert (capped.returncode, capped.stdout) == (0, "all refused\n"), capped.stderr


def test_an_endless_list_is_stopped_at_the_limit(monkeypatch):
    monkeypatch.setattr(limits, "ITEMS", 5000)
    assert values.reference(values.stow_list(Blobs(), "run", [b"0"] * 5000, inline_bytes=0))["count"] == 5000
    with pytest.raises(Refused, match="5,000 items"):
        values.stow_list(Blobs(), "run", itertools.repeat(b"0"))


def test_nesting_is_counted_exactly_and_the_padding_hides_no_damage():
    brackets = b'"%b"' % (b"[" * 300)
    for core in (b"0", brackets):
        assert check(b"[" * limits.NESTING + core + b"]" * limits.NESTING)
        with pytest.raises(Refused, match="over 100 levels"):
            check(b"[" * (limits.NESTING + 1) + core + b"]" * (limits.NESTING + 1))
    for damaged in (b"[%b]],[[1]", b"[%b],[1]", b"[%b],", b"[%b]]", b"[[%b]"):
        with pytest.raises(Refused, match="cannot be read as JSON"):
            check(damaged % brackets)


def test_the_manual_states_the_limits():
    manual = (Path(__file__).parents[2] / "docs/reference/limits.md").read_text()
    counts = limits.NESTING, limits.ITEMS, limits.BATCH, limits.RUN_ID_CHARS, limits.KEY_CHARS, limits.ERROR_CHARS
    counts += (limits.WHOLE_LIST_ITEMS, limits.EARLY_SIGNALS)
    stated = [
        *(f"| {count:,} " for count in counts),
        f"{limits.VALUE_BYTES >> 20} MB",
        f"{limits.INLINE_BYTES >> 10} KB",
    ]
    assert [figure for figure in stated if figure not in manual] == []


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY, MEMORY))
    resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS))
    refuse_all()
    print("all refused")
