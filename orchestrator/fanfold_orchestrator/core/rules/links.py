"""Which of the signal tokens that earlier generations handed out no longer answer.

A step is told, so that an effect which delivered such a token counts as changed, and someone gets the new one.
"""

import sys
from bisect import bisect_left
from functools import partial

from fanfold_orchestrator.core.model import Generation, Visit
from fanfold_orchestrator.core.rules import questions
from fanfold_schemas.tokens import Grant, Lapse

_SPENT_TOKENS_LISTED = 64
"""Every record of a fan-out repeats the list."""


def spent_tokens(generation: Generation, node: str, number: int, since: int = 1) -> set[str]:
    """The digests of the tokens that answered one visit in the earlier generations from `since` on."""
    return {token for visit in questions.askings(generation, node, number, since - 1) for token in _tokens(visit)}


def _tokens(visit: Visit) -> set[str]:
    return {signal["token"] for signal in visit.result.signals if signal["token"]}


def lapses(generation: Generation, maker: str) -> dict[str, Lapse]:
    """By wait, for the tokens of the visit that is open or comes next. `maker` is the node that is to be told."""
    waits = (spec.name for spec in generation.spec.nodes if spec.kind == "wait" and not spec.is_timer)
    found = {name: _lapse(generation, name, maker) for name in waits}
    return {name: lapse for name, lapse in found.items() if lapse["through"] or lapse["corrections"] or lapse["spent"]}


def _lapse(generation: Generation, node: str, maker: str) -> Lapse:
    number = sum(visit.state != "open" for visit in generation.visits_to(node)) + 1
    lapse = Lapse(visit=number, through=0, corrections={}, spent=[])
    askings = {visit.generation: visit for visit in questions.askings(generation, node, number)}
    standing = _tokens(askings[max(askings)]) if askings and (generation.scope or {}).get("start") != node else set()
    spent, counts = set[str](), range(questions.corrections_in(generation) + 1)
    # Each generation is compared with the next that asked, so a long history is read once.
    origin = asker = generation
    while origin.base is not None:
        origin = generation.run.generations[origin.base]
        grant = Grant(generation.run_id, node, origin.number, number, f"{maker}/", lap=sys.maxsize)
        if needed := bisect_left(counts, True, key=partial(_answers, grant, asker)):
            lapse["corrections"][str(origin.number)] = needed
        if visit := askings.get(origin.number):
            more = _tokens(visit) - standing
            if needed == len(counts) or len(spent | more) > _SPENT_TOKENS_LISTED:
                lapse["corrections"].pop(str(origin.number), None)
                lapse["through"] = origin.number
                break
            asker, spent = origin, spent | more
    lapse["spent"] = sorted(spent)
    return lapse


def _answers(grant: Grant, generation: Generation, corrections: int) -> bool:
    return questions.carried(grant._replace(corrections=corrections), generation) is not None
