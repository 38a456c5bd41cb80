"""The console's pages and forms over HTTP: effects in doubt, activity, causes, and diffs that take a while."""

import html
import re

import pytest
from apps.console_claims import DOWN, FLOWS, batch, console
from apps.effects_harness import job, open_shop
from apps.effects_shop import shop
from harness import until
from version_flows import quotes, version_of


@pytest.fixture(scope="module")
def served(servers, tmp_path_factory):
    with open_shop(servers, tmp_path_factory.mktemp("pages")) as served:
        served.cluster.worker(*FLOWS, shop)
        yield served


@pytest.fixture(scope="module")
def http(served):
    with console(served.cluster.settings) as http:
        yield http


def text_of(response):
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", response.raise_for_status().text)).split())


def reach(client, workflow, input, status):
    return client.wait(client.trigger(workflow, input), until=status, timeout=60)


@pytest.mark.parametrize(("verdict", "writes", "output"), [("made", 1, 7), ("not_made", 2, 2)])
def test_an_effect_in_doubt_is_settled_with_its_form(served, http, verdict, writes, output):
    served.reset()
    served.receiver.plan("book x", "drop")
    run = served.run("shop", job(a="book x"), "blocked")
    assert served.client.get(run).why.count("is in doubt") == 1
    assert "Settle effects" in text_of(http.get("/run", params={"id": run}))
    page = http.get("/effects")
    assert "Find out whether it was made." in text_of(page)
    assert re.findall(r'name="verdict" value="(\w+)"', page.text) == ["made", "not_made"]
    form = {"id": re.search(r'name="id" value="(\d+)"', page.text)[1], "field": "7", "why": "asked them"}

    refused = http.post("/do/effect", data=form | {"verdict": "made", "field": "{"})
    assert (refused.status_code, "not a whole number" in refused.json()["errors"]["field"]) == (422, True)
    http.post("/do/effect", data=form | {"verdict": verdict}).raise_for_status()
    served.client.wait(run, until="succeeded", timeout=60)
    assert (len(served.receiver.writes), served.client.output(run, "act")) == (writes, [[output]])
    assert "No effect awaits a person" in text_of(http.get("/effects"))


def test_a_cancel_is_in_the_activity_and_a_pause_is_said_once(served, http):
    run = reach(served.client, "claims", batch("one", "two"), "waiting").id
    served.client.pause(run)
    assert served.client.get(run).why == "Paused."
    http.post("/do/run", data={"run_id": run, "action": "cancel", "why": "sent twice"}).raise_for_status()
    activity = text_of(http.get("/run", params={"id": run})).partition("Activity")[2]
    assert re.match(r" Cancel by \S+ \(console\): sent twice .* Pause ", activity), activity


def test_why_says_each_cause_once(served):
    client = served.client
    DOWN.update({"down-0", "down-1"})
    why = reach(client, "claims", batch("one", "two", "three", name="down"), "blocked").why
    DOWN.clear()
    assert why.startswith("2 of 3 items failed in 'extract'.\n2 exhausted dead letters at extract: TimeoutError")
    assert why.count("did not answer") == 1

    run = reach(client, "translate", {"id": "a", "text": "b"}, "waiting").id
    client.signal(run, "proofread", "good")
    assert client.get(run).why == "proofread waits for 2 signals, and has 1."


def test_a_letters_buttons_are_its_remedies(served, http):
    def buttons(letter):
        return re.findall(r'name="action" value="(\w+)"', http.get("/letter", params={"id": letter.id}).text)

    DOWN.update({"gone-0", "gone-1"})
    run = reach(served.client, "claims", batch("one", "two", "three", name="gone"), "blocked").id
    DOWN.clear()
    first, _ = served.client.letters(run_id=run)
    assert buttons(first) == ["redrive", "retry", "discard", "input", "output"]
    served.client.discard(first.id, why="a duplicate")
    assert buttons(first) == []


def complete(http, run, **query):
    def ask():
        response = http.get("/api/run/diff", params={"run_id": run, **query}).raise_for_status()
        return response.status_code == 200 and response.json()

    return until(ask)


