"""Two small workflows: one whose topics are broken, and one that must not notice."""

from fanfold import Consumer, Context, Outputs, Retry, Workflow

OWNED = {"owner": "chaos", "respond_within": "1h"}


def _workflow(name):
    """It needs a timer, a retry, a deadline and a fan-out, and has one consumer."""
    flow, consumer = Workflow(name, input=list[int], **OWNED), Consumer(name, **OWNED)
    flow.wait("nap", timeout="500ms")

    @flow.fanout(over="input", after="nap", consumer=consumer, deadline="15s", retry=Retry(attempts=2, backoff="200ms"))
    def double(number: int, ctx: Context) -> int:
        if (number, ctx.attempt) == (0, 1):
            raise ValueError("once")
        return 2 * number

    @flow.task(consumer=consumer)
    def total(double: Outputs[int]) -> int:
        return sum(double)

    return flow


frail, bystander = _workflow("frail"), _workflow("bystander")
