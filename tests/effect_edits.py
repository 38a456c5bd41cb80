"""Edits that change an effect's identity, and edits that do not. Each is made to one small app's source.

The unit tier meets them under `simulate`, and the integration tier on Postgres.
"""

import itertools
from collections import defaultdict
from typing import NamedTuple

WORLD = defaultdict(list)
"""By workflow: what its effects have done."""
ANN_AND_BO = ["ann", "bo"]

SOURCE = """
from collections.abc import Iterator
from pydantic import BaseModel
from fanfold import END, Context, Outputs, Reject, Retry, Workflow, effect

flow = Workflow(NAME, input=dict, owner="tests", respond_within="1h")
child = Workflow(f"{NAME}_child")

class Customer(BaseModel):
    email: str
    number: int
    tier: str = "basic"

@effect(keep="It cannot be unsent")
def mail(to: str, at: int) -> None:
    WORLD.append(f"mail {to}")

@effect(keep="It is a record")
def audit(to: str, at: int) -> None:
    WORLD.append(f"audit {to}")

@flow.task()
def load(input: dict) -> list[Customer]:
    return [Customer(email=name, number=ord(name[0])) for name in input["names"]]

@flow.fanout(over=load, effects=[mail], consumer="senders")
def send(customer: Customer) -> None:
    mail(customer.email, now())
"""

SEND = SOURCE[SOURCE.index("@flow.fanout") :]
CALL = "mail(customer.email, now())"
KEYED = ("over=load,", 'over=load, key="email",')
GAINS_FIELD = ('tier: str = "basic"', 'tier: str = "basic"\n    phone: str | None = None')
RENAMES_NODE = ("def send(", "def deliver(")
RENAMES_EFFECT = [("def mail(", "def post("), ("[mail]", "[post]"), (" mail(", " post(")]
AS_TASK = (
    SEND,
    """@flow.task(effects=[mail], consumer="senders")
def send(load: list[Customer]) -> None:
    for customer in load:
        mail(customer.email, now(), key=customer.email)
""",
)
AS_BATCH = (
    SEND,
    """@flow.fanout(over=load, effects=[mail], consumer="senders", batch=10)
def send(customers: list[Customer]) -> list[None]:
    return [mail(customer.email, now(), key=customer.email) for customer in customers]
""",
)
AS_CHILDREN = (
    SEND,
    """@child.task(effects=[mail], consumer="senders")
def serve(input: Customer) -> None:
    mail(input.email, now())

flow.fanout("send", over=load, run=child)
""",
)
AS_CHAIN = (
    "@flow.fanout(over=load, effects",
    """@flow.fanout(over=load, consumer="senders")
def vet(customer: Customer) -> Customer:
    return customer

@flow.fanout(over=vet, effects""",
)
AS_FLATTENED_CHAIN = (
    "@flow.fanout(over=load, effects",
    """@flow.fanout(over="families", key="name", consumer="senders")
def vet(family: dict, load: list[Customer]) -> Iterator[Customer]:
    yield from load

@flow.task()
def families() -> list[dict]:
    return [{"name": "the/family"}]

@flow.fanout(over=vet, effects""",
)
MOVES_TO_LATER_NODE = (
    f"    {CALL}\n",
    f"""    pass

@flow.fanout(over=load, effects=[mail], after=send, consumer="senders")
def later(customer: Customer) -> None:
    {CALL}
""",
)
ALSO_LISTED_LATER = (f"    {CALL}\n", MOVES_TO_LATER_NODE[1].replace(CALL, "len('not yet')").replace("pass", CALL))


def formerly(node):
    return ("over=load, ", f"over=load, formerly={node!r}, ")


class Edit(NamedTuple):
    edits: list
    change: str | None = None
    """What Fanfold says has changed when it stops. None if it must not stop."""
    start: tuple = ()
    """The edits that the app already has in its first generation."""
    adds: tuple = ()
    """What the edited app does that is really new."""
    needs_steady_arguments: bool = False
    """Nothing else matches a call with its earlier effect."""


