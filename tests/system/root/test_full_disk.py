"""A daemon whose state folder or presets are on a disk with no byte free."""

import shutil

import pytest

from tests.rig.batches import jsonl, requests, submit, upload
from tests.rig.daemon import error_of, gpu, presets, served_by
from tests.rig.hub import put_in_cache
from tests.rig.small_disk import small_disk
from tests.rig.small_models import sliding_model
from tests.rig.waiting import eventually

LONG_PROMPT = "word " * 40


@pytest.fixture
def daemon(make_daemon):
    return make_daemon(servers={"gpu": gpu(presets("a", "b"))}, warm_return={"min_tokens": 16})


@pytest.fixture
def disk(daemon):
    with small_disk(daemon.state) as disk:
        if not disk:
            pytest.skip("needs root, to mount a tmpfs")
        yield disk


def assert_swaps(daemon, names):
    for name in names:
        assert served_by(daemon.chat(name, prompt=LONG_PROMPT)) == f"gpu/{name}"


def assert_batches_need_room(daemon, disk):
    lines = requests(3, "b")
    disk.fill()
    assert error_of(upload(daemon, jsonl(lines))) == (507, "store_full")
    disk.make_room()
    eventually(lambda: upload(daemon, jsonl(lines)).is_success)
    assert submit(daemon, lines).wait()["request_counts"]["completed"] == 3


def test_it_swaps_reloads_and_restarts_on_a_full_disk(daemon, disk):
    daemon.start()
    assert_swaps(daemon, "a")
    disk.fill()
    assert_swaps(daemon, "ba")

    disk.fill()
    daemon.reload(servers={"gpu": gpu(presets("a", "b", "c"))})
    assert_swaps(daemon, "ca")

    [router] = daemon.routers()
    disk.fill()
    router.kill()
    eventually(lambda: daemon.chat("b").is_success)

    assert daemon.stop() == 0
    disk.fill()
    daemon.start()
    assert_swaps(daemon, "cb")
    assert_batches_need_room(daemon, disk)
    assert daemon.stop() == 0


def test_its_first_start_may_be_on_a_full_disk(daemon, disk):
    disk.fill()
    daemon.start()
    assert_swaps(daemon, "ab")
    assert_batches_need_room(daemon, disk)
    assert daemon.stop() == 0


def test_the_history_waits_for_room_while_requests_are_served(daemon, disk):
    daemon.start()
    disk.fill()
    answers = []

    def has_noticed():
        answers.append(served_by(daemon.chat("a", 1)))
        return "Requests are served all the same" in daemon.log

    eventually(has_noticed)
    answers.append(served_by(daemon.chat("a", 1)))
    disk.make_room()
    assert [row["requests"] for row in daemon.http.get("/admin/usage").json()["rows"]] == [len(answers)]


def test_remove_frees_a_disk_that_also_holds_the_presets(make_daemon, tmp_path):
    with small_disk(tmp_path / "full") as disk:
        if not disk:
            pytest.skip("needs root, to mount a tmpfs")
        file = tmp_path / "full/gpu.ini"
        daemon = make_daemon(servers={"gpu": gpu(presets("a", big={"hf": "org/m:Q8_0"}))}, hub_cache=str(file.parent))
        shutil.move(daemon.folder / "gpu.ini", file)
        (daemon.folder / "gpu.ini").symlink_to(file)
        put_in_cache(file.parent, "org/m", {"m-Q8_0.gguf": sliding_model()})
        disk.fill()
        assert daemon.cli("remove", "big", "--weights", "--yes").returncode == 0
        assert not list(file.parent.rglob("*.gguf"))
        assert ("[a]" in file.read_text(), "[big]" in file.read_text()) == (True, False)
