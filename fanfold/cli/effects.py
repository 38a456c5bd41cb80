"""Commands on the ledger of effects."""

from typing import Annotated, Literal

from cyclopts import Parameter

from fanfold.cli.connection import command_client
from fanfold.cli.options import By, Json, JsonText, Limit, Since, Why, read_json
from fanfold.cli.terminal import say_if_more, write, write_json, write_table
from fanfold.client.clients import Client
from fanfold.presentation.formats import ago, compact


def list_effects(
    *,
    run: Annotated[str | None, Parameter(help="Includes its children.")] = None,
    workflow: str | None = None,
    node: str | None = None,
    consumer: str | None = None,
    state: Annotated[list[str] | None, Parameter(help="Such as made, in_doubt or manual. May be repeated.")] = None,
    since: Since = None,
    all: Annotated[bool, Parameter(help="Without --run or --state, also those that await nobody.")] = False,
    after: int | None = None,
    limit: Limit = 50,
    json: Json = False,
) -> None:
    needs_person = not (all or run or state)
    with Client() as client:
        page = client.effects(
            run,
            workflow=workflow,
            node=node,
            consumer=consumer,
            state=state,
            needs_person=needs_person,
            since=since,
            after=after,
            limit=limit,
        )
    if json:
        write_json(page)
    else:
        rows = [
            (e.id, e.run_id, e.node, e.name, e.key, e.state, ago(e.claimed_at), compact(e.arguments, 50), e.what_to_do)
            for e in page
        ]
        headings = "effect", "run", "node", "name", "key", "state", "claimed", "arguments", "what to do"
        write_table(headings, rows, "No effect awaits a person." if needs_person else "No effects.")
    say_if_more([effect.id for effect in page], limit)


def resolve(
    effect: int,
    verdict: Literal["made", "not_made", "undone", "kept"],
    /,
    *,
    result: JsonText = None,
    by: By = None,
    why: Why = "",
    json: Json = False,
) -> None:
    value = None if result is None else read_json(result, "--result")
    with command_client() as client:
        run_id = client.resolve_effect(effect, verdict, value, by=by, why=why)
        if json:
            write_json({"effect": effect, "verdict": verdict, "run_id": run_id})
        else:
            write(f"The effect {effect} is recorded as {verdict}.")
        client.say_how_to_continue([run_id])
