"""Background CPU work steps aside for interactive GPU work, on real processes."""

import json
import time

import psutil
import pytest

from tests.rig.batches import requests, submit
from tests.rig.daemon import CHAT_PATH, chat_body, cpu, gpu, is_whole, presets, served_by, text_of
from tests.rig.parts import CHAT
from tests.rig.program import program
from tests.rig.reports import explain
from tests.rig.waiting import eventually, in_background, process_state, throughout

INTERACTIVE, BACKGROUND = ({"X-Llamasup-Priority": name} for name in ("interactive", "background"))


@pytest.fixture
def beast(start):
    def make(big=None, linger="0s", patience="30m", **config):
        servers = {"gpu": gpu(presets("a", "b")), "cpu": cpu(presets("other", big=big or {}), stall_timeout="1s")}
        return start(servers=servers, pause={"linger": linger, "patience": patience}, **config)

    return make


def is_frozen(daemon):
    return process_state(daemon.pid("cpu/big")) == "stopped"


def running_job(daemon, tokens, **fields):
    job = in_background(daemon.chat, "big", tokens, **fields)
    eventually(lambda: daemon.model("cpu/big").get("running"))
    return job


@pytest.mark.slow
def test_a_frozen_child_uses_no_cpu_and_its_answer_is_the_same(beast):
    daemon = beast(big={"model": CHAT}, linger="4s")
    ask = {"prompt": "Tell me about rivers.", "cache_prompt": False}
    undisturbed = text_of(daemon.chat("big", 60, **ask))
    child = psutil.Process(daemon.pid("cpu/big"))
    with daemon.stream("big", 60, **ask) as lines:
        with daemon.stream("a"):
            assert is_frozen(daemon)
            since = time.monotonic()
            cpu_before = sum(child.cpu_times()[:2])
        eventually(lambda: daemon.status()["pause"]["code"] == "interactive_session")
        assert "gpu/a for 127.0.0.1" in daemon.status()["pause"]["reason"]
        eventually(lambda: daemon.status()["pause"]["resumes_in"] < 3)
        assert sum(child.cpu_times()[:2]) - cpu_before < 0.03 * (time.monotonic() - since)
        events = [json.loads(line.removeprefix("data: ")) for line in lines if "[DONE]" not in line]
    assert "".join(event["choices"][0]["delta"].get("content") or "" for event in events) == undisturbed
    assert daemon.pid("cpu/big") == child.pid


def expected_load_seconds(daemon, model):
    daemon.admin("unload", model=model).raise_for_status()
    return explain(daemon, model)["decision"]["expected_wait"]


@pytest.mark.slow
def test_the_freeze_lands_before_the_swap_and_covers_a_model_that_is_loading(start, load_gate):
    cpu_gate = load_gate()
    gpu_gate = load_gate()
    servers = {"gpu": gpu(presets(a=gpu_gate.options)), "cpu": cpu(presets(big=cpu_gate.options), load_timeout="3s")}
    daemon = start(servers=servers, pause={"linger": "0s"})
    job = in_background(daemon.chat, "big")
    eventually(lambda: daemon.pid("cpu/big"))
    chat = in_background(daemon.chat, "a")
    eventually(lambda: daemon.model("gpu/a")["state"] == "loading")
    throughout(lambda: is_frozen(daemon), 3.5)  # which does not count against load_timeout
    gpu_gate.open()
    served_by(chat.result())
    cpu_gate.open()
    assert served_by(job.result()) == "cpu/big"
    assert expected_load_seconds(daemon, "cpu/big") is None, "a frozen load says nothing about the next"


def test_a_load_that_a_session_does_not_freeze_is_timed(start):
    servers = {"gpu": gpu(presets("a")), "cpu": cpu(presets("big"), priority="interactive")}
    daemon = start(servers=servers, pause={"linger": "1h"})
    served_by(daemon.chat("a"))
    served_by(daemon.chat("big"))
    assert expected_load_seconds(daemon, "cpu/big") is not None


def test_a_swap_waits_for_a_process_that_is_slow_to_freeze(start):
    servers = {"gpu": gpu(presets("a", "b")), "cpu": program("stuck", priority="background")}
    daemon = start(servers=servers, pause={"linger": "0s"})
    daemon.chat("b")
    in_background(daemon.http.post, "/v1/audio/speech", json={"model": "m", "input": "30"})
    eventually(lambda: daemon.model("cpu/m").get("running"))
    eventually(lambda: psutil.Process(daemon.pid("cpu/m")).status() == psutil.STATUS_DISK_SLEEP)
    began = time.monotonic()
    reply = in_background(daemon.chat, "a")
    eventually(lambda: "gpu/b: unloaded" in daemon.log)
    assert time.monotonic() - began >= 1  # which is the longest wait for a freeze
    assert served_by(reply.result(30)) == "gpu/a"


def test_no_background_work_starts_in_a_session_and_an_idle_child_is_left_alone(beast):
    daemon = beast()
    daemon.chat("big")
    with daemon.stream("a"):
        job = in_background(daemon.chat, "big")
        assert daemon.wait_for_queue(1)[0]["code"] == "interactive_request"
        assert not is_frozen(daemon)
    assert served_by(job.result()) == "cpu/big"


def test_background_gpu_work_opens_no_session(beast):
    daemon = beast(linger="1h", pools={"bulk": {"use": ["gpu/a"], "priority": "background"}})
    daemon.chat("a", headers=BACKGROUND)
    daemon.chat("a", service_tier="flex")
    daemon.chat("bulk")
    assert not daemon.status()["pause"]["paused"]
    daemon.chat("bulk", headers=INTERACTIVE, service_tier="flex")
    assert daemon.status()["pause"]["resumes_in"] > 3500