STOPPING = {
    "effect renamed": Edit(RENAMES_EFFECT, "name"),
    "effect renamed and edited": Edit([*RENAMES_EFFECT, ('f"mail {to}"', '"mail " + to')], "name"),
    "effect renamed in a child": Edit(RENAMES_EFFECT, "name", (AS_CHILDREN,)),
    "node renamed": Edit([RENAMES_NODE], "node"),
    "node and effect renamed": Edit([RENAMES_NODE, *RENAMES_EFFECT], "name"),
    "moved to a later node": Edit([("effects=[mail], ", ""), MOVES_TO_LATER_NODE], "node"),
    "moved and still listed": Edit([MOVES_TO_LATER_NODE], "node"),
    "moved between two nodes that both list it": Edit(
        [(f"    {CALL}\n", "    len('no more')\n"), ("len('not yet')", CALL)], "node", (ALSO_LISTED_LATER,)
    ),
    "moved into children": Edit([AS_CHILDREN], "node"),
    "moved out of children": Edit([AS_CHILDREN[::-1]], "node", (AS_CHILDREN,)),
    "node of children renamed": Edit([('"send"', '"deliver"')], "node", (AS_CHILDREN,)),
    "node in children renamed": Edit([("def serve", "def attend")], "node", (AS_CHILDREN,)),
    "task made a fan-out": Edit([AS_TASK[::-1]], "item_keys", (AS_TASK,), needs_steady_arguments=True),
    "task made children": Edit([AS_TASK[::-1], AS_CHILDREN], "item_keys", (AS_TASK,), needs_steady_arguments=True),
    "task made a batch": Edit(
        [AS_TASK[::-1], AS_BATCH, ("key=customer.email", "key=customer.number")],
        "item_keys",
        (AS_TASK,),
        needs_steady_arguments=True,
    ),
    "fan-out made a task": Edit([AS_TASK], "item_keys", needs_steady_arguments=True),
    "fan-out made a batch": Edit([AS_BATCH], "key", needs_steady_arguments=True),
    "batch made a fan-out": Edit([AS_BATCH[::-1]], "key", (AS_BATCH,), needs_steady_arguments=True),
    "key added to the node": Edit([KEYED], "item_keys"),
    "key removed from the node": Edit([KEYED[::-1]], "item_keys", (KEYED,)),
    "key of the node changed": Edit([('key="email"', 'key="number"')], "item_keys", (KEYED,)),
    "key added to the call": Edit([("now())", "now(), key=customer.number)")], "key"),
    "key removed from the call": Edit(
        [(", key=customer.number", "")], "key", (("now())", "now(), key=customer.number)"),)
    ),
    "key of a batch's call changed": Edit(
        [("key=customer.email", "key=customer.number")], "key", (AS_BATCH,), needs_steady_arguments=True
    ),
    "field gained": Edit([GAINS_FIELD], "item"),
    "field lost": Edit([('    tier: str = "basic"\n', "")], "item"),
    "fields reordered": Edit([("email: str\n    number: int", "number: int\n    email: str")], "item"),
    "default changed": Edit([('"basic"', '"free"')], "item"),
    "values of the key changed": Edit(
        [("ord(name[0])", "ord(name[0]) + 1000")],
        "item",
        (("over=load,", 'over=load, key="number",'),),
        needs_steady_arguments=True,
    ),
    "field gained by children": Edit([GAINS_FIELD], "item", (AS_CHILDREN,)),
    "key added to children": Edit([KEYED], "item_keys", (AS_CHILDREN,)),
    "field gained upstream": Edit([GAINS_FIELD], "item", (AS_CHAIN,)),
    "key added upstream": Edit([KEYED], "item_keys", (AS_CHAIN,)),
    "key added in a chain": Edit([("over=vet,", 'over=vet, key="email",')], "item_keys", (AS_CHAIN,)),
    "field gained in a flattened chain": Edit([GAINS_FIELD], "item", (AS_FLATTENED_CHAIN,)),
}

AUDITS = ("audit cy", "audit ann", "audit bo")
PASSING = {
    "effect renamed, with name=": Edit([*RENAMES_EFFECT, ('unsent")', 'unsent", name="mail")')]),
    "node renamed, with formerly=": Edit([RENAMES_NODE, formerly("send")]),
    "moved, with formerly=": Edit(
        [("effects=[mail], ", ""), MOVES_TO_LATER_NODE, ("after=send", 'after=send, formerly="send"')]
    ),
    "moved into children, with formerly=": Edit([AS_CHILDREN, formerly("send")]),
    "node of children renamed, with formerly=": Edit([('"send"', '"deliver"'), formerly("send")], None, (AS_CHILDREN,)),
    "node in children renamed, with formerly=": Edit(
        [("def serve", "def attend"), ("child.task(", 'child.task(formerly="serve", ')], None, (AS_CHILDREN,)
    ),
    "task made a fan-out, with formerly=": Edit([AS_TASK[::-1], formerly("send")], None, (AS_TASK,)),
    "field gained by an item with a key": Edit([GAINS_FIELD], None, (KEYED,)),
    "field gained by an item whose call has a key": Edit(
        [GAINS_FIELD], None, (("now())", "now(), key=customer.email)"),)
    ),
    "effect added before another": Edit(
        [("[mail]", "[mail, audit]"), (CALL, f"audit(customer.email, now()); {CALL}")], adds=AUDITS
    ),
    "effect added in a new node": Edit(
        [
            (
                "@flow.fanout(over=load, effects=[mail], ",
                """@flow.task(effects=[mail], consumer="senders")
def warn() -> None:
    mail("the boss", now())

@flow.fanout(over=load, after=warn, effects=[mail], """,
            )
        ],
        adds=("mail the boss",),
    ),
    "call added after another": Edit(
        [(CALL, f"{CALL}; mail('a copy', now(), key=customer.email)")], adds=("mail a copy",) * 3
    ),
    "nothing edited in a task": Edit([], None, (AS_TASK,)),
    "nothing edited in a batch": Edit([], None, (AS_BATCH,)),
    "upstream of a batch edited": Edit([("ord(name[0])", "ord(name[-1])")], None, (AS_BATCH,)),
    "handler edited": Edit([(CALL, f"{CALL}; len('edited')")]),
    "handler of children edited": Edit([("now())", "now()); len('edited')")], None, (AS_CHILDREN,)),
    "handler in a chain edited": Edit([(CALL, f"{CALL}; len('edited')")], None, (AS_CHAIN,)),
    "handler in a flattened chain edited": Edit([(CALL, f"{CALL}; len('edited')")], None, (AS_FLATTENED_CHAIN,)),
}


def flow_of(name, edits=(), drifts=False):
    """If it `drifts`, every call has other arguments, as one with a timestamp has."""
    source = SOURCE
    for old, new in edits:
        assert old in source, old
        source = source.replace(old, new)
    module = {"__name__": name, "NAME": name, "WORLD": WORLD[name], "now": _ticks.__next__ if drifts else int}
    exec(source, module)
    return module["flow"]


_ticks = itertools.count(1)
