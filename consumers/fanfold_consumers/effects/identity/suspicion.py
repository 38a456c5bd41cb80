"""The rules: which earlier effects a call that the ledger lacks may be a repeat of."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from fanfold_consumers.ports.history import Level, Origin
from fanfold_consumers.step.code_digests import CodeDigests
from fanfold_schemas.causes.effect_identity import Change
from fanfold_schemas.effects.places import Place, key_scheme, places_in
from fanfold_schemas.effects.rows import app_code_of
from fanfold_schemas.graph import GraphSpec


class Asker(NamedTuple):
    """The effect that a handler is calling."""

    workflow: str
    node: str
    name: str


class Suspicion(NamedTuple):
    change: Change
    only_if_alike: bool = False
    """It holds only for an effect that has the same arguments."""
    is_provisional: bool = False
    """It may lift once the node's other items have run."""
    declared: Literal["same_key", "same"] | None = None
    """What `formerly=` says: that the effect with the call's key is this one, or that whichever matches is."""


class Judge:
    """For the effects of one level. Its methods differ in what has become of the item that an effect belongs to."""

    def __init__(self, level: Level, asker: Asker, deployed: GraphSpec | None, code: CodeDigests, in_child: bool):
        """`deployed` is this worker's graph of the level's workflow, which a run in flight may not have."""
        self._level, self._asker, self._code = level, asker, code
        self._place = Place(level.node, in_child, asker.node, asker.name)
        self._listed = places_in(level.graph)
        if deployed and self._place not in self._listed:
            self._listed = places_in(deployed)
        # The declaration may have been added since the run stopped to ask for it.
        specs = (graph.by_name.get(level.node) for graph in (level.graph, deployed) if graph)
        self._formerly = {name for spec in specs if spec for name in spec.formerly}
        self._body = code.effects[asker.workflow, asker.name]
        self.is_first_call = False
        """Whether the call's node is known not to have made its effect in any earlier generation."""

    def is_related(self, origin: Origin) -> bool:
        """Whether it has the call's name, or may have been renamed to that."""
        if origin.name == self._asker.name or self.has_this_body(origin):
            return True
        if self._is_listed(origin):  # two effects may have swapped names, and both been edited
            is_edited = origin.effect_code not in ("", self._code.effects.get((origin.workflow, origin.name)))
            return is_edited and origin.node == self._asker.node and not self._is_new_here(origin)
        has_moved = any(place.name == origin.name for place in self._listed)
        return not has_moved and not (origin.effect_code and origin.effect_code in self._code.effects.values())

    def has_this_body(self, origin: Origin) -> bool:
        now = self._code.effects.get((origin.workflow, origin.name))
        return bool(self._body) and origin.effect_code == self._body != now

    def can_be_paired(self, origin: Origin) -> bool:
        """Not if the node has several new effects, any of which this one may have become."""
        if origin.name == self._asker.name or self.has_this_body(origin):
            return True
        names = {place.name for place in self._earlier_places(origin)}
        new = {place.name for place in self._listed if place[:3] == self._place[:3]} - names
        return not self._is_listed(origin) and new <= {self._asker.name}

    def shares_items(self, origin: Origin) -> bool:
        """Whether it belongs to an item of this very visit, as an earlier generation knew it."""
        return self._is_of_this_node(origin) and origin.lap == self._level.lap

    def is_of_own_child(self, origin: Origin) -> bool:
        """Given that its item is the caller's. The child run's own level then judges it."""
        return origin.in_child and self._place.in_child and origin.owner == self._level.node

    def is_seen(self, origin: Origin) -> bool:
        return origin.seen_in >= self._level.generation

    def proves_the_keys(self, origin: Origin) -> bool:
        """Whether today's handler has found this earlier effect under its key, and so has not changed its keys."""
        return origin.is_adopted and self._place_of(origin) == self._place and not self._is_edited(origin)

    def was_made_here_before(self, origin: Origin) -> bool:
        return self._place_of(origin) == self._place and (origin.is_adopted or not self.is_seen(origin))

    def of_own_item(self, origin: Origin, is_corrected: bool) -> Suspicion | None:
        """The step has not asked for it so far. `is_corrected` if a person has redriven or resolved the item since."""
        if self._place_of(origin) != self._place:
            return self._of_other_place(origin, is_own=True)
        may_differ = (self._is_edited(origin) or is_corrected) and not origin.is_kept and not origin.in_child
        if self._is_declared(origin):
            return Suspicion("key", not may_differ, declared="same_key")
        return Suspicion("key", not may_differ) if may_differ or not self.is_seen(origin) else None

    def of_earlier_event(self, origin: Origin) -> Suspicion | None:
        """A subscriber that has not been edited may well choose another key for each event."""
        if origin.name != self._asker.name:
            return self._of_other_place(origin, is_own=True)
        return Suspicion("key") if self._is_edited(origin) and not origin.is_kept else None

    def of_whole_batch(self, origin: Origin) -> Suspicion | None:
        """Any item may own it, and may yet ask for it."""
        if self._place_of(origin) != self._place:
            return self._of_other_place(origin)
        declared: Literal["same_key"] | None = "same_key" if self._is_declared(origin) else None
        if not self._is_edited(origin):
            return Suspicion("key", True, declared=declared) if declared else None
        return Suspicion("key", self.is_seen(origin) or origin.is_kept, True, declared)

    def of_item_that_is_gone(self, origin: Origin, keys_are_reliable: bool, any_remain: bool) -> Suspicion | None:
        """A key that is made from an item's content is not reliable, since any change to the item changes it."""
        if self._place_of(origin) != self._place and self._is_listed(origin):
            return Suspicion("item", True)
        earlier = self._level.graphs.get(origin.seen_in)
        if earlier is None or key_scheme(earlier, origin.owner) != key_scheme(self._level.graph, self._level.node):
            return Suspicion("item_keys", origin.is_kept, declared="same" if origin.owner in self._formerly else None)
        if not keys_are_reliable:
            return Suspicion("item", origin.is_kept)
        if origin.is_kept:
            return None
        return Suspicion("item", any_remain or app_code_of(origin.era) == self._code.app)

    def of_other_visit(self, origin: Origin) -> Suspicion | None:
        if not self._is_of_this_node(origin):
            return self._of_other_place(origin)
        return None if self.is_seen(origin) else Suspicion("lap", True)

    def _of_other_place(self, origin: Origin, is_own: bool = False) -> Suspicion | None:
        is_new = self._is_new_here(origin)
        if origin.name != self._asker.name:
            is_likely = self.has_this_body(origin) or (is_new and not self._is_listed(origin))
            return Suspicion("name", origin.is_kept or not is_likely)
        if not self._is_listed(origin):
            declared: Literal["same"] | None = "same" if self._is_declared(origin) else None
            return Suspicion("node", origin.is_kept and not is_own, declared=declared)
        # Its node still lists it, so it has moved only if that node no longer calls it.
        is_skipped = origin.owner in self._level.skipped
        if not (is_skipped or self._is_edited(origin)):
            return None
        # A node that has listed an effect may never have called it. What it has since taken over does not show that.
        may_have_taken_over = self._level.answer == "same" or origin.owner in self._formerly
        is_new = is_new or (not is_skipped and (self.is_first_call or may_have_taken_over))
        is_likely = is_new and not self.is_seen(origin) and (is_skipped or bool(origin.handler_code))
        declared = "same" if origin.owner in self._formerly and not self.is_seen(origin) else None
        return Suspicion("node", origin.is_kept or not is_likely, declared=declared)

    def _is_declared(self, origin: Origin) -> bool:
        return origin.owner in self._formerly and _recorded_place(origin) not in self._listed

    def _is_of_this_node(self, origin: Origin) -> bool:
        return origin.owner == self._level.node or self._is_declared(origin)

    def _place_of(self, origin: Origin) -> Place:
        """With the node's name as it now is."""
        place, node = _recorded_place(origin), self._level.node
        if not self._is_declared(origin):
            return place
        return place._replace(owner=node, node=place.node if place.in_child else node)

    def _is_listed(self, origin: Origin) -> bool:
        return self._place_of(origin) in self._listed

    def _is_new_here(self, origin: Origin) -> bool:
        """Whether the call's node did not list its effect when `origin` was last asked for."""
        return self._place not in self._earlier_places(origin)

    def _earlier_places(self, origin: Origin) -> Iterator[Place]:
        if graph := self._level.graphs.get(origin.seen_in):
            yield from places_in(graph)

    def _is_edited(self, origin: Origin) -> bool:
        is_this_one = self._place_of(origin)[:3] == self._place[:3]
        node = self._asker[:2] if is_this_one else (origin.workflow, origin.node)
        return origin.handler_code != self._code.handlers.get(node)


def _recorded_place(origin: Origin) -> Place:
    return Place(origin.owner, origin.in_child, origin.node, origin.name)