def test_a_slow_diff_is_answered_later_and_then_in_pages(served, http):
    client = served.client
    run = reach(client, "claims", batch("one", "two", "three"), "waiting").id
    client.signal(run, "review", {"next": "reject"})
    client.wait(run, until="succeeded", timeout=60)
    client.pause_consumer("extractors")
    client.rerun(run, set={"prompt": "v2"}, shadow=True)
    assert complete(http, run, node="extract")["changed"] == 0
    client.resume_consumer("extractors")
    client.wait(run, generation=2, timeout=60)
    assert complete(http, run, node="extract")["changed"] == 3

    with served.cluster.database.session() as session, session.transaction():
        session.execute("LOCK TABLE ns.items")
        page, api = http.get("/diff", params={"id": run}), http.get("/api/run/diff", params={"run_id": run})
    assert [(each.status_code, each.headers["retry-after"]) for each in (page, api)] == [(202, "1")] * 2
    assert ("Comparing" in page.text, "data-live" in page.text) == (True, True)

    whole = complete(http, run)["changes"]
    assert [change["key"] for change in whole] == [change.key for change in client.diff(run).changes]
    assert [each for n in range(len(whole) + 1) for each in complete(http, run, offset=n, limit=1)["changes"]] == whole
    assert "v2 : three" in text_of(http.get("/diff", params={"id": run}))


def test_a_sample_is_shown_as_one_and_promoted_on_its_page_or_in_the_api(served, http):
    client, asked = served.client, {"run_id": "sampled"}
    http.post(
        "/api/runs", json=asked | {"workflow": "claims", "input": batch("a", "b", "c"), "sample": 1}
    ).raise_for_status()
    client.wait("sampled", timeout=60)
    assert "sampled claims succeeded sample" in text_of(http.get("/"))
    page = http.get("/run", params={"id": "sampled"})
    assert ("Generation 1 is a sample" in text_of(page), 'id="promote-form"' in page.text) == (True, True)
    assert http.post("/api/run/rerun", json=asked).json()["code"] == "only_sampled"
    assert http.post("/api/run/rerun", json=asked | {"sample": 0}).status_code == 422
    client.wait(
        "sampled", generation=http.post("/api/run/rerun", json=asked | {"sample": 2}).json()["generation"], timeout=60
    )
    assert http.get("/api/run/projection", params=asked).json()["lists"] == [
        {"node": "extract", "taken": 2, "total": 3}
    ]
    assert [each["items"] for each in http.get("/api/run/compare", params=asked).json()] == [1, 2]
    assert complete(http, "sampled")["added"] == 0
    assert "Not sampled" in text_of(http.get("/diff", params={"id": "sampled"}))
    http.post("/do/run", data=asked | {"action": "promote", "generation": 2}).raise_for_status()
    assert client.wait("sampled", until="waiting", timeout=60).node("extract").succeeded == 3
    assert http.post("/api/run/promote", json=asked).json()["code"] == "cannot_promote"


def test_a_live_diff_follows_the_run(served, http):
    client = served.client
    run = reach(client, "claims", batch("one", "two"), "waiting").id
    client.signal(run, "review", {"next": "reject"})
    client.wait(run, until="succeeded", timeout=60)
    client.pause_consumer("extractors")
    client.rerun(run, set={"prompt": "v2"})
    assert complete(http, run, node="extract")["changed"] == 0
    client.resume_consumer("extractors")
    client.wait(run, until="waiting", timeout=60)
    until(lambda: complete(http, run, node="extract")["changed"] == 2)


def test_versions_are_listed_and_made_current_on_their_page_and_in_the_api(served, http):
    old, new, client = quotes("total"), quotes("amount"), served.client
    served.cluster.worker(old)
    reach(client, "quotes", [1], "waiting")
    client.deploy(new)
    page = http.get("/versions", params={"workflow": "quotes"})
    assert f"{version_of(old)} still needed The current code cannot serve 1 live run" in text_of(page)
    form = {"workflow": "quotes", "version": re.search(r'name="version" value="(\w+)"', page.text)[1]}
    http.post("/do/deploy", data=form).raise_for_status()
    listed = http.get("/api/versions", params={"workflow": "quotes"}).json()
    assert [(it["version"], it["current"]) for it in listed] == [(version_of(new), False), (version_of(old), True)]

    report = http.post("/api/deploy", json={"workflow": "quotes", "version": version_of(new)}).json()
    [cause] = report["workflows"][0]["stranded"]
    moved = http.post("/api/runs/rerun", json=cause["remedies"][1]["arguments"]).json()
    assert moved["started"] == dict.fromkeys(cause["fields"]["examples"], 2) != {}
    assert http.post("/api/deploy", json={"workflow": "app.py"}).status_code == 400
