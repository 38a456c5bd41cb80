"""A child run for each item. One in twenty waits for approval."""

from standard import OWNED, Item, split

from fanfold import END, Outputs, Workflow

child = Workflow("child", input=Item, **OWNED)


@child.decision(edges={"risky": "approval", "safe": "finish"})
async def assess(input: Item) -> str:
    return "safe" if input.id % 20 else "risky"


child.wait("approval", edges={"approve": "finish", "reject": END})


@child.task()
async def finish(input: Item) -> int:
    return input.value


parent = Workflow("parent", input=int, **OWNED)
parent.task()(split)
parent.fanout("handle", over="split", key="id", run=child, concurrency=200)


@parent.task()
def join(handle: Outputs[dict]) -> int:
    return sum(output["finish"] for output in handle)
