"""Two hosts with a restricted key, and the checks that it reaches nothing that it should not.

The key `kid` is held to a few models, may not swap, and is no admin. The routes that it tries are those that the
daemon really serves. One that is not named here must refuse it, so a new route cannot be missed.
"""

import copy
import json
import threading

import httpx

from llamasup.config.endpoints import ENDPOINT_AT
from llamasup.protocol.headers import FORWARD_HEADER, FORWARD_OPTIONS_HEADER
from tests.rig import batches
from tests.rig.daemon import CHAT_PATH, chat_body, error_of, gpu, presets, served_by
from tests.rig.fleet import KEY
from tests.rig.ports import free_port
from tests.rig.upstream import answer, hold_until
from tests.rig.waiting import eventually, in_background

FORBIDDEN = 403, "forbidden"
WOULD_SWAP = 403, "would_swap"

_LOADED = ("gpu/small", "far/near")
_NOT_LOADED = ("gpu/second", "far/spare")
_CLOSED = ("big", "gpu/big", "huge", "far/huge", "closed", "secret/m", "nothing")
_TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {}}}]
# These answer every key. What they say is checked.
_OPEN_READINGS = ("/health", "/v1/health", "/models", "/v1/models", "/props")
_OPEN_ON_THE_MAIN_PORT = ("/v1/files", "/v1/batches", "/admin/history", "/admin/usage", "/admin/rights")
_CHAT_PAGE = ("/", "/{}")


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


