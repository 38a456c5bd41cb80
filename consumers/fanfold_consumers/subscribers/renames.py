"""Keeps a renamed subscriber from being taken for a new one, which would act on its topic's whole history again."""

from typing import NamedTuple

from fanfold_consumers.app import App, Handler, Subscription
from fanfold_foundation.postgres import Session
from fanfold_schemas.causes.effect_identity import IdentityChanged, MayBeRenamed
from fanfold_schemas.errors import WorkflowError
from fanfold_topics.admin import Admin
from fanfold_topics.names import Names
from fanfold_topics.positions import known_positions

_KNOWN = """
    SELECT k.name, k.identity, k.topic, k.effects, k.replaced, s.consumer, coalesce(s.first_offsets, '{}')
    FROM ns.known_subscribers k LEFT JOIN ns.subscriptions s USING (name) ORDER BY k.name"""
_REMEMBER = """
    INSERT INTO ns.known_subscribers AS k (name, identity, topic, effects) VALUES (%s, %s, %s, %s::text[])
    ON CONFLICT (name) DO UPDATE SET topic = excluded.topic, effects = excluded.effects, replaced = false,
        earlier_effects = ARRAY(SELECT DISTINCT unnest(k.effects || k.earlier_effects))"""
_REPLACE = """
    WITH gone AS (UPDATE ns.known_subscribers SET replaced = true WHERE identity = %s AND name <> %s RETURNING name)
    DELETE FROM ns.subscriptions WHERE name IN (SELECT name FROM gone)"""


class _Known(NamedTuple):
    name: str
    identity: str
    topic: str
    effects: list[str]
    replaced: bool
    consumer: str | None
    """None unless it is still registered."""
    first_offsets: list[int]


def check_subscribers(session: Session, app: App, workflows: set[str], names: Names) -> None:
    """For those of `workflows` that are subscribers. Raises `WorkflowError` if one might repeat another's work."""
    known = {each.name: each for each in _known(session)} if app.subscriptions else {}
    taken = {each.identity for each in app.subscriptions.values()}
    if len(taken) < len(app.subscriptions):
        raise WorkflowError("Two subscribers claim one name through formerly=. Only one can go on from it.")
    for subscription in (app.subscriptions[name] for name in sorted(workflows & app.subscriptions.keys())):
        if own := known.get(subscription.name) or known.get(subscription.identity):
            if own.identity != subscription.identity:
                raise WorkflowError(IdentityChanged(subscription.name, own.identity))
        elif not subscription.is_new:
            others = (each for each in known.values() if not each.replaced and each.identity not in taken)
            for other in (each for each in others if each.topic == subscription.topic_in(names)):
                if _may_repeat(_handler(app, subscription), other):
                    raise WorkflowError(MayBeRenamed(subscription.name, other.identity))


def _may_repeat(handler: Handler, other: _Known) -> bool:
    """Another app's subscriber to the same topic is suspect only if the two have a name in common."""
    can_act = handler.effects or any(binding.kind == "context" for binding in handler.bindings)
    is_alike = other.name.endswith(f".{handler.node}") or any(each.name in other.effects for each in handler.effects)
    return bool(can_act) and (other.consumer == handler.consumer or is_alike)


def remember(session: Session, app: App, subscription: Subscription, names: Names) -> None:
    """It replaces any other with its identity: the one that it was, or after a rollback the one that it became."""
    effects = [effect.name for effect in _handler(app, subscription).effects]
    session.execute(_REMEMBER, [subscription.name, subscription.identity, subscription.topic_in(names), effects])
    session.execute(_REPLACE, [subscription.identity, subscription.name])


def inherited_offsets(
    session: Session, admin: Admin, subscription: Subscription, names: Names, partitions: int
) -> list[int] | None:
    """Where the subscriber that it replaces has got to. None if there is none."""
    topic = subscription.topic_in(names)
    for each in _known(session) if subscription.formerly else ():
        if (each.identity, each.topic, each.replaced) == (subscription.identity, topic, False):
            places = [(topic, n) for n in range(partitions)]
            committed = known_positions(session, admin, names.subscription_group(each.name), places)
            began = dict(enumerate(each.first_offsets))
            return [committed.get((topic, n), began.get(n, 0)) for n in range(partitions)]
    return None


def _known(session: Session) -> list[_Known]:
    return list(map(_Known._make, session.rows(_KNOWN)))


def _handler(app: App, subscription: Subscription) -> Handler:
    return app.handlers[subscription.name, app.graphs[subscription.name].nodes[0].name]
