"""Named keys, and the rights that `clients` gives them."""

import copy
import json
import sys

import httpx
import pytest

from llamasup.config.routes import CANONICAL_PATHS
from llamasup.protocol.headers import FORWARD_HEADER
from tests.rig import batches
from tests.rig.daemon import CHAT_PATH, chat_body, error_of, gpu, presets, served_by
from tests.rig.fleet import KEY, two_hosts
from tests.rig.ports import free_port
from tests.rig.surface import ROUTE_SPY
from tests.rig.waiting import eventually

FORBIDDEN = 403, "forbidden"


def key_of(name):
    return {"Authorization": f"Bearer key-of-{name}"}


def with_keys(daemon, *names):
    (daemon.folder / "keys").write_text(f"{KEY}\n" + "".join(f"key-of-{name} {name}\n" for name in names))
    return daemon


def as_client(daemon, name):
    """Returns the same daemon, as this client reaches it."""
    seen = copy.copy(daemon)
    seen.http = httpx.Client(base_url=daemon.url, headers=key_of(name), timeout=90, trust_env=False, verify=False)
    return seen


def test_keys_are_added_listed_and_removed(start, upstream):
    daemon = start(key=KEY, servers={"up": upstream().server()}, clients={"kid": {"models": "up/m", "may_swap": False}})
    file = daemon.folder / "keys"
    before = file.read_bytes()
    header = {"Authorization": f"Bearer {daemon.cli('key', 'add', 'kid').stdout.strip()}"}
    assert served_by(daemon.chat("up/m", headers=header)) == "up/m"
    assert "has a key already" in daemon.cli("key", "add", "kid").stderr

    listed = daemon.cli_json("key", "list")
    assert [(row["name"], row["admin"], row["models"]) for row in listed["keys"]] == [
        (None, True, None),
        ("kid", False, ["up/m"]),
    ]
    assert KEY not in json.dumps(listed)

    assert daemon.cli("key", "remove", "kid").returncode == 0
    assert error_of(daemon.chat("up/m", headers=header)) == (401, "invalid_api_key")
    assert file.read_bytes() == before


def test_the_first_key_is_made_only_after_asking_and_leaves_the_admin_one(start, upstream):
    daemon = start(servers={"up": upstream().server()})
    assert "every client needs a key" in daemon.cli("key", "add", "kid", input="").stderr
    assert daemon.chat("up/m").is_success

    key = daemon.cli("key", "add", "kid", "--yes").stdout.strip()
    assert error_of(daemon.chat("up/m")) == (401, "invalid_api_key")
    assert daemon.chat("up/m", headers={"x-api-key": key}).is_success
    assert daemon.cli("status").returncode == 0
    assert (daemon.folder / "keys").stat().st_mode & 0o777 == 0o600


@pytest.fixture
def guarded(make_daemon, upstream, tmp_path):
    """A daemon on which `kid` may use the pools `small` and `open`, and the model `gpu/small`."""
    secret = upstream()
    port = free_port()
    daemon = make_daemon(
        key=KEY,
        wrapper=[sys.executable, "-P", ROUTE_SPY, tmp_path / "routes"],
        pool_header="X-Pool",
        servers={"gpu": gpu(presets("small", "big"), port=port), "secret": secret.server()},
        pools={
            "open": {"use": ["gpu/small"], "redirect": [{"when": {"has": "tools"}, "pool": "closed"}]},
            "closed": {"use": ["secret/m"], "default_for": ["/infill"]},
        },
        clients={"kid": {"models": ["open", "gpu/small"]}},
    )
    daemon.secret = secret
    daemon.urls = [daemon.url, f"http://127.0.0.1:{port}"]
    return with_keys(daemon, "kid", "other").start()


def test_a_restricted_key_reaches_no_other_model_on_any_route_or_port(guarded):
    kid = as_client(guarded, "kid")
    for url in guarded.urls:
        assert served_by(kid.chat("small", url=url)) == "gpu/small"
        for path in CANONICAL_PATHS:
            for model in ("big", "gpu/big", "closed", "secret/m", "nothing"):
                answer = kid.http.post(url + path, json=chat_body(model))
                assert answer.status_code in (400, 403), (url, path, model, answer.text)
                assert "closed" not in answer.text
        assert {entry["id"] for entry in kid.http.get(f"{url}/v1/models").json()["data"]} <= {"open", "small"}
        for path in ("/v1/models/big", "/props?model=big", "/props?model=closed"):
            assert kid.http.get(url + path).status_code in (403, 404)
        assert error_of(kid.http.post(f"{url}/models/load", json={"model": "big"})) == FORBIDDEN

    tools = [{"type": "function", "function": {"name": "f", "parameters": {}}}]
    assert error_of(kid.chat("open", tools=tools)) == FORBIDDEN
    assert error_of(kid.chat("small", headers={"X-Pool": "closed"})) == FORBIDDEN
    assert error_of(kid.http.post("/infill", json={"input_prefix": "a", "input_suffix": "b"})) == FORBIDDEN
    assert error_of(kid.chat("small", headers={FORWARD_HEADER: "gpu/big"})) == FORBIDDEN
    twice = json.dumps(chat_body("small"))[:-1] + ', "model": "big"}'
    assert error_of(kid.http.post(CHAT_PATH, content=twice)) == FORBIDDEN

    batch = batches.submit(kid, [batches.request("mine", "small"), batches.request("not", "closed")])
    eventually(lambda: batch.summary["ended_at"])
    assert "not" not in batches.ids_of(batch.outputs())

    guarded.admin("divert", pool="open", to="closed").raise_for_status()
    assert error_of(kid.chat("open")) == FORBIDDEN
    assert (guarded.secret.seen, "gpu/big: loading" in guarded.log) == ([], False)


