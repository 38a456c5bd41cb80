"""Finding a run."""

from datetime import UTC, datetime, timedelta

import pytest
from browsing import looks_right
from playwright.sync_api import expect
from reading_room import DOWN, FLOWS, again, start  # noqa: F401

from fanfold import Refused

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", autouse=True)
def runs(shared, client):
    DOWN.add("bad")
    for run_id, prompt, team in (("march-1", "v1", "a"), ("march-2", "bad", "a"), ("march-3", "v1", "b")):
        start(client, "essay", {"laps": 1, "prompt": prompt}, run_id=run_id, labels={"team": team, "month": "3"})
    DOWN.clear()
    start(client, "shelf", {"laps": 1}, run_id="april")
    shared.sql("UPDATE ns.runs SET created_at = created_at - 10 * 86400 WHERE id IN ('march-1', 'march-3')")
    shared.sql("UPDATE ns.generations SET created_at = created_at - 10 * 86400 WHERE run_id IN ('march-1', 'march-3')")
    again(client, "march-1")
    client.pause_consumer("papers")
    client.wait(client.trigger("papers", {"papers": []}, run_id="may"), until="running")


def lists(page, *ids):
    expect(page.locator("tbody .id")).to_have_count(len(ids))
    assert sorted(page.locator("tbody .id").all_inner_texts()) == sorted(ids)


def test_an_id_may_be_shortened_or_have_spaces_around_it(page):
    for typed, opened in ((" march-2 ", "march-2"), ("apr", "april"), ("april/each/a", "april/each/a")):
        page.goto("/")
        page.get_by_label("Run id").fill(typed)
        page.get_by_role("button", name="Open").click()
        expect(page.locator("h1")).to_have_text(opened)
    page.goto("/run?id=march")
    lists(page, "march-1", "march-2", "march-3")
    assert page.goto("/run?id=mar_h").status == 404


def test_filters_add_up(page):
    def filtered():
        with page.expect_navigation():
            page.get_by_role("button", name="Filter").click()

    page.goto("/")
    page.locator("#count-failed").click()
    page.locator("#count-running").click()
    lists(page, "march-2", "may")
    page.get_by_role("link", name="month=3").click()
    lists(page, "march-2")
    page.locator("#count-succeeded").click()
    page.get_by_role("link", name="team=a").first.click()
    filtered()
    lists(page, "march-1", "march-2")

    page.get_by_role("link", name="Clear").click()
    page.get_by_label("Workflow").select_option("essay")
    page.get_by_label("Ran in the last").select_option("24h")
    filtered()
    lists(page, "march-1", "march-2", "april/each/a", "april/each/b")
    expect(page.locator("#run-march-1 [data-label=Duration]")).not_to_contain_text("d")
    for label, days in (("Or from", 11), ("To, in UTC", 9)):
        page.get_by_label(label).fill(f"{datetime.now(UTC) - timedelta(days):%F}")
    filtered()
    lists(page, "march-1", "march-3")


def test_states_errors_actions_and_every_section_are_on_the_screen(page):
    for path in ("/", "/run?id=march-2", "/letters", "/consumers", "/versions"):
        page.goto(path)
        edges = page.locator("nav a, main :is(.badge, button, .button, td):visible").evaluate_all(
            "all => all.map(each => each.getBoundingClientRect().right)"
        )
        assert len(edges) > 6 and max(edges) <= page.viewport_size["width"], path
        looks_right(page, f"fits-{path[1:4] or 'runs'}")
    assert page.goto("/run?id=" + "x" * 100).status == 404
    looks_right(page, "not-found")


def test_asking_for_children_is_no_filter_by_which_to_delete(client):
    with pytest.raises(Refused, match="Say which runs"):
        client.delete(children=True)
