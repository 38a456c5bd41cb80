"""Twenty consumers, behind a wait that nobody answers."""

from standard import OWNED

from fanfold import END, Workflow

flow = Workflow("idle", input=int, **OWNED)
flow.wait("approval", edges={"approve": "step0", "reject": END}, timeout="30d", on_timeout="reject")


async def step(input: int) -> int:
    return input


for n in range(20):
    flow.task(name=f"step{n}", consumer=f"consumer{n}", after=[f"step{n - 1}"] if n else [])(step)
