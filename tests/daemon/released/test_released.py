"""Today's daemon against what the first release wrote and answered. tests/rig/record_release.py made these files."""

import json

import pytest

from llamasup.supervisor.measurements import Measurements
from tests.rig import released_host, surface
from tests.rig.batches import Handle, answer_in, echo, ids_of, prompt_in
from tests.rig.daemon import error_of, gpu, presets, served_by
from tests.rig.talk import files
from tests.rig.waiting import eventually


@pytest.fixture
def up(upstream):
    return upstream(echo)


@pytest.fixture
def upgraded(make_daemon, up):
    """Today's daemon, started on the release's config, key and state folder."""
    daemon = make_daemon(key=released_host.KEY)
    released_host.restore(daemon, up)
    daemon.start()
    assert not list(daemon.state.rglob("*.damaged"))
    return daemon


def test_every_route_metric_and_json_field_is_still_there(make_daemon, upstream, tmp_path):
    today = surface.of_a_daemon(make_daemon, upstream, tmp_path)
    released = surface.recorded("daemon")
    gone = [f"{kind}: {entry}" for kind, entries in released.items() for entry in entries if entry not in today[kind]]
    assert not gone, "\n".join(gone)


def test_the_key_and_the_overrides_hold_and_the_batches_go_on(upgraded, up):
    assert upgraded.http.get("/v1/models", headers={"Authorization": "Bearer another"}).status_code == 401
    status = upgraded.status()
    assert status["pause"]["paused"]
    assert status["diverts"] == {"day": "night"}
    assert status["maintenance"] == ["gpu/retired"]
    assert error_of(upgraded.chat("retired")) == (503, "no_target")

    listed = upgraded.http.get("/v1/batches").json()["data"]
    batches = {batch["metadata"]["name"]: Handle(upgraded, batch["id"]) for batch in listed}
    assert batches["finished"].get()["status"] == "completed"
    assert ids_of(batches["finished"].outputs()) == ["id-0", "id-2"]
    assert ids_of(batches["finished"].errors()) == ["id-1"]
    assert batches["unfinished"].done == 2

    upgraded.admin("resume").raise_for_status()
    batches["unfinished"].wait()
    assert list(map(answer_in, batches["unfinished"].outputs())) == ["id-0", "id-1", "id-2"]
    assert list(map(prompt_in, up.seen)) == ["id-1"]
    assert served_by(upgraded.chat("day")) == "up/m"


def test_the_saves_the_measurements_and_the_scoped_cache_are_taken_over(upgraded):
    (saved,) = json.loads((upgraded.state / "warm/index.json").read_text())["snapshots"]
    assert [file.name for file in files(upgraded)] == [saved["file"]], "a start deletes what it finds in no index"
    assert Measurements(upgraded.state).bytes_of("0123456789abcdef01234567") == 123_456_789

    cache = upgraded.state / "hf/gpu"
    assert [link.name for link in cache.rglob("*.gguf")] == ["m-Q8_0.gguf"]
    assert served_by(upgraded.chat("a")) == "gpu/a"
    upgraded.reload(servers={"gpu": gpu(presets("b"))})
    eventually(lambda: not list(cache.rglob("*.gguf")))  # only the manifest says that the link is ours to remove
