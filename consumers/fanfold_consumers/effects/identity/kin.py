"""Whether a call repeats an effect of a subject that has gone, or one that has moved to or from a subscriber."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

from fanfold_consumers.effects.calls import EffectCall, StepEffects
from fanfold_consumers.effects.identity.suspects import Suspects, Vantage
from fanfold_consumers.effects.identity.suspicion import Suspicion
from fanfold_consumers.ports.history import Origin, Recorded
from fanfold_consumers.ports.subjects import KinEffect
from fanfold_consumers.step.gone_subjects import WORTH_SHARING, Gone, Kin, Memo
from fanfold_schemas.causes.effect_identity import Change, MayBeRepeat
from fanfold_schemas.commands import Identity
from fanfold_schemas.effects.rows import EffectRow


def verdict_among_kin(
    call: EffectCall, vantage: Vantage, era: str, answer: Identity | None
) -> EffectRow | MayBeRepeat | None:
    """The earlier effect that the call is, or why a person must say. None if it is a new one. It blocks."""
    kin, request, asked = Kin.of(call.execution), call.request, StepEffects.of(call.execution).asked
    suspects = sorted(_suspects(kin, vantage, era, request.name), key=lambda each: each.suspicion.only_if_alike)
    likely = [each for each in suspects if not each.suspicion.only_if_alike]
    alike = [(each, row) for each in suspects for row in each.with_arguments(request.arguments, asked)]
    # A key of its own names an effect whatever has become of its item, as it does in a run.
    if request.key and (named := [row for each, row in alike if each in likely and row.key == request.key]):
        return named[0]
    if answer == "new":
        kin.note_replaced()
        return None
    if answer == "same":
        items = _items([(each.lap, each.key) for each in kin.lineage.path] if kin.lineage else [])
        rows = [row for _, row in alike]
        for each in likely:
            rows = rows or (each.with_key(request.key, asked) if request.key else each.of_item(items, bytes, asked))
        if rows:
            return rows[0]
    for each, row in alike or ((each, row) for each in likely if (row := each.any(asked))):
        earlier = row.id, row.name, row.key, each.origin.owner
        return MayBeRepeat(
            call.execution.root_run_id, request.name, request.key, each.suspicion.change, *earlier, answer == "same"
        )
    return None


def _items(stops: Sequence[tuple[int, str]]) -> str:
    """What a subject has in common with the one that it was before its event or a node's name changed."""
    return repr([stop for stop in stops if stop != (1, "")])


def _suspects(kin: Kin, vantage: Vantage, era: str, name: str) -> Iterator[Suspects]:
    execution, lineage = kin.execution, kin.lineage
    for gone in kin.gone:
        yield from gone.memo.get(name, partial(_of_subjects, kin, vantage, name, gone))
    tree = lineage.path[0].run_id if lineage else execution.root_run_id
    place = tree, lineage.rerun_at if lineage else era, execution.handler.workflow, name
    if lineage:
        yield from _moved(vantage, place, "run", partial(kin.history.dropped_effects, lineage.path[0], name))
    subscription = vantage.services.app.subscriptions.get(execution.handler.workflow)
    if not (subscription and subscription.is_new):
        yield from _moved(vantage, place, "subscriber", partial(kin.history.of_former_makers, tree, name))


def _of_subjects(kin: Kin, vantage: Vantage, name: str, gone: Gone) -> list[Suspects]:
    by_id = {subject.id: subject for subject in gone.subjects}
    effects = kin.history.effects_of(list(by_id), name)
    items = [_items([stop[1:] for stop in by_id[each.owner].stops]) for each in effects]
    nodes = "/".join(node for node, _ in gone.subjects[0].nodes if node)
    return _as_suspects(vantage, Suspicion(gone.change, gone.only_if_alike), nodes, effects, items)


def _moved(vantage: Vantage, place: object, change: Change, read: Callable[[], list[KinEffect]]) -> list[Suspects]:
    memo = vantage.services.surveys.get((place, change), Memo)
    effects = memo.get("effects", read)
    if len(effects) < WORTH_SHARING:
        vantage.services.surveys.forget((place, change))
    maker = effects[0].owner if effects else ""
    return memo.get("suspects", lambda: _as_suspects(vantage, Suspicion(change), maker, effects, [""] * len(effects)))


def _as_suspects(
    vantage: Vantage, suspicion: Suspicion, node: str, effects: list[KinEffect], items: list[str]
) -> list[Suspects]:
    origin = Origin(node, 1, 0, False, "", node, "", False, False, "", "", "")
    members = [Recorded(origin, item, "", each.id, each.asked_at) for each, item in zip(effects, items, strict=True)]
    return [Suspects(vantage, origin, suspicion, members, True)] if members else []
