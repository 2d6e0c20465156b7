"""More conversations than slots, conversations that share a start, and what saving them may cost."""

import pytest

from llamasup.supervisor._keeper import IDLE_SECONDS
from tests.rig.daemon import cpu, presets, text_of
from tests.rig.small_models import WINDOW, hybrid_model, sliding_model
from tests.rig.talk import Talk, files, reuse_of, server, share_reused_by_a_crowd, swap_away, warm, words
from tests.rig.waiting import eventually, throughout

SHARED = {"parallel": 4, "kv-unified": "true"}
SWEEPS_IDLE_SLOTS = {"cache-idle-slots": "true"}
START = words(1200, seed="start")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "start_words"),
    [(SHARED | {"cache-ram": 1}, 0), (SHARED, 600), ({"parallel": 4}, 600)],
    ids=["pushed out of RAM", "one start", "one start and a divided cache"],
)
def test_twenty_conversations_on_four_slots_reuse_nearly_all(start, each_build, options, start_words):
    daemon = start(llama_server=each_build, servers=server(**options))
    assert share_reused_by_a_crowd(daemon, rounds=2, start_words=start_words) > 0.95


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["usual", "little RAM", "swa-full"])
def test_siblings_that_run_at_once_do_not_take_over_each_others_slots(start, current, kind):
    kinds = {"usual": {}, "little RAM": {"cache-ram": 1}, "swa-full": {"model": sliding_model(), "swa-full": "true"}}
    daemon = start(llama_server=current, servers=server(**SHARED, **kinds[kind]))
    assert share_reused_by_a_crowd(daemon, conversations=12, rounds=2, start_words=600, at_once=4) > 0.98


@pytest.mark.slow
def test_idle_slots_are_saved_before_a_full_shared_cache_empties_them(start, current):
    daemon = start(llama_server=current, servers=server(**SHARED, c=2048, **{"cache-idle-slots": "false"}))
    first = Talk(daemon, 0, 1200).turn()
    Talk(daemon, 1, 1200).turn()
    assert first.turn().reused > 0.95


@pytest.mark.slow
def test_status_names_the_cure_when_a_conversation_from_ram_had_to_be_computed_again(start, current):
    options = SHARED | SWEEPS_IDLE_SLOTS | {"model": sliding_model(), "swa-full": "true"}
    daemon = start(llama_server=current, servers=server(**options))
    Talk(daemon).turn(2 * WINDOW)
    text_of(daemon.chat("a"))
    swap_away(daemon)
    assert "cache-idle-slots = false" in eventually(lambda: warm(daemon)["advice"])
    assert warm(daemon)["computed_tokens"] > 1000


def test_a_load_restores_only_the_conversation_that_comes(start):
    daemon = start(servers=server(**SHARED))
    talks = [Talk(daemon, seed, 600).turn() for seed in range(6)]
    swap_away(daemon)
    eventually(lambda: warm(daemon)["conversations"] == 6)
    assert talks[0].turn().reused > 0.95
    assert daemon.log.count(": restored ") == 1
    assert reuse_of(talks[0])["code"] == "new_tokens"
    assert "its conversation was restored" in daemon.cli("explain", talks[0].request_id).stdout

    talks[0].messages[1]["content"] = words(300, seed=9)
    assert reuse_of(talks[0].ask())["code"] == "new_tokens"  # since all of its first prompt still holds
    talks[0].messages[1]["content"] = words(300, seed=8)
    assert reuse_of(talks[0].ask())["code"] == "prompt_changed"
    assert reuse_of(Talk(daemon, seed=7).ask())["code"] == "new_conversation"


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["full", "hybrid", "swa-full"])
def test_a_new_conversation_reuses_the_start_of_another_after_a_swap_and_a_restart(start, current, kind):
    """With this template llama.cpp takes no checkpoint where the start ends, so only a full cache can go back there."""
    kinds = {
        "full": {},
        "hybrid": {"model": hybrid_model()},
        "swa-full": {"model": sliding_model(), "swa-full": "true"},
    }
    daemon = start(llama_server=current, servers=server(**kinds[kind]))
    Talk(daemon, 0, 600, system=START).turn()
    swap_away(daemon)
    second = Talk(daemon, 1, 600, system=START).ask()
    assert second.cached_tokens > 0.95 * 1200
    assert ("were computed first" in reuse_of(second)["reason"]) == (kind != "full")
    daemon.stop()
    daemon.start()
    newcomer = Talk(daemon, 2, 600, system=START).ask()
    assert newcomer.cached_tokens > 0.95 * 1200
    assert warm(daemon)["computed_tokens"] == 0
    assert "got the start that it shares" in reuse_of(newcomer)["reason"]
    restored = newcomer.certainty
    computed = newcomer.ask(cache_prompt=False).certainty
    assert restored == pytest.approx(computed, abs=0.06)


