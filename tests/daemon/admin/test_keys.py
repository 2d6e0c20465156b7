"""Named keys, and the rights that `clients` gives them.

tests/system/install tries a restricted key on every route and port, and through a peer.
"""

import json
from contextlib import suppress

import psutil
import pytest

from llamasup.config.keys import read_keys
from llamasup.errors import ConfigError, LlamasupError
from llamasup.library.keys import question_before_adding
from tests.rig import quick
from tests.rig.daemon import error_of, gpu, presets, run_cli, served_by
from tests.rig.fleet import KEY
from tests.rig.ports import free_port
from tests.rig.rights import key_of, with_keys
from tests.rig.waiting import eventually, process_state, throughout


def test_keys_are_added_listed_and_removed(start, upstream, monkeypatch):
    daemon = start(key=KEY, servers={"up": upstream().server()}, clients={"kid": {"models": "up/m", "may_swap": False}})
    file = daemon.folder / "keys"
    before = file.read_bytes()
    added = daemon.cli("key", "add", "kid")
    assert added.stderr == "That is the key of kid.\n"
    key = added.stdout.strip()
    header = {"Authorization": f"Bearer {key}"}
    assert served_by(daemon.chat("up/m", headers=header)) == "up/m"
    assert "has a key already" in daemon.cli("key", "add", "kid").stderr

    def refusal_with(variable, *words):
        with monkeypatch.context() as patch, pytest.raises(LlamasupError) as raised:
            patch.setenv("LLAMASUP_API_KEY", variable)
            quick.run(daemon, *words)
        return str(raised.value)

    for words in (["status"], ["reload"], ["key", "add", "other"]):
        refusal = refusal_with(key, *words)
        assert "kid is not an admin. The key came from LLAMASUP_API_KEY. If that key is at fault, unset" in refusal
    assert "without the name" in refusal_with(f"{key} kid", "status")
    assert refusal_with(key, "status", "--url", f"localhost:{daemon.port}").endswith("came from LLAMASUP_API_KEY.")

    listed = quick.as_json(daemon, "key", "list")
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

    added = daemon.cli("key", "add", "kid", "--yes")
    key = added.stdout.strip()
    owners_key = read_keys(daemon.folder / "keys")[0]
    assert "every client needs a key" in added.stderr
    assert f"{daemon.folder / 'keys'}, with a key for you" in added.stderr
    assert owners_key not in added.stdout + added.stderr
    assert error_of(daemon.chat("up/m")) == (401, "invalid_api_key")
    assert daemon.chat("up/m", headers={"x-api-key": key}).is_success
    assert daemon.cli("status").returncode == 0
    assert (daemon.folder / "keys").stat().st_mode & 0o777 == 0o600


def test_a_blank_api_keys_file_is_named_before_anything_is_changed(tmp_path):
    config = tmp_path / "llamasup.yaml"
    config.write_text("keep_alive: 5s\napi_keys_file:\n")
    with pytest.raises(ConfigError, match=r"llamasup.yaml:2: .*take this line out"):
        question_before_adding(config, "kid")
    assert list(tmp_path.iterdir()) == [config]


def test_the_first_key_can_be_agreed_to_from_another_machine(make_daemon):
    daemon = make_daemon(admin_keys_file="admins", servers={})
    (daemon.folder / "admins").write_text(f"{KEY}\n")
    daemon.start()
    words = ["key", "add", "kid", "--url", daemon.url]
    assert "Agree with --yes" in run_cli(*words, env={"LLAMASUP_API_KEY": KEY}).stderr
    assert daemon.http.get("/v1/models").is_success

    added = run_cli(*words, "--yes", env={"LLAMASUP_API_KEY": KEY})
    assert added.returncode == 0, added.stderr
    assert f"{daemon.folder / 'keys'} on the daemon's machine, with a key for you" in added.stderr
    assert error_of(daemon.http.get("/v1/models")) == (401, "invalid_api_key")
    assert daemon.http.get("/v1/models", headers={"x-api-key": added.stdout.strip()}).is_success


def test_a_key_has_its_models_and_a_priority_and_may_be_forbidden_to_swap(make_daemon):
    clients = {"night": {"priority": "background", "models": ["gpu/a"]}, "plugin": {"may_swap": False}}
    pools = {"either": {"use": ["gpu/b", "gpu/a"]}}
    daemon = make_daemon(key=KEY, servers={"gpu": gpu(presets("a", "b"))}, clients=clients, pools=pools)
    with_keys(daemon, *clients).start()
    assert served_by(daemon.chat("a", headers=key_of("plugin"))) == "gpu/a"
    assert error_of(daemon.chat("b", headers=key_of("plugin"))) == (403, "would_swap")
    assert served_by(daemon.chat("either", headers=key_of("plugin"))) == "gpu/a"
    assert error_of(daemon.chat("b", headers=key_of("night"))) == (403, "forbidden")
    assert daemon.loads() == 1

    daemon.chat("a", headers=key_of("night") | {"X-Llamasup-Priority": "interactive"})
    assert quick.as_json(daemon, "history", "--client", "night")["requests"][-1]["priority"] == "background"


def test_a_command_whose_client_has_left_ends_before_the_next_begins(make_daemon):
    daemon = make_daemon(key=KEY, admin_keys_file="keys").start()
    parent = psutil.Process(daemon.process.pid)
    body = b'{"name": "first"}'

    def running_command():
        with suppress(psutil.NoSuchProcess):  # another child may have just ended
            return [child for child in parent.children() if "first" in child.cmdline()]

    with daemon.connect(f"POST /admin/keys/add HTTP/1.1\r\nContent-Length: {len(body)}", body):
        [command] = eventually(running_command)
        command.suspend()
        # Until it has stopped, the SIGINT that follows the client's leaving could still end it.
        eventually(lambda: process_state(command.pid) == "stopped")
    try:
        throughout(lambda: "queue_full" in daemon.admin("keys/add", name="second").text, 0.3)
    finally:
        command.resume()
    eventually(lambda: daemon.admin("keys/add", name="second").is_success)
    assert [key["name"] for key in daemon.http.get("/admin/keys").json()["keys"]] == [None, "second"]


def test_a_page_loads_and_follows_only_the_models_that_its_key_may_use(make_daemon):
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    servers = {"gpu": gpu(presets("mine", "theirs"), port=port)}
    daemon = with_keys(make_daemon(key=KEY, servers=servers, clients={"kid": {"models": ["mine"]}}), "kid").start()

    def load(model, at=url, **headers):
        return daemon.http.post(f"{at}/models/load", json={"model": model}, headers=key_of("kid") | headers)

    with daemon.http.stream("GET", f"{url}/models/sse", headers=key_of("kid")) as events:
        refused = [load("mine"), load("theirs", Origin=url), load("mine", daemon.url, Origin=daemon.url)]
        assert [error_of(reply) for reply in refused] == [(403, "forbidden")] * 3
        assert daemon.loads() == 0
        assert served_by(daemon.chat("theirs")) == "gpu/theirs"
        assert load("mine", Origin=url).json() == {"success": True}
        assert daemon.model("gpu/mine")["state"] == "loaded"
        assert json.loads(next(events.iter_lines()).removeprefix("data: "))["model"] == "mine"