def test_a_named_key_is_no_admin_and_sees_only_what_is_its_own(guarded, tmp_path):
    kid = as_client(guarded, "kid")
    other = as_client(guarded, "other")
    theirs = batches.submit(other, batches.requests(1, "small"))
    ended = theirs.wait()
    request_id = other.chat("small").headers["X-Request-Id"]
    kid.chat("small")

    files = [f"/v1/files/{ended[name]}" for name in ("input_file_id", "output_file_id")]
    hidden = [theirs.path, f"{theirs.path}/results", *files, *(f"{file}/content" for file in files)]
    for path in (*hidden, f"/admin/explain?name={request_id}"):
        assert [each.http.get(path).status_code for each in (kid, other, guarded)] == [404, 200, 200], path
    assert kid.http.delete(files[0]).status_code == 404
    assert kid.http.post(f"{theirs.path}/cancel").status_code == 404
    assert batches.create(kid, ended["input_file_id"]).status_code in (400, 404)
    assert [kid.http.get(path).json()["data"] for path in ("/v1/files", "/v1/batches")] == [[], []]
    history = kid.http.get("/admin/history").json()
    assert ([each["caller"] for each in history["requests"]], history["events"]) == (["kid"], [])
    assert [row["name"] for row in kid.http.get("/admin/usage").json()["rows"]] == ["kid"]
    assert error_of(kid.http.get("/admin/history?client=other")) == FORBIDDEN

    for_clients = ("/admin/history", "/admin/usage", "/admin/cancel", "/admin/rights")
    tried = 0
    for route in {route for line in (tmp_path / "routes").read_text().splitlines() for route in json.loads(line)}:
        method, path = route.replace("{}", "add").split()
        if path.startswith(("/admin/", "/metrics", "/page/")) and path not in for_clients:
            assert kid.http.request(method, path, params={"name": "big"}).status_code == 403, route
            tried += 1
    assert tried > 20


def test_a_key_has_a_priority_and_may_be_forbidden_to_swap(make_daemon):
    clients = {"night": {"priority": "background"}, "plugin": {"may_swap": False}}
    pools = {"either": {"use": ["gpu/b", "gpu/a"]}}
    daemon = make_daemon(key=KEY, servers={"gpu": gpu(presets("a", "b"))}, clients=clients, pools=pools)
    with_keys(daemon, *clients).start()
    assert served_by(daemon.chat("a", headers=key_of("plugin"))) == "gpu/a"
    assert error_of(daemon.chat("b", headers=key_of("plugin"))) == (403, "would_swap")
    assert served_by(daemon.chat("either", headers=key_of("plugin"))) == "gpu/a"
    assert daemon.loads() == 1

    daemon.chat("a", headers=key_of("night") | {"X-Llamasup-Priority": "interactive"})
    assert [each["priority"] for each in daemon.cli_json("history", "--client", "night")["requests"]] == ["background"]


def test_rights_and_the_name_hold_through_a_peer(make_daemon):
    clients = {"kid": {"models": ["coder", "mi25/other"], "may_swap": False}}
    beast, athena = (with_keys(each, "kid").start() for each in two_hosts(make_daemon, clients=clients))
    kid = as_client(athena, "kid")
    eventually(lambda: athena.chat("mi25/coder").is_success)
    answer = kid.chat("coder")
    assert served_by(answer) == "mi25/coder"
    assert [each["id"] for each in beast.cli_json("history", "--client", "kid")["requests"]] == [
        answer.headers["X-Request-Id"]
    ]
    assert error_of(kid.chat("xeon/big")) == FORBIDDEN
    assert error_of(kid.chat("mi25/other")) == (403, "would_swap")
    assert error_of(as_client(beast, "kid").chat("coder", headers={FORWARD_HEADER: "xeon/big"})) == FORBIDDEN
    assert beast.loads() == 1
