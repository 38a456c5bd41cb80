"""Who can reach the console, and what they can do there."""

import os
import socket
import sys
import time
from base64 import b64decode
from http.client import HTTPResponse

import pytest
from apps.console_claims import console
from harness import Cluster, namespace_on, until

from fanfold import FanfoldError
from fanfold.console import app, sign_in
from fanfold.console.server import serving
from fanfold.http_api import access, exports, operations, queries, watching
from fanfold.http_api.access import Access, Visitor, access_for
from fanfold.http_api.socket_owners import is_held_by_own_process, may_be_another_user

OPERATOR, READER = "operator-" * 3, "reader-" * 3


def bearer(token):
    return {"authorization": f"Bearer {token}"}


@pytest.fixture(scope="module")
def empty(servers):
    with namespace_on(servers, partitions=1) as settings:
        yield settings


@pytest.fixture(scope="module")
def unlocked(empty):
    with console(empty) as http:
        yield http


@pytest.fixture(scope="module")
def locked(empty):
    with console(empty, operator_token=OPERATOR, read_token=READER, host_names=("console.test",)) as http:
        yield http


@pytest.fixture(autouse=True)
def no_tokens(monkeypatch, locked):
    monkeypatch.delenv("FANFOLD_CONSOLE_TOKEN", raising=False)
    monkeypatch.delenv("FANFOLD_CONSOLE_READ_TOKEN", raising=False)
    locked.cookies.clear()


@pytest.mark.parametrize(("host", "names"), [("0.0.0.0", ()), ("::", ()), ("", ()), ("127.0.0.1", ["console.test"])])
def test_any_address_but_loopback_needs_a_token(host, names, monkeypatch):
    with pytest.raises(FanfoldError, match="needs a token"):
        access_for(host, names)
    monkeypatch.setenv("FANFOLD_CONSOLE_READ_TOKEN", READER)
    assert access_for(host, names).by_token(READER, "ada") == Visitor("ada", operates=False)
    assert access_for(host, names).by_token("", "ada") is None


def test_tokens_must_be_long_and_differ(monkeypatch):
    monkeypatch.setenv("FANFOLD_CONSOLE_TOKEN", "secret")
    with pytest.raises(FanfoldError, match="at least 16"):
        access_for("127.0.0.1")
    monkeypatch.setenv("FANFOLD_CONSOLE_TOKEN", OPERATOR)
    monkeypatch.setenv("FANFOLD_CONSOLE_READ_TOKEN", OPERATOR)
    with pytest.raises(FanfoldError, match="needs its own"):
        access_for("127.0.0.1")


def test_a_port_in_use_is_explained(empty, unlocked):
    with (
        pytest.raises(FanfoldError, match="Choose another"),
        serving(empty, Access(), "127.0.0.1", unlocked.base_url.port),
    ):
        pass


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux lets a socket change its owner.")
def test_without_a_token_other_users_of_the_machine_are_refused(unlocked, monkeypatch):
    def status(link, path, header="Accept: */*"):
        link.sendall(f"GET {path} HTTP/1.1\r\nHost: localhost\r\n{header}\r\n\r\n".encode())
        (response := HTTPResponse(link)).begin()
        response.read()
        return response.status

    server = unlocked.base_url.host, unlocked.base_url.port
    with socket.create_connection(server) as own, socket.create_connection(server) as other:
        assert status(own, "/api/runs") == status(own, "/") == 200
        if os.geteuid():
            monkeypatch.setattr(os, "geteuid", lambda: -1)
        else:
            os.fchown(other.fileno(), 65534, -1)
        forged = "X-Forwarded-For: {}:{}".format(*own.getsockname())
        assert [status(other, *each) for each in (["/"], ["/api/runs", forged], ["/healthz"])] == [403, 403, 200]
        closed = own.getsockname()
    assert may_be_another_user(closed, server)


def test_a_connection_is_found_among_the_users_own_processes(unlocked, monkeypatch):
    server = unlocked.base_url.host, unlocked.base_url.port
    with socket.create_connection(server) as link:
        client = link.getsockname()
        assert is_held_by_own_process(client, server)
        with monkeypatch.context() as patch:
            patch.setattr(os, "geteuid", lambda: -1)
            assert not is_held_by_own_process(client, server)
    assert not is_held_by_own_process(client, server)


