"""Changes to a running daemon hold whole, or not at all."""

from tests.rig.daemon import error_of, served_by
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
