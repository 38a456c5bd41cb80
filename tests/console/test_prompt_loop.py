"""From a sample to its projection, a comparison, a diff and a promotion."""

import pytest
from batch_server import BatchServer
from browsing import HTML, comes_to_show, looks_right
from harness import until
from openai import OpenAI
from playwright.sync_api import expect
from reading_room import DOWN, again, stack, start
from reading_room import FLOWS as READING_ROOM

import fanfold
from fanfold.presentation.links import link

pytestmark = pytest.mark.slow

overnight = fanfold.Workflow("overnight", input=list[str], owner="library", respond_within="4h")


@overnight.fanout(over="input", defer=True)
def ask_later(url: str) -> str:
    llm = OpenAI(base_url=f"{url}/v1", http_client=fanfold.http_client())
    return llm.chat.completions.create(model="gpt-4o-mini", messages=[{"role": "user", "content": "hi"}]).model


FLOWS = (*READING_ROOM, overnight)


def test_a_sample_is_projected_compared_and_promoted(page, client):
    page.on("dialog", lambda dialog: dialog.accept())
    run = start(client, "papers", stack(*(f"paper number {n}" for n in range(40))), sample=10)
    page.goto(link("/run", id=run))
    expect(page.locator("#projection")).to_contain_text("from 10 of 40 items in summarise")
    expect(page.locator("#projection")).to_contain_text("$0.00018")
    expect(page.locator("#projection")).to_contain_text("Cost to promote")
    expect(page.locator("#obstacle")).to_have_count(0)
    looks_right(page, "sample")
    page.locator("section.card", has_text="score of summarise").get_by_role("link", name="Mean").click()
    expect(page.locator("td[data-label=brief]")).to_have_text("1 (10 scored)")
    page.go_back()
    wordy = again(client, run, set={"prompt": "v2 and at length"}, sample=10)
    terse = again(client, run, set={"prompt": "v3"}, sample=20)
    page.reload()
    page.get_by_role("link", name="Generations").click()
    expect(page.locator("td[data-label=brief]")).to_have_text(["1 (20 scored)", "0 (10 scored)", "1 (10 scored)"])
    expect(page.locator("td[data-label='Whole job']")).to_have_text(["about $0.00018"] * 3)
    expect(page.locator(f"#input-{wordy} ins")).to_have_text("v2 and at length")
    looks_right(page, "compare")
    page.locator(f"#generation-{wordy}").get_by_role("link", name="Diff with 1").click()
    expect(page.locator("#scores .badge")).to_have_text("worse")
    looks_right(page, "diff-scores")

    page.get_by_role("link", name="Generations").click()
    page.locator(f"#generation-{terse}").get_by_role("button", name="Promote").click()
    page.wait_for_url("**/run?*generation=4*")
    comes_to_show(page, "#status", "succeeded")
    assert client.output(run, "summarise")[39]["summary"] == "PAPER NUMBER 39 V3"
    page.get_by_role("link", name="Generations").click()
    expect(page.locator("#generation-4")).to_contain_text("live")
    expect(page.get_by_role("button", name="Promote")).to_have_count(0)
    page.goto(link("/run", id=run, generation=terse))
    expect(page.locator("#projection dt")).to_have_text(["Tokens", "Cost", "Time"])
    for address in (page.url, link("/diff", id=run, a=1, b=wordy)):
        page.goto(address)
        expect(page.locator("#obstacle")).to_contain_text("cannot be promoted: the run has had another live generation")
    looks_right(page, "diff-outdated")


def test_regressions_come_first_and_a_changed_word_is_marked_in_a_long_value(page, client, shared):
    page.on("dialog", lambda dialog: dialog.accept())
    run = start(client, "papers", stack("Water damage in the kitchen. " * 400, HTML[:23], "a b c d", "fails"))
    DOWN.add("v2 now p3")
    shadow = again(client, run, set={"prompt": "v2 now"}, shadow=True)
    DOWN.clear()
    with shared.database.session() as session, session.transaction():
        session.execute("LOCK TABLE ns.items")  # stands for a diff that takes long
        assert page.goto(link("/diff", id=run, node="summarise")).status == 202
        looks_right(page, "comparing")
    comes_to_show(page, "#changes", "TimeoutError")
    changes = page.locator("#changes article")
    expect(changes.locator("header .mono")).to_have_text(["p3", "p2", "p0", "p1"])
    expect(changes.locator(".badge")).to_have_text(["worse", "worse", "changed", "changed"])
    expect(changes.first.locator(".after.failure")).to_contain_text("failed: TimeoutError: no answer for p3")
    expect(changes.first.locator(".before")).to_contain_text("FAILS V1")
    expect(changes.nth(1)).to_contain_text("brief 1 → 0")
    expect(changes.nth(2).locator("del").first).to_have_text("V1")
    expect(changes.nth(2).locator("ins").first).to_have_text("V2 NOW")
    expect(page.locator("main img")).to_have_count(0)
    looks_right(page, "diff")
    page.get_by_role("button", name="Promote").click()
    page.wait_for_url(f"**/run?*generation={shadow + 1}*")


def test_deferred_batches_show_on_the_generation_that_sent_them(page, client):
    with BatchServer(seconds=None) as provider:
        run = client.trigger("overnight", [provider.url])
        until(lambda: provider.jobs)
        page.goto(link("/run", id=run))
        comes_to_show(page, "#batches", provider.jobs[0].id)
        expect(page.locator("#why h2")).to_have_text("What it is waiting for")
        looks_right(page, "batches")
        provider.seconds = 0
        client.wait(run, timeout=60)
        comes_to_show(page, "#batches", "completed")
        page.goto(link("/run", id=run, generation=again(client, run)))
        expect(page.locator("#batches")).to_have_count(0)
