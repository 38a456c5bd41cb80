"""Types that only their own code can judge, and workflows that take them from outside."""

import itertools
from datetime import date, datetime
from decimal import Decimal
from typing import Literal

from approval_flows import new_flow
from pydantic import BaseModel, Field, field_validator, model_validator

from fanfold import END

SERIALS = itertools.count(1)


class Order(BaseModel):
    cents: int
    note: str = ""
    serial: int = Field(default_factory=lambda: next(SERIALS))

    @field_validator("cents")
    @classmethod
    def from_dollars(cls, dollars):
        if dollars < 0:
            raise ValueError("an order cannot be negative")
        return dollars * 100


class Review(BaseModel):
    next: Literal["approve", "reject"]
    start: date = date(2027, 1, 1)
    end: date = date(2027, 12, 31)
    at: datetime | None = None
    fee: Decimal = Decimal(0)

    @model_validator(mode="after")
    def in_order(self):
        if self.end < self.start:
            raise ValueError("it ends before it starts")
        return self


UNREADABLE = [
    ({"start": "15/03/2027"}, "start"),
    ({"start": "2027-02-31"}, "start"),
    ({"at": "2027-03-15 25:00"}, "at"),
    ({"fee": "1,50"}, "fee"),
    ({"end": "2026-01-01"}, "it ends before it starts"),
]


def orders(seen, **options):
    """draft -> review -> pay. `seen` gets the input as each node saw it."""
    flow = new_flow("orders", Order)

    @flow.task()
    def draft(input: Order) -> int:
        seen.append(input)
        return input.cents

    edges = {"approve": "pay", "reject": END}
    flow.wait("review", **{"after": draft, "show": "input", "payload": Review, "edges": edges, **options})

    answers = list[Review] if "count" in options else Review

    @flow.task()
    def pay(input: Order, review: answers) -> int:
        seen.append(input)
        return input.cents

    return flow
