"""One workflow in several editions, as its author might edit it."""

from pydantic import create_model

from fanfold import Consumer, Context, Outputs, Workflow
from fanfold.workflow.loader import app_of

OWNED = {"owner": "tests", "respond_within": "1h"}


def quotes(field="total", calls=None, gate=None, more=None, partitions=None, per_key=None, **options):
    """It prices each number ten times over, waits, and adds up. `field` is the optional field that holds a price.

    Each handler notes its call in `calls`, with `field`, and `price` first waits for `gate`.
    """
    Line = create_model("Line", **{field: (int, 0)}, **(more or {}))
    flow = Workflow("quotes", input=list[int], **OWNED | options)
    calls = [] if calls is None else calls

    @flow.task()
    def numbers(input: list[int]) -> list[dict]:
        calls.append((field, "numbers", None))
        return [{"id": number, "shop": "one"} for number in input]

    @flow.fanout(over=numbers, key="id", consumer=Consumer("pricers", partitions=partitions, slots=4), per_key=per_key)
    def price(number: dict, ctx: Context) -> Line:
        calls.append((field, "replay" if ctx.replay else "price", ctx.run_id))
        assert gate is None or gate.wait(60)
        return Line(**{field: 10 * number["id"]})

    flow.wait("accept", payload=str, after=numbers)

    @flow.task(after="accept")
    def bill(price: Outputs[Line], ctx: Context) -> int:
        calls.append((field, "bill", ctx.run_id))
        return sum(getattr(line, field) for line in price)

    return flow


def version_of(flow):
    return app_of(flow).graphs[flow.name].version
