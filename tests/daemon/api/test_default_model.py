"""With `default_model`, a server's own port takes any name, as `llama-server -m` does."""

import pytest

from tests.rig.daemon import gpu, presets, served_by
from tests.rig.ports import free_port


@pytest.mark.parametrize(("settings", "status"), [({"default_model": "a"}, 200), ({}, 404)])
def test_an_unknown_name_means_the_default_model_on_every_route(start, settings, status):
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    daemon = start(servers={"gpu": gpu(presets("a", "b"), port=port, **settings)})
    assert served_by(daemon.chat("a", url=url)) == "gpu/a"
    assert daemon.chat("gpt-4", url=url).status_code == status
    for path in ("/props", "/slots", "/metrics"):
        assert daemon.http.get(url + path, params={"model": "gpt-4"}).status_code == status
    assert served_by(daemon.chat("b", url=url)) == "gpu/b"
