"""Forms made from schemas."""

from enum import Enum

import pytest
from pydantic import BaseModel

from fanfold import Refused
from fanfold.console.forms import changes_to, fields_of, payload_of, with_defaults


class Tier(Enum):
    LOW = 1
    HIGH = 2


class Answer(BaseModel):
    next: str
    reason: str
    tier: Tier
    urgent: bool = False
    share: float | None
    comment: str = "none given"
    tags: list[str] = []


SCHEMA = Answer.model_json_schema()


def test_each_field_comes_back_with_its_type():
    kinds = {field.name: field.kind for field in fields_of(SCHEMA, "next")}
    assert list(kinds.values()) == ["text", "choice", "choice", "number", "text", "json"]
    typed = {"reason": "12", "tier": "2", "urgent": "true", "share": "", "comment": "", "tags": '["a"]'}
    payload = payload_of(SCHEMA, "next", "go", {f"field.{name}": text for name, text in typed.items()})
    assert Answer(**payload) == Answer(
        next="go", reason="12", tier=Tier.HIGH, urgent=True, share=None, comment="", tags=["a"]
    )


def test_a_missing_or_malformed_field_is_named():
    with pytest.raises(Refused, match="Reason is required"):
        payload_of(SCHEMA, "next", "go", {})
    with pytest.raises(Refused, match="Tags is not JSON"):
        payload_of(SCHEMA, "next", "go", {"field.reason": "x", "field.tier": "1", "field.tags": "a"})


def test_a_payload_need_not_be_an_object():
    assert payload_of({"type": "string"}, "next", "go", {}) == "go"
    assert payload_of({"type": "integer"}, None, None, {"field.": "3"}) == 3


def test_only_edited_input_fields_are_changed():
    document = with_defaults({"reason": "two\r\nlines", "share": 0.5}, SCHEMA)
    form = {"field.reason": "two\nlines", "field.share": "0.75", "field.comment": "new", "field.urgent": "false"}
    assert changes_to(document, form) == {"share": 0.75, "comment": "new"}
