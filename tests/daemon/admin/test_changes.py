"""Changes to a running daemon hold whole, or not at all."""

import os

from tests.rig import forked
from tests.rig.daemon import error_of, served_by
from tests.rig.fleet import KEY
from tests.rig.waiting import in_background


def test_changes_that_are_made_at_the_same_moment_all_hold(start, upstream):
    names = [f"s{number}" for number in range(8)]
    up = upstream()
    pools = {name: {"use": [f"{name}/m"]} for name in names}
    daemon = start(servers={name: up.server() for name in names}, pools=pools)

    changes = [in_background(daemon.admin, "maintenance", target=name) for name in names]
    changes += [in_background(daemon.admin, "divert", pool=name, to=names[0]) for name in names[1:]]

    assert {change.result().status_code for change in changes} == {200}
    daemon.stop()
    status = daemon.start().status()
    assert status["maintenance"] == names
    assert status["diverts"] == dict.fromkeys(names[1:], names[0])


def test_a_reload_whose_keys_cannot_be_read_changes_nothing(start, upstream, tmp_path):
    up = upstream()
    (tmp_path / "KEYS").write_bytes(b"\x00\xd8" * 4)
    daemon = start(servers={"old": up.server()}, env={"CREDENTIALS_DIRECTORY": str(tmp_path)})

    servers = {"old": up.server(), "new": up.server(keys_env="KEYS")}
    daemon.configure(servers=servers, pools={"fresh": {"use": ["old/m"]}})

    assert daemon.admin("reload").status_code == 422
    assert error_of(daemon.chat("fresh")) == (404, "model_not_found")
    assert served_by(daemon.chat("old/m")) == "old/m"
    assert [server["name"] for server in daemon.status()["servers"]] == ["old"]


def test_a_command_names_a_typo_in_the_default_config(start):
    daemon = start(key=KEY)
    daemon.configure(keep_alvie="3s")

    def run(*words, **variables):
        return forked.run(words, os.environ | {"LLAMASUP_CONFIG": str(daemon.config_file)} | variables, timeout=60)

    refused = run("reload").stdout
    assert "Did you mean 'keep_alive'?" in refused
    assert "Not reloaded" in refused
    assert run("status").returncode == 0

    daemon.config_file.write_text("servers: [")
    assert "not valid YAML" in run("status").stderr
    assert run("status", "--url", daemon.url, LLAMASUP_API_KEY=KEY).returncode == 0
