"""A save that is damaged, stale, slow or unwanted costs a recomputed prompt, and nothing else."""

import json
import os
import shutil
import signal
import zlib

import pytest

from llamasup.config.units import show_size
from llamasup.policy.warm import STRIKES
from tests.rig.bad_disk import BadDisk
from tests.rig.daemon import gpu, presets, text_of
from tests.rig.parts import TINY
from tests.rig.talk import Talk, files, server, swap_away, warm, words
from tests.rig.waiting import eventually, in_background


def swap_away_and_wait(daemon):
    swap_away(daemon)
    eventually(lambda: warm(daemon)["conversations"])
    return files(daemon)[0]


@pytest.mark.slow
def test_a_damaged_missing_or_stale_save_changes_no_answer(start, tmp_path):
    weights = shutil.copy(TINY, tmp_path)
    daemon = start(servers=server(model=weights))
    talk = Talk(daemon)
    expected = talk.ask().text

    def overwrite_numbers(file):  # which llama.cpp would restore without a word
        with file.open("r+b") as writer:
            writer.seek(-20_000, os.SEEK_END)
            writer.write(b"\x3c" * 10_000)

    for harm in (overwrite_numbers, lambda file: shutil.rmtree(file.parent), lambda _: os.utime(weights)):
        harm(swap_away_and_wait(daemon))
        assert (talk.ask().reused, talk.text) == (0, expected)
        eventually(lambda: not files(daemon))


@pytest.mark.slow
def test_a_restore_that_llama_cpp_refuses_does_not_fail_the_request(start):
    """ggml-org/llama.cpp#28998. The file is cut short, and the index made to vouch for it."""
    daemon = start(servers=server())
    talk = Talk(daemon)
    expected = talk.ask().text
    daemon.stop()
    [file] = files(daemon)
    index_file = daemon.state / "warm/index.json"
    file.write_bytes(file.read_bytes()[:-5000])
    index = json.loads(index_file.read_text())
    index["snapshots"][0]["checksum"] = zlib.crc32(file.read_bytes())
    index_file.write_text(json.dumps(index))
    daemon.start()
    assert (talk.ask().reused, talk.text) == (0, expected)
    assert "could not restore a conversation" in daemon.log
    eventually(lambda: not files(daemon))


@pytest.mark.slow
def test_a_save_that_hangs_is_given_up_and_the_swap_goes_on(start):
    daemon = start(servers=server(), warm_return={"timeout": "300ms"})
    Talk(daemon).ask()
    os.kill(daemon.pid("gpu/a"), signal.SIGSTOP)
    text_of(daemon.chat("b"))
    assert "saving was given up after" in daemon.log
    assert len(daemon.children()) == 1
    assert not files(daemon)


def test_a_save_that_the_child_runs_after_it_was_given_up_leaves_no_file(start, tmp_path, each_build):
    disk = BadDisk(tmp_path)
    servers = server(parallel=1, **{"cache-ram": 0})
    daemon = start(llama_server=each_build, servers=servers, warm_return={"timeout": "500ms"}, wrapper=disk.wrapper)
    Talk(daemon).turn()
    child = daemon.pid("gpu/a")
    disk.freeze.touch()
    second = in_background(Talk(daemon, seed=1).ask)
    eventually(lambda: "saving was given up after" in daemon.log)
    os.kill(child, signal.SIGCONT)
    second.result()

    def left():
        return list((daemon.state / "run").rglob("*.slot"))

    eventually(lambda: "error   [gpu/a]" in daemon.log or any(path.is_file() for path in left()))
    assert not [path for path in left() if path.is_file()]
    assert daemon.pid("gpu/a") == child
    swap_away(daemon)
    assert not left()


@pytest.mark.slow
def test_a_save_that_is_interrupted_is_tried_again_and_one_that_is_too_slow_is_a_loss(start, tmp_path):
    disk = BadDisk(tmp_path)
    daemon = start(servers=server(parallel=1, **{"cache-ram": 0}), wrapper=disk.wrapper)
    first = Talk(daemon).turn()
    disk.stall.touch()
    with daemon.unread_chat("a", prompt=words(700, seed=1)):
        eventually(disk.has_stalled.exists)
    eventually(lambda: daemon.model("gpu/a")["running"] == 0)
    disk.stall.unlink()
    Talk(daemon, seed=2).turn()

    eventually(lambda: warm(daemon)["conversations"] == 1)
    daemon.reload(warm_return={"timeout": "1s"})
    disk.stall.touch()
    assert first.ask().reused > 0.95  # although the save that made room for it was given up
    for seed in range(STRIKES):
        Talk(daemon, seed=3 + seed).turn()
    assert warm(daemon).items() >= {"saving": False, "code": "save_failed"}.items()
    assert daemon.log.count("saving was given up after") == STRIKES

    # A day's budget that has room for the finished file and the interrupted one, but not for those given up.
    daemon.reload(warm_return={"daily_writes": f"{4 * warm(daemon)['bytes']}B"})
    assert warm(daemon)["code"] == "write_limit"


@pytest.mark.slow
def test_old_saves_make_way_on_a_disk_that_has_no_room_for_another(start, tmp_path):
    disk = BadDisk(tmp_path)
    daemon = start(servers=server(parallel=1, **{"cache-ram": 0}), wrapper=disk.wrapper)
    talks = [Talk(daemon, seed).turn() for seed in range(3)]
    eventually(lambda: warm(daemon)["conversations"] == 2)
    disk.room.write_text(str(round(1.4 * warm(daemon)["bytes"])))  # not quite three files
    assert talks[0].ask().reused > 0.95  # its file is the oldest, but is needed now
    assert talks[2].ask().reused > 0.95
    assert "saving failed" not in daemon.log


def test_a_model_whose_slots_cannot_be_saved_says_why(start):
    daemon = start(servers=server(**{"cache-prompt": "false"}))
    Talk(daemon).ask()
    assert daemon.model("gpu/a")["notes"] == ["no warm return: its preset turns prompt caching off"]
    daemon.stop()
    assert not files(daemon)


def test_switching_it_off_deletes_the_files_and_saves_no_more(start):
    daemon = start(servers=server())
    talk = Talk(daemon).ask()
    swap_away_and_wait(daemon)
    daemon.reload(warm_return={"enabled": False})
    assert not files(daemon)
    assert talk.ask().reused == 0
    assert warm(daemon).items() >= {"saving": False, "code": "disabled"}.items()
    daemon.stop()
    assert not files(daemon)


def test_the_write_limit_says_what_was_written_and_does_not_concern_an_embedder(start):
    models = presets(a={"c": 8192}, embed={"embeddings": "true", "pooling": "mean"})
    daemon = start(servers={"gpu": gpu(models)})
    Talk(daemon).turn()
    daemon.admin("load", model="embed").raise_for_status()
    written_bytes = eventually(lambda: warm(daemon)["bytes"])
    daemon.reload(warm_return={"daily_writes": "1KiB"})
    figures = f"{show_size(written_bytes)} were written within a day, and the limit is {show_size(1024)}"
    assert figures in warm(daemon)["reason"]
    assert (warm(daemon, "gpu/embed")["code"], daemon.model("gpu/embed")["notes"]) == (None, [])
