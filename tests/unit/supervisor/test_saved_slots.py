import asyncio
import json
import shutil
import time

import pytest

from llamasup.config.schema import WarmReturn
from llamasup.supervisor.saved_slots import KEPT_FREE_BYTES, SlotSnapshot, Store

# As version 1 wrote it. Every later release must open this, so it is never edited.
INDEX_1 = """{"version": 1, "snapshots": [{"file": "0a.slot", "target": "gpu/a", "identity": "i", "conversation": "c",
 "tokens": 600, "bytes": 3, "checksum": 891568578, "saved_at": 1798182000.5}]}"""


def opened(folder, **settings):
    store = Store(folder, WarmReturn(**settings))
    asyncio.run(store.open())
    return store


def put(store, target, conversation, size=1000, age=0, most=4, spared=None):
    path = store.new_file(0)
    path.write_bytes(bytes(size))
    snapshot = SlotSnapshot(path.name, target, "i", conversation, 600, size, 0, time.time() - age)
    asyncio.run(store.add(target, [snapshot], most, spared))
    return snapshot


def held(store):
    """The conversations of each target, having checked that the folder holds their files and no others."""
    snapshots = store.of("a") + store.of("b")
    assert {path.name for path in store.folder.glob("*.slot")} == {snapshot.file for snapshot in snapshots}
    return [snapshot.conversation for snapshot in snapshots]


def write(folder, index, *names):
    (folder / "warm").mkdir()
    (folder / "warm/index.json").write_text(index)
    for name in names:
        (folder / "warm" / name).write_text("abc")


def test_the_oldest_saves_make_way_within_the_disk_budget(tmp_path):
    store = opened(tmp_path, disk="2500B")
    for target, conversation in (("a", "first"), ("b", "second"), ("a", "third")):
        put(store, target, conversation)
    assert held(store) == ["third", "second"]
    put(store, "b", "too large", size=2501)
    assert held(store) == ["third", "second"]
    asyncio.run(store.adopt(WarmReturn(disk="1500B")))
    assert held(store) == held(opened(tmp_path)) == ["third"]


def test_only_as_many_saves_make_way_as_a_file_needs_that_can_be_written(tmp_path, monkeypatch):
    store = opened(tmp_path)
    for conversation in "xyz":
        put(store, "a", conversation)
    usage = shutil.disk_usage(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=KEPT_FREE_BYTES + 500))
    asyncio.run(store.make_room([3501]))
    assert held(store) == ["z", "y", "x"]
    asyncio.run(store.make_room([3501, 1500]))
    assert held(store) == ["z", "y"]


def test_a_model_keeps_one_save_of_each_of_its_newest_conversations(tmp_path):
    store = opened(tmp_path)
    put(store, "b", "x")
    for conversation in "xyxz":
        put(store, "a", conversation, most=2)
    assert held(store) == ["z", "x", "x"]


@pytest.mark.parametrize(("disk", "most"), [("2500B", 4), ("1MiB", 2)])
def test_a_file_that_is_about_to_be_restored_does_not_make_way_for_a_new_one(tmp_path, disk, most):
    store = opened(tmp_path, disk=disk)
    oldest = put(store, "a", "x")
    put(store, "a", "y")
    put(store, "a", "z", most=most, spared=oldest)
    assert held(store) == ["z", "x"]


def test_old_saves_expire(tmp_path):
    store = opened(tmp_path)
    put(store, "a", "old", age=7200)
    put(store, "a", "new")
    assert held(opened(tmp_path, keep_for="1h")) == ["new"]


def test_index_1_opens_and_a_file_that_it_does_not_name_is_deleted(tmp_path):
    write(tmp_path, INDEX_1, "0a.slot", "half-written.slot")
    store = opened(tmp_path, keep_for="99999d")
    assert store.of("gpu/a") == [SlotSnapshot("0a.slot", "gpu/a", "i", "c", 600, 3, 891568578, 1798182000.5)]
    assert [path.name for path in store.folder.glob("*.slot")] == ["0a.slot"]


def test_a_newer_index_is_left_alone_and_turns_saving_off(tmp_path):
    write(tmp_path, json.dumps({"version": 2}), "0a.slot")
    assert "newer llamasup" in opened(tmp_path).trouble
    assert (tmp_path / "warm/0a.slot").exists()


def test_a_damaged_index_loses_its_files_and_nothing_else(tmp_path):
    write(tmp_path, '{"version": 1, "snapshots": [{"file": 7}]}', "0a.slot")
    store = opened(tmp_path)
    put(store, "a", "new")
    assert held(store) == ["new"]