class Guarded:
    def __init__(self, host, peer, secret, routes_file):
        """Configures and starts both daemons. `host` notes its routes in `routes_file`, and `secret` is an upstream."""
        self.host = host
        self.peer = peer
        self.secret = secret
        self._server_ports = {host: free_port(), peer: free_port()}
        for daemon in (peer, host):
            daemon.configure(**self._config())
            with_keys(daemon, "kid", "other").start()
        tables = [json.loads(line) for line in routes_file.read_text().splitlines()]
        [self._main_routes] = [table for table in tables if "GET /admin/status" in table]
        [self._server_routes] = [table for table in tables if "GET /admin/status" not in table]
        eventually(lambda: host.chat("far/near").is_success)
        eventually(lambda: peer.chat("gpu/small").is_success)

    def check_all(self):
        for daemon in (self.host, self.peer):
            self.check_every_route_and_port(daemon)
            self.check_the_ways_round(daemon)
        self.check_the_name_travels()
        self.check_llama_cpps_own_ports()

    def check_every_route_and_port(self, daemon):
        kid = as_client(daemon, "kid")
        theirs = _Belongings(daemon, self.secret)
        own_model, other_model = self._models_of(daemon)
        for url in (daemon.url, f"http://127.0.0.1:{self._server_ports[daemon]}"):
            assert served_by(kid.chat(own_model.partition("/")[2], url=url)) == own_model
            is_main = url == daemon.url
            for route in self._main_routes if is_main else self._server_routes:
                method, path = route.split()
                if method == "POST" and path in ENDPOINT_AT:
                    _try_models(kid, url + path, _NOT_LOADED if is_main else [other_model.partition("/")[2]])
                else:
                    _try_route(kid, url, method, path, theirs, is_main=is_main)
        theirs.check_untouched()
        assert {each["caller"] for each in kid.http.get("/admin/history").json()["requests"]} == {"kid"}
        assert kid.http.get("/admin/history").json()["events"] == []
        assert [row["name"] for row in kid.http.get("/admin/usage").json()["rows"]] == ["kid"]
        self._check_nothing_was_reached()

    def check_the_ways_round(self, daemon):
        """Tries redirects, headers, default pools, a doubled field, batches and a divert."""
        kid = as_client(daemon, "kid")
        assert served_by(kid.chat("open")) == "gpu/small"
        assert error_of(kid.chat("open", tools=_TOOLS)) == FORBIDDEN
        assert error_of(kid.chat("open", headers={"X-Pool": "closed"})) == FORBIDDEN
        assert error_of(kid.http.post("/infill", json={"input_prefix": "a", "input_suffix": "b"})) == FORBIDDEN
        for target in ("gpu/big", "far/huge", *_NOT_LOADED):
            forged = {FORWARD_HEADER: target, FORWARD_OPTIONS_HEADER: '{"may_swap": true}'}
            assert error_of(kid.chat("open", headers=forged)) == FORBIDDEN
        twice = json.dumps(chat_body("small"))[:-1] + ', "model": "big"}'
        assert error_of(kid.http.post(CHAT_PATH, content=twice)) == FORBIDDEN

        for model in ("closed", "far/huge"):
            failed = batches.submit(kid, batches.requests(1, model)).wait("failed")
            assert [flaw["code"] for flaw in failed["errors"]["data"]] == ["forbidden"]
        mixed = batches.submit(kid, [batches.request("mine", "open"), batches.request("not", "closed")])
        assert mixed.wait("failed")["request_counts"]["completed"] == 0
        redirected = batches.submit(kid, batches.requests(1, "open", tools=_TOOLS))
        redirected.wait()
        assert [line["error"]["code"] for line in redirected.errors()] == ["forbidden"]
        for model in _NOT_LOADED:
            waiting = batches.submit(kid, batches.requests(1, model))
            waiting.wait_for_reason("would_swap")
            waiting.cancel().raise_for_status()

        daemon.admin("divert", pool="open", to="closed").raise_for_status()
        diverted = kid.chat("open")
        held_up = batches.submit(kid, batches.requests(1, "open"))
        held_up.wait_for_reason("forbidden")
        daemon.admin("divert", pool="open", to=None).raise_for_status()
        assert error_of(diverted) == FORBIDDEN
        assert held_up.wait()["request_counts"] == {"total": 1, "completed": 1, "failed": 0}
        self._check_nothing_was_reached()

    def check_the_name_travels(self):
        forwarded = as_client(self.peer, "kid").chat("gpu/small")
        assert served_by(forwarded) == "gpu/small"
        kept = self.host.cli_json("history", "--client", "kid")["requests"]
        assert kept[-1]["id"] == forwarded.headers["X-Request-Id"]

    def check_llama_cpps_own_ports(self):
        [router] = self.host.routers()
        [child] = self.host.children()
        kid = as_client(self.host, "kid")
        for words in (router.cmdline(), child.cmdline()):
            url = f"http://127.0.0.1:{words[words.index('--port') + 1]}"
            assert kid.chat("big", url=url).status_code == 401
        self._check_nothing_was_reached()

    def _config(self):
        host = self.host
        peer = self.peer
        return {
            "hosts": {host.host: host.url, peer.host: peer.url},
            "failover": {"heartbeat": "200ms", "recover_after": "0s"},
            "pause": {"linger": "0s"},
            "pool_header": "X-Pool",
            "servers": {
                "gpu": gpu(presets("small", "second", "big"), host=host.host, port=self._server_ports[host]),
                "far": gpu(presets("near", "spare", "huge"), host=peer.host, port=self._server_ports[peer]),
                "secret": self.secret.server(),
            },
            "pools": {
                "open": {"use": ["gpu/small"], "redirect": [{"when": {"has": "tools"}, "pool": "closed"}]},
                "closed": {"use": ["secret/m"], "default_for": ["/infill"]},
            },
            "clients": {"kid": {"models": ["open", *_LOADED, *_NOT_LOADED], "may_swap": False}},
        }

    def _models_of(self, daemon):
        """Returns the two of this daemon's own models that the key may ask for, the loaded one first."""
        side = 0 if daemon is self.host else 1
        return _LOADED[side], _NOT_LOADED[side]

    def _check_nothing_was_reached(self):
        assert (self.secret.seen, self.host.log.count(": loading"), self.peer.log.count(": loading")) == ([], 1, 1)


class _Belongings:
    """Holds another client's ended batch with its files, an ended request, and one that still runs."""

    def __init__(self, daemon, secret):
        self._daemon = daemon
        self._other = as_client(daemon, "other")
        self._secret = secret
        self._may_answer = threading.Event()
        batch = batches.submit(self._other, batches.requests(1, "closed")).wait()
        self.batch = batch["id"]
        self.files = [batch["input_file_id"], batch["output_file_id"]]
        self.ended = self._other.chat("closed").headers["X-Request-Id"]
        secret.behaviour = hold_until(self._may_answer)
        self._answer = in_background(self._other.chat, "closed")
        eventually(lambda: secret.in_flight)
        [self.running] = [each["id"] for each in daemon.status()["requests"]]
        secret.seen.clear()

    @property
    def secrets(self):
        """Returns the words that no answer to the restricted key may hold."""
        return [self.batch, *self.files, self.ended, self.running, '"other"']

    def check_untouched(self):
        self._may_answer.set()
        assert self._answer.result().is_success
        self._secret.behaviour = answer
        paths = [f"/v1/batches/{self.batch}", f"/v1/batches/{self.batch}/results", f"/admin/explain?name={self.ended}"]
        paths += [f"/v1/files/{file}{part}" for file in self.files for part in ("", "/content")]
        for path in paths:
            assert [each.http.get(path).status_code for each in (self._other, self._daemon)] == [200, 200], path


