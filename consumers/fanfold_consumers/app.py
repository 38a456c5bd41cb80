"""What a worker needs to know of the code that it serves."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from fanfold_schemas.codec.origins import OUTSIDE, Origin
from fanfold_schemas.codec.typed import Codec
from fanfold_schemas.graph import GraphSpec
from fanfold_topics.names import Names

RUN_OUTPUT = "@output"

RESOURCE_MARK = "__fanfold_resource__"
"""The attribute in which a function declared as a resource holds its `Resource`."""


@dataclass(frozen=True, eq=False)
class Resource:
    """Made once per worker process by `make`: a function, a coroutine function, or a generator of either kind."""

    name: str
    make: Callable[[], Any]


@dataclass(frozen=True)
class Binding:
    """How one of a handler's parameters is filled.

    `item` is a fan-out's item (a list of them in a batch). `value` is the argument of that name, whole. `outputs`
    is an `Outputs`, `iterator` a lazy iterator and `history` a `History`; for those, and for `item`,
    `codec` and `origin` describe one element. A score's item is a pair, of which it takes each half.
    """

    name: str
    kind: Literal[
        "item", "value", "outputs", "iterator", "history", "context", "resource", "scored_item", "scored_output"
    ]
    codec: Codec | None = None
    optional: bool = False
    resource: Resource | None = None
    origin: Origin = OUTSIDE


@dataclass(frozen=True, eq=False)
class Handler:
    workflow: str
    node: str
    consumer: str
    function: Callable[..., Any]
    """`def` or `async def`, or a generator of either kind. It is called with keywords."""
    bindings: tuple[Binding, ...]
    output: Codec
    """Of one item's output; of one element if `many`."""
    many: bool = False
    batch: int | None = None
    """If set, it takes a list of items, and returns a list with an output or an exception for each."""
    timeout: float | None = None
    concurrency: int | None = None
    isolate: bool = False
    cache: bool = True
    shares_for: float | None = None
    """For how many seconds the workflow's other runs may use its recorded answers."""
    record: bool = True
    defer: float | None = None
    """How long its model calls may wait for a batch. 0 is never, and None leaves it to the run."""
    effects: tuple[Any, ...] = ()


@dataclass(frozen=True)
class ConsumerSpec:
    name: str
    owner: str | None
    respond_within: float | None
    partitions: int | None = None
    slots: int | None = None
    """Calls at a time in one worker."""
    external: bool = False
    redrive_limit: int = 3
    redrive_after: float | None = None


@dataclass(frozen=True)
class Subscription:
    """It reads the events of `workflow`, or else `topic`."""

    name: str
    """Also that of its one-node workflow."""
    consumer: str
    workflow: str | None = None
    topic: str = ""
    types: tuple[str, ...] = ()
    node: str | None = None
    latest: bool = False
    formerly: str | None = None
    """Its first name, if it has been renamed."""
    is_new: bool = False
    """Its author has said that it replaces no other subscriber."""

    @property
    def identity(self) -> str:
        """The name under which its effects are recorded."""
        return self.formerly or self.name

    def topic_in(self, names: Names) -> str:
        return names.events(self.workflow) if self.workflow else self.topic


@dataclass(frozen=True)
class Schedule:
    workflow: str
    name: str
    cron: str
    timezone: str
    missed: str
    overlap: bool
    trigger: str
    """JSON: the fields of a `Trigger` that all its runs share."""


@dataclass(frozen=True)
class Declaration:
    """All that a version of a workflow declares besides its graph. It takes effect when that version is deployed."""

    consumers: tuple[ConsumerSpec, ...]
    retain: float | None
    schedules: tuple[Schedule, ...]
    subscription: Subscription | None
    """Set if the workflow is a subscriber's."""
    subscribers: tuple[str, ...]
    """The names of all the subscriptions of its consumers."""
    source_version: str | None
    """For a subscriber, the version of the workflow whose events it was written for, if that is in the same app."""


@dataclass
class App:
    """Everything that one APP declares, with its child workflows."""

    locator: str
    """What to load to get this app in another process. Empty if none can, as for a notebook's."""
    graphs: dict[str, GraphSpec] = field(default_factory=dict)
    """By workflow."""
    handlers: dict[tuple[str, str], Handler] = field(default_factory=dict)
    """By workflow and node."""
    origins: dict[tuple[str, str], Origin] = field(default_factory=dict)
    """How each value is written: by workflow, and by node, `INPUT` or `RUN_OUTPUT`."""
    consumers: dict[str, ConsumerSpec] = field(default_factory=dict)
    retention: Mapping[str, float] = field(default_factory=dict)
    """Seconds to keep ended runs, by workflow."""
    subscriptions: dict[str, Subscription] = field(default_factory=dict)
    schedules: list[Schedule] = field(default_factory=list)
    declarations: dict[str, Declaration] = field(default_factory=dict)
    """By workflow."""
    code: str = ""
    """A digest of its own modules, if a refresh can skip any of its items."""
    source: str = ""
    """In a worker's process or a deploy: a digest of those modules' files alone, the same for all of one checkout."""
