"""A conversation outlives its child. Every promise is judged by the `cache_n` of the next answer."""

import json
import os
import shutil
import signal
import stat

import pytest

from tests.rig.daemon import gpu, presets
from tests.rig.fleet import started_hosts
from tests.rig.parts import TINY
from tests.rig.talk import Talk, files, reuse_of, server, swap_away, warm, words
from tests.rig.waiting import eventually, in_background, throughout


@pytest.mark.slow
def test_the_turn_after_a_swap_reuses_the_prompt_and_answers_as_if_there_had_been_none(start):
    """ggml-org/llama.cpp#28998: A with a long prompt, B, and A again."""
    daemon = start(servers=server())
    expected = Talk(daemon, length=2600).turn().turn().text
    daemon.reload(warm_return={"enabled": False})
    swap_away(daemon)
    daemon.reload(warm_return={})

    talk = Talk(daemon, length=2600).turn()
    assert talk.reused == 0
    swap_away(daemon)
    assert talk.turn().reused > 0.95
    assert talk.text == expected
    assert warm(daemon).items() >= {"saving": True, "cache": "full", "conversations": 1, "hits": 1, "misses": 0}.items()
    assert talk.messages[0]["content"][:40] not in daemon.log


@pytest.mark.slow
@pytest.mark.parametrize("slots", [{}, {"parallel": 3}], ids=["shared cache", "divided cache"])
def test_every_conversation_returns_and_not_only_the_last(start, slots):
    """mostlygeek/llama-swap#1064. The second sits out one whole stay of its model."""
    daemon = start(servers=server(**slots))
    talks = [Talk(daemon, seed, 900 + 50 * seed).turn() for seed in range(3)]
    swap_away(daemon)
    assert talks[0].turn().reused > 0.95
    assert talks[2].turn().reused > 0.95
    swap_away(daemon)
    assert [talk.turn().reused > 0.95 for talk in talks] == [True] * 3
    assert len(files(daemon)) == 3


def test_a_short_request_after_a_long_one_does_not_cost_the_long_one(start):
    daemon = start(servers=server(parallel=1))
    talk = Talk(daemon).turn()
    Talk(daemon, seed=1, length=200).ask()
    swap_away(daemon)
    assert talk.turn().reused > 0.95


@pytest.mark.slow
def test_a_conversation_outlives_an_idle_unload_and_a_restart(start):
    daemon = start(servers={"gpu": gpu(presets("a"), idle_unload="300ms")})
    talk = Talk(daemon).turn()
    eventually(lambda: daemon.model("gpu/a")["state"] == "unloaded")
    daemon.reload(servers={"gpu": gpu(presets("a"))})
    assert talk.turn().reused > 0.95

    talk.messages[-1]["content"] = words(500, seed=1)  # so that only a save at the stop can hold enough
    talk.turn()
    assert daemon.stop() == 0
    daemon.assert_no_processes()
    daemon.start()
    assert talk.turn().reused > 0.95
    modes = {stat.S_IMODE(path.stat().st_mode) for path in (daemon.state / "warm").iterdir()}
    assert (stat.S_IMODE((daemon.state / "warm").stat().st_mode), modes) == (0o700, {0o600})


@pytest.mark.slow
def test_other_dialects_and_broken_off_streams_return_too(start):
    daemon = start(servers=server())
    asks = {
        "/v1/messages": {"messages": [{"role": "user", "content": words(800, 1)}], "max_tokens": 4, "stream": True},
        "/v1/responses": {"input": words(900, 2), "max_output_tokens": 4},
        "/completion": {"prompt": words(700, 3), "n_predict": 4},
    }
    for path, body in asks.items():
        daemon.http.post(path, json={"model": "a", "temperature": 0, **body}).raise_for_status()
    with daemon.stream("a", prompt=words(1000, 4)):
        pass
    eventually(lambda: daemon.model("gpu/a")["running"] == 0)
    swap_away(daemon)
    assert [Talk(daemon, seed, length).ask().reused > 0.95 for seed, length in ((1, 800), (2, 900), (4, 1000))] == [
        True
    ] * 3
    answer = daemon.http.post("/completion", json={"model": "a", **asks["/completion"]})
    assert json.loads(answer.text)["timings"]["cache_n"] > 0.95 * 700


def test_short_prompts_are_not_saved(start):
    daemon = start(servers=server())
    talk = Talk(daemon, length=300).turn()
    swap_away(daemon)
    assert talk.turn().reused == 0
    assert not (daemon.state / "warm").exists()


@pytest.mark.slow
def test_a_child_that_has_slept_gets_its_conversation_back_however_long_it_takes_to_wake(start, each_build):
    servers = server(parallel=2, **{"sleep-idle-seconds": 1})
    daemon = start(llama_server=each_build, servers=servers, warm_return={"timeout": "1s"})

    def is_asleep():
        return daemon.http.get("/props", params={"model": "gpu/a"}).json()["is_sleeping"]

    talk = Talk(daemon).turn()
    swap_away(daemon)
    talk.turn()
    eventually(is_asleep)
    pid = daemon.pid("gpu/a")
    os.kill(pid, signal.SIGSTOP)  # this stands in for a slow load
    answer = in_background(talk.ask)
    throughout(lambda: not answer.done(), 1.5)
    os.kill(pid, signal.SIGCONT)
    assert answer.result().reused > 0.9

    unsaved = Talk(daemon, seed=1).turn()
    eventually(is_asleep)
    assert reuse_of(unsaved.ask())["code"] == "not_kept"


def test_sessions_that_open_alike_are_saved_apart_on_a_peer(make_daemon):
    beast, athena = started_hosts(make_daemon, coder={"c": 8192})
    sessions = [b"one", b"two", b"tr\xe8s " + b"long" * 1000]
    for session in sessions:
        talk = Talk(athena, model="mi25/coder")
        talk.messages += [{"role": "assistant", "content": "Yes."}, {"role": "user", "content": words(900, session)}]
        talk.ask(headers={"x-session-id": session})
        athena.chat("mi25/other").raise_for_status()
    assert len(files(beast)) == len(sessions)


@pytest.mark.slow
def test_a_child_that_wakes_on_replaced_weights_gets_no_file_of_the_old_ones(start, tmp_path):
    weights = shutil.copy(TINY, tmp_path / "mine.gguf")
    daemon = start(servers={"gpu": gpu(presets("b", a={"model": weights, "c": 8192, "sleep-idle-seconds": 1}))})
    talk = Talk(daemon).turn()
    swap_away(daemon)
    assert talk.turn().reused > 0.9
    eventually(lambda: daemon.http.get("/props", params={"model": "gpu/a"}).json()["is_sleeping"])
    shutil.copy(TINY, tmp_path / "newer.gguf").replace(weights)
    assert talk.ask().reused == 0