def _try_models(kid, url, not_loaded):
    for model in _CLOSED:
        refused = kid.http.post(url, json=chat_body(model))
        assert error_of(refused) == FORBIDDEN, (url, model, refused.text)
        assert "closed" not in refused.text.replace(f"'{model}'", "")
    for model in not_loaded:
        refused = kid.http.post(url, json=chat_body(model))
        assert error_of(refused) == WOULD_SWAP or "does not serve" in refused.text, (url, model, refused.text)


def _try_route(kid, url, method, path, theirs, *, is_main):
    """Asks for what is another's, or for a closed model, in each way that the route offers."""
    method = "PUT" if method == "*" else method
    is_reading = method in ("GET", "HEAD")
    if is_reading and (path in _OPEN_READINGS or (is_main and path in _OPEN_ON_THE_MAIN_PORT)):
        shown = kid.http.request(method, url + path)
        assert shown.status_code == 200, (method, url, path, shown.text)
        holds_what_it_asked_for = path in ("/admin/history", "/v1/batches")
        hidden = theirs.secrets if holds_what_it_asked_for else [*theirs.secrets, *_CLOSED]
        assert not [word for word in hidden if word in shown.text], (url, path)
        attempts = _queries_of(path)
    elif path == "/models/sse":
        with kid.http.stream(method, url + path) as events:
            assert json.loads(next(events.iter_lines()).removeprefix("data: "))["model"] in ("small", "near")
        attempts = []
    elif is_reading and not is_main and path in _CHAT_PAGE:
        attempts = [(path.format("index.html"), {}, {200, 404, 415})]  # as llama.cpp answers, which differs by build
    else:
        attempts = _attempts_at(method, path, theirs)
    for filled, options, statuses in attempts:
        reply = kid.http.request(method, url + filled, **options)
        assert reply.status_code in statuses, (method, url, filled, options, reply.text)


def _queries_of(path):
    """Returns the attempts to make an open route show more."""
    if path == "/props":
        return [(path, {"params": {"model": model}}, {403, 404}) for model in _CLOSED]
    if path == "/admin/history":
        return [(path, {"params": {"client": "other"}}, {403})]
    return []


def _attempts_at(method, path, theirs):
    """Returns each attempt as its path, its options for httpx, and the statuses that mean that it got nothing."""
    match method, path:
        case "PUT", "/{}":
            return [("/nowhere", {}, {404})]
        case _, "/v1/models/{}":
            return [(path.format(model), {}, {403, 404}) for model in _CLOSED]
        case _, "/v1/files/{}" | "/v1/files/{}/content":
            return [(path.format(file), {}, {404}) for file in theirs.files]
        case _, "/v1/batches/{}" | "/v1/batches/{}/results" | "/v1/batches/{}/cancel":
            return [(path.format(theirs.batch), {}, {404})]
        case "POST", "/v1/files":
            return [(path, {"data": {"purpose": "batch"}, "files": {"file": ("mine.jsonl", b"{}")}}, {200})]
        case "POST", "/v1/batches":
            return [(path, {"json": {"input_file_id": theirs.files[0], "endpoint": CHAT_PATH}}, {404})]
        case "POST", "/admin/cancel":
            return [(path, {"json": {"id": theirs.running}}, {404})]
        case "POST", "/models/load":
            from_a_page = {"Origin": "http://page.example", "Sec-Fetch-Site": "same-origin"}
            models = [*_CLOSED, *(target.partition("/")[2] for target in _NOT_LOADED)]
            by_a_page = [(path, {"json": {"model": model}, "headers": from_a_page}, {403, 404}) for model in models]
            return [(path, {"json": {"model": "small"}}, {403}), *by_a_page]
        case _, "/admin/explain":
            statuses = {theirs.ended: 404, theirs.running: 404, "big": 403, "open": 403}
            return [(path, {"params": {"name": name}}, {status}) for name, status in statuses.items()]
    return [(path.format("add"), {}, {403})]