def test_a_conversation_that_is_swept_into_ram_unsaved_is_fetched_before_its_siblings_push_it_out(start, current):
    """A short request makes llama.cpp clear the idle slots without a save, as one does that starts as a turn ends."""
    daemon = start(llama_server=current, servers=server(**SHARED, **SWEEPS_IDLE_SLOTS, **{"cache-ram": 1}))
    talks = [Talk(daemon, seed, 600, system=START).turn() for seed in range(2)]
    text_of(daemon.chat("a"))
    for seed in range(2, 4):
        Talk(daemon, seed, 600, system=START).turn()
    assert talks[1].turn().reused > 0.95
    assert warm(daemon)["computed_tokens"] < 10


def test_conversations_that_llama_cpp_keeps_in_ram_are_not_written_at_every_turn(start):
    daemon = start(servers=server(**SHARED))
    talks = [Talk(daemon, seed).turn() for seed in range(3)]
    talks[0].turn()
    eventually(lambda: warm(daemon)["conversations"] == 3)
    written = files(daemon)
    for talk in talks[1:] + talks:
        assert talk.turn().reused > 0.95
    assert files(daemon) == written
    assert ": restored " not in daemon.log


@pytest.mark.slow
def test_an_idle_model_saves_so_that_even_a_killed_daemon_returns_warm(start):
    daemon = start(servers=server())
    talk = Talk(daemon).turn()
    eventually((daemon.state / "warm/index.json").exists)
    daemon.kill()
    eventually(lambda: not daemon.processes())
    daemon.start()
    assert talk.turn().reused > 0.95


@pytest.mark.slow
def test_the_idle_save_follows_a_short_request_that_was_in_its_way(start):
    daemon = start(servers=server(parallel=2))
    Talk(daemon).turn()
    index = daemon.state / "warm/index.json"
    with daemon.stream("a"):
        throughout(lambda: not index.exists(), IDLE_SECONDS + 1)
    eventually(index.exists)


@pytest.mark.slow
def test_the_idle_save_of_a_cpu_model_computes_nothing_during_a_pause(start, current):
    models = presets(a={"c": 8192, "parallel": 1, "cache-ram": 512})
    daemon = start(llama_server=current, servers={"cpu": cpu(models)})
    for seed in range(2):  # the first then is in RAM, from where only a request can bring it back into the slot
        Talk(daemon, seed).turn()
    daemon.admin("pause").raise_for_status()
    eventually(lambda: files(daemon))
    throughout(lambda: len(files(daemon)) == 1, 2)


def test_no_more_is_written_than_a_day_allows(start):
    daemon = start(servers=server(**SHARED), warm_return={"daily_writes": "1MiB"})
    for seed in range(8):
        Talk(daemon, seed).turn()
    swap_away(daemon)
    daemon.stop()
    assert 0 < sum(file.stat().st_size for file in files(daemon)) <= 2**20
    assert "warm_return.daily_writes" in daemon.log