def test_only_known_host_names_are_answered(unlocked, locked):
    def status(http, host, path="/", **headers):
        return http.get(path, headers={"host": host, **headers}).status_code

    assert [status(unlocked, host) for host in ("localhost:8321", "[::1]:1", "127.0.0.1")] == [200] * 3
    assert [status(unlocked, host) for host in ("other.test", "localhost.other.test", "[")] == [421] * 3
    assert status(unlocked, "other.test", **bearer("anything")) == 421
    assert [status(locked, host, "/login") for host in ("Console.test:443", "other.test")] == [200, 421]
    assert status(locked, "console:8321", "/metrics", **bearer(READER)) == 200
    assert status(locked, "console:8321", "/healthz") == 200


@pytest.mark.parametrize("path", ["/api/letters/discard", "/do/letters", "/login"])
def test_another_page_cannot_post(unlocked, path):
    def post(headers):
        return unlocked.post(path, json={}, headers=headers).text

    for headers in ({"origin": "http://other.test"}, {"origin": "null"}, {"sec-fetch-site": "same-site"}):
        assert "Another web page" in post(headers)
    assert "Another web page" not in post({"origin": str(unlocked.base_url).rstrip("/")})


def test_every_route_needs_a_token_and_every_action_the_operators(locked):
    pages = [each for each in app.PAGES if each is not sign_in]
    routes = [route for each in (*pages, exports, operations, queries, watching) for route in each.router.routes]
    assert len(routes) > 50
    for route in routes:
        if "GET" in route.methods:
            assert locked.get(route.path).status_code == (401 if route.path.startswith("/api/") else 303)
        elif route.path != "/signals/{token}":
            statuses = [
                locked.post(route.path, headers=headers).status_code for headers in ({}, bearer("x"), bearer(READER))
            ]
            assert statuses == [401, 401, 403], route.path
    assert locked.get("/metrics").status_code == 401
    assert locked.get("/api/runs", headers=bearer(READER)).json() == {"items": [], "next": None}
    assert locked.post("/api/consumer/pause", json={"name": "x"}, headers=bearer(OPERATOR)).status_code == 404


def test_a_session_has_its_tokens_rights_and_ends(locked, monkeypatch):
    assert locked.post("/login", data={"name": "ada", "token": "wrong"}).status_code == 403
    response = locked.post("/login", data={"name": "ada", "token": READER, "next": "//other.test"})
    assert response.headers["location"] == "/"
    assert "HttpOnly" in response.headers["set-cookie"]
    cookie = locked.cookies[access.COOKIE]
    assert READER not in cookie
    assert "ada · read only" in locked.get("/").text
    assert locked.post("/do/consumer", data={"name": "x", "action": "pause"}).status_code == 403
    locked.post("/logout")
    assert locked.get("/").status_code == 303

    assert Access(OPERATOR, READER).by_cookie(cookie) == Visitor("ada", operates=False)
    assert Access(OPERATOR, READER + "new").by_cookie(cookie) is None
    assert Access(OPERATOR, READER).by_cookie(cookie[:-2]) is None
    later = time.time() + access.SESSION_SECONDS + 1
    monkeypatch.setattr(time, "time", lambda: later)
    assert Access(OPERATOR, READER).by_cookie(cookie) is None


def test_a_reader_cannot_take_a_signal_token_from_a_payload(empty, locked, tmp_path):
    token = f"fft_{'0' * 32}abc"
    with Cluster(empty, tmp_path) as cluster:
        cluster.orchestrator()
        cluster.produce(cluster.names.signals, f"not JSON: {token}".encode())
        [letter] = until(cluster.client.letters)
    for who, sees in ((OPERATOR, True), (READER, False)):
        page, detail = (
            locked.get(f"{path}?id={letter.id}", headers=bearer(who)) for path in ("/letter", "/api/letter")
        )
        assert "not JSON: fft_" in page.text
        assert (token in page.text, token.encode() in b64decode(detail.json()["record_base64"])) == (sees, sees)


@pytest.mark.parametrize("path", ["/", "/letters", "/approvals", "/effects", "/nodes", "/consumers", "/run?id=<b>"])
def test_pages_allow_nothing_from_elsewhere(unlocked, path):
    response = unlocked.get(path)
    assert response.status_code == (404 if "<" in path else 200)
    assert "default-src 'none'" in response.headers["content-security-policy"]
    assert "frame-ancestors 'none'" in response.headers["content-security-policy"]
    assert "://" not in response.text
    assert "&lt;b&gt;" in response.text or "<" not in path
