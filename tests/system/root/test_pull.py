"""`pull`, run as root."""

import os

import pytest

from tests.rig.daemon import gpu, presets
from tests.rig.hub import Hub, client_env
from tests.rig.parts import TINY


def test_root_does_not_pull_into_another_users_cache(make_daemon, upstream):
    if os.geteuid() != 0:
        pytest.skip("needs root")
    hub = Hub("org/m", {"m-Q8_0.gguf": TINY.read_bytes()})
    daemon = make_daemon(servers={"gpu": gpu(presets(a={"hf": "org/m:Q8_0"}))})
    env = client_env(upstream(hub), daemon.folder / "home")
    (daemon.folder / "hub").mkdir()
    os.chown(daemon.folder / "hub", 12345, 12345)
    assert "Pull as that user" in daemon.cli("pull", env=env).stderr
    assert hub.sent_bytes == 0
