"""llama.cpp saves, erases and restores only between two batches, and a batch may outlast `warm_return.timeout`."""

from contextlib import contextmanager

import pytest

from llamasup.policy.warm import STRIKES
from tests.rig.bad_disk import BadDisk
from tests.rig.talk import Talk, server, swap_away, warm, words
from tests.rig.waiting import eventually

pytestmark = pytest.mark.slow

SHORT_TIMEOUT = {"timeout": "200ms"}
LONG_BATCHES = {"c": 32768, "override-kv": "llama.context_length=int:32768", "batch-size": 6144, "cache-ram": 0}


@contextmanager
def long_prompt(daemon, length):
    """Keeps a slot busy with a prompt of `length` words."""
    with daemon.unread_chat("a", prompt=words(length, seed="long"), stream=True):
        eventually(lambda: daemon.model("gpu/a").get("running"))
        yield


def test_a_save_waits_for_the_batch_of_another_slot(start, each_build):
    daemon = start(llama_server=each_build, servers=server(parallel=2, **LONG_BATCHES), warm_return=SHORT_TIMEOUT)
    first = Talk(daemon).turn()
    with long_prompt(daemon, 6000):
        Talk(daemon, seed=1).turn()  # it takes the slot of the first
    assert first.ask().reused > 0.9
    assert "given up" not in daemon.log


def test_a_restore_and_its_erases_wait_for_the_batches_of_another_slot(start, current):
    daemon = start(llama_server=current, servers=server(**LONG_BATCHES), warm_return=SHORT_TIMEOUT)  # 4 shared slots
    talk = Talk(daemon).turn()
    swap_away(daemon)
    with long_prompt(daemon, 8000):
        assert talk.ask().reused > 0.9
    assert "given up" not in daemon.log


def test_a_save_that_is_given_up_beside_a_busy_slot_is_no_loss_and_is_made_later(start, tmp_path):
    disk = BadDisk(tmp_path)
    servers = server(parallel=2, **{"batch-size": 32, "kv-unified": "true"})
    servers["gpu"]["stall_timeout"] = "100ms"
    daemon = start(servers=servers, warm_return=SHORT_TIMEOUT, wrapper=disk.wrapper)
    with daemon.stream("a"):
        disk.stall.touch()
        talks = [Talk(daemon, seed, length=600).turn() for seed in range(STRIKES + 1)]
        assert daemon.log.count("saving was given up after") == STRIKES  # one for each request that waited
        assert warm(daemon)["saving"]
        disk.stall.unlink()
    daemon.reload(warm_return={})
    swap_away(daemon)
    assert talks[0].ask().reused > 0.9