def test_a_pool_with_no_linger_lets_go_at_once(beast):
    daemon = beast(linger="1h", pools={"complete": {"use": ["gpu/a"], "linger": "0s"}})
    job = running_job(daemon, 1000)
    daemon.chat("complete")
    assert not daemon.status()["pause"]["paused"]
    assert served_by(job.result()) == "cpu/big"


@pytest.mark.parametrize("slots", [1, 2])
def test_an_interactive_request_thaws_the_cpu_server_and_waits_behind_no_job(beast, slots):
    daemon = beast(big={"parallel": slots}, linger="1h")
    with daemon.unread_chat("big", 100_000), daemon.unread_chat("big", 100_000):
        eventually(lambda: daemon.model("cpu/big").get("running"))
        daemon.chat("a")
        assert is_frozen(daemon)
        assert served_by(daemon.chat("big", headers=INTERACTIVE)) == "cpu/big"
        assert daemon.status()["running"] + daemon.status()["waiting"] == 2
        assert is_frozen(daemon) == bool(daemon.model("cpu/big")["running"])


def test_a_client_that_leaves_while_frozen_frees_its_slot(beast):
    daemon = beast(big={"parallel": 1}, linger="1h")
    with daemon.stream("big"):
        daemon.chat("a")
        assert is_frozen(daemon)
    eventually(lambda: daemon.model("cpu/big")["running"] == 0)
    assert served_by(daemon.chat("big", headers=INTERACTIVE)) == "cpu/big"


@pytest.mark.slow
def test_a_client_that_stays_gets_keep_alives(beast):
    daemon = beast(keep_alive="100ms")
    with daemon.stream("big", 1500) as lines:
        with daemon.stream("a"):
            assert ": keep-alive" in lines
        assert list(lines)[-1] == "data: [DONE]"


def test_after_patience_background_work_uses_the_gaps(beast):
    daemon = beast(linger="1h", patience="1s")
    with daemon.stream("big"):
        daemon.chat("a")
        eventually(lambda: not is_frozen(daemon))
        with daemon.stream("a"):
            assert is_frozen(daemon)
        eventually(lambda: not is_frozen(daemon))


@pytest.mark.slow
@pytest.mark.parametrize("action", ["unload", "reload", "stop"])
def test_a_frozen_child_is_thawed_to_finish_before_it_goes(beast, action):
    daemon = beast(linger="1h")
    daemon.admin("load", model="a")
    job = running_job(daemon, 1500, stream=True)
    pid = daemon.pid("cpu/big")
    daemon.chat("a")
    assert is_frozen(daemon)
    if action == "unload":
        daemon.admin("unload", model="big").raise_for_status()
    elif action == "reload":
        daemon.reload(servers=daemon.config["servers"] | {"cpu": cpu(presets(big={"seed": 1}))})
    else:
        assert daemon.stop() == 0
    assert is_whole(job.result())
    eventually(lambda: process_state(pid) == "gone")


def test_a_pause_by_hand_freezes_and_survives_a_restart(beast):
    daemon = beast()
    with daemon.stream("big"):
        assert daemon.cli("pause").stdout == "Background work is held: paused by hand until `llamasup resume`.\n"
        assert is_frozen(daemon)
    daemon.kill()
    job = in_background(daemon.start().http.post, CHAT_PATH, json=chat_body("big"))
    assert daemon.wait_for_queue(1)[0]["code"] == "paused_by_hand"
    assert served_by(daemon.chat("a")) == "gpu/a"
    assert daemon.cli("resume").stdout == "Background work may run.\n"
    assert served_by(job.result()) == "cpu/big"


def test_a_timed_pause_ends_by_itself(beast):
    daemon = beast()
    assert 3500 < daemon.admin("pause", duration="1h").json()["resumes_in"] <= 3600
    daemon.admin("pause", duration="1s").raise_for_status()
    assert served_by(daemon.chat("big")) == "cpu/big"
    assert daemon.cli("pause", "soon").returncode == 2

    for action in ("pause", "pause", "resume", "resume"):
        daemon.admin(action).raise_for_status()
    events = [each for each in daemon.http.get("/admin/history").json()["events"] if each["kind"] == "pause"]
    assert [each["state"] for each in events] == ["manual", "manual", "off", "manual", "off"]


def test_a_running_request_counts_as_paused_while_it_is_frozen_and_no_longer(beast):
    daemon = beast()

    def paused_seconds():
        return daemon.http.get("/admin/explain", params={"name": running["id"]}).json()["paused"]

    with daemon.stream("big"):
        [running] = daemon.status()["requests"]
        daemon.admin("pause").raise_for_status()
        eventually(lambda: paused_seconds() > 0.1, seconds=5)
        daemon.admin("unload", model="big", wait=False).raise_for_status()
        eventually(lambda: not is_frozen(daemon))
        while_frozen = paused_seconds()
        throughout(lambda: paused_seconds() == while_frozen, 0.1)
    eventually(lambda: not daemon.status()["running"])
    assert paused_seconds() == pytest.approx(while_frozen)


def test_a_held_batch_is_told_the_model_of_the_session_but_not_its_client(beast):
    daemon = beast(linger="1m")
    daemon.chat("a").raise_for_status()
    reason = submit(daemon, requests(1, "big")).wait_for_reason("interactive_session")["reason"]
    assert "(gpu/a)" in reason
    assert "(gpu/a for 127.0.0.1)" in daemon.status()["pause"]["reason"]
