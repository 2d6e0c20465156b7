"""Swaps on the real router."""

import pytest

from tests.rig.daemon import ENDLESS, cpu, error_of, gpu, is_whole, presets, served_by
from tests.rig.storm import counting_children, swap_storm
from tests.rig.waiting import eventually, in_background, process_state, stopped, throughout


@pytest.mark.slow
def test_a_storm_gets_every_answer_whole_with_few_loads_and_one_model_at_a_time(start):
    daemon = start(servers={"gpu": gpu(presets("a", "b", "c"))})
    with counting_children(daemon) as counts:
        replies = swap_storm(lambda model: daemon.chat(model, 60, stream=True), "abc")
    assert sum(map(is_whole, replies)) == 96
    assert daemon.loads() <= 24
    assert max(counts) == 1


def test_a_stream_ends_whole_before_its_model_is_evicted(start):
    daemon = start(servers={"gpu": gpu(presets("a", "b"), max_wait="0s")})
    with daemon.stream("a", 1500) as lines:
        with stopped(daemon.pid("gpu/a")):
            rival = in_background(daemon.chat, "b")
            assert daemon.wait_for_queue(1)[0]["reason"] == "a is finishing 1 running; then b loads"
        assert list(lines)[-1] == "data: [DONE]"
    assert served_by(rival.result()) == "gpu/b"


def test_requests_that_arrive_during_a_slow_load_are_grouped_by_model(start, load_gate):
    gate = load_gate()
    daemon = start(servers={"gpu": gpu(presets("b", "c", a=gate.options))})
    replies = []
    for model in "abcabc":
        replies.append(in_background(daemon.chat, model))
        daemon.wait_for_queue(len(replies))
    with counting_children(daemon) as counts:
        gate.open()
        assert [served_by(reply.result()) for reply in replies] == [f"gpu/{model}" for model in "abcabc"]
    assert (daemon.loads(), max(counts)) == (3, 1)


def test_endless_traffic_does_not_starve_another_model(start):
    daemon = start(servers={"gpu": gpu(presets("a", "b"), max_wait="1s")})
    daemon.chat("a")
    rival = None

    def keep_asking():
        while not (rival and rival.done()):
            assert is_whole(daemon.chat("a", 100, stream=True))

    agents = [in_background(keep_asking) for _ in range(3)]
    eventually(lambda: daemon.model("gpu/a")["running"] == 3)
    rival = in_background(daemon.chat, "b")
    assert served_by(rival.result(60)) == "gpu/b"
    for agent in agents:
        agent.result()


def test_an_interactive_request_goes_before_ten_queued_background_jobs(start):
    daemon = start(servers={"gpu": gpu(presets(a={"parallel": 1}))})
    order = []

    def ask(priority):
        served_by(daemon.chat("a", 100, {"X-Llamasup-Priority": priority}))
        order.append(priority)

    with daemon.stream("a"):
        asked = [in_background(ask, "background") for _ in range(10)]
        daemon.wait_for_queue(10)
        asked.append(in_background(ask, "interactive"))
        assert {waiter["code"] for waiter in daemon.wait_for_queue(11)} == {"slots_busy"}
    for future in asked:
        future.result()
    assert order == ["interactive"] + ["background"] * 10


def test_as_many_requests_are_admitted_as_the_child_has_slots(start):
    daemon = start(servers={"gpu": gpu(presets(a={"parallel": 2}))})
    with daemon.stream("a"), daemon.stream("a"):
        third = in_background(daemon.chat, "a")
        assert daemon.wait_for_queue(1)[0]["reason"] == "2 of 2 slots of a are busy"
        assert daemon.http.post("/tokenize", json={"model": "a", "content": "needs no slot"}).status_code == 200
    assert served_by(third.result()) == "gpu/a"


def test_models_max_keeps_two_and_evicts_the_longest_idle(start):
    daemon = start(servers={"gpu": gpu(presets("a", "b", "c"), models_max=2)})
    for model in "abac":
        served_by(daemon.chat(model))
    assert [model["state"] for model in daemon.server("gpu")["models"]] == ["loaded", "unloaded", "loaded"]
    assert len(daemon.children()) == 2


def test_a_startup_model_is_loaded_and_then_unloaded_when_idle_however_much_is_polled(start):
    eager = {"load-on-startup": "true"}
    daemon = start(servers={"gpu": gpu(presets(a=eager, b=eager), idle_unload="1s")})

    def poll():
        for path in ("/v1/models", "/models", "/v1/models/b", "/props?model=a", "/props?model=b", "/admin/heartbeat"):
            daemon.http.get(path).raise_for_status()
        assert not daemon.status()["pause"]["paused"]
        return "unloaded: idle" in daemon.log

    eventually(poll)
    throughout(lambda: poll() and not daemon.children(), 0.5)
    assert daemon.loads() == 1


def test_unload_waits_for_the_answers_in_flight(start):
    daemon = start(servers={"gpu": gpu(presets(a={"parallel": 1}))})
    with daemon.stream("a", 1500) as lines:
        pid = daemon.pid("gpu/a")
        with stopped(pid):
            unloading = in_background(daemon.admin, "unload", model="a")
            with daemon.unread_chat("a"):  # a waiter, whose reason shows that the unload has arrived
                eventually(lambda: daemon.wait_for_queue(1)[0]["reason"].startswith("a is draining"))
            daemon.wait_for_queue(0)
            assert not unloading.done()
        assert list(lines)[-1] == "data: [DONE]"
    assert unloading.result().json() == {"unloaded": ["gpu/a"]}
    assert process_state(pid) == "gone"


def test_a_full_queue_refuses_at_once(start):
    daemon = start(servers={"gpu": gpu(presets(a={"parallel": 1}))}, limits={"queue": 2})
    with daemon.stream("a"):
        waiting = [in_background(daemon.chat, "a") for _ in range(2)]
        daemon.wait_for_queue(2)
        assert error_of(daemon.chat("a")) == (503, "queue_full")
    assert all(served_by(future.result()) for future in waiting)


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_stops_the_work_and_frees_its_slot(start, stream):
    daemon = start(servers={"gpu": gpu(presets(a={"parallel": 1}))})
    with daemon.unread_chat("a", ENDLESS, stream=stream):
        eventually(lambda: daemon.model("gpu/a").get("running"))
    assert served_by(daemon.chat("a")) == "gpu/a"
    assert (daemon.status()["running"], daemon.loads()) == (0, 1)


def test_a_client_that_leaves_the_queue_causes_no_swap(start):
    daemon = start(servers={"gpu": gpu(presets("a", "b"))})
    with daemon.stream("a"):
        with daemon.unread_chat("b"):
            daemon.wait_for_queue(1)
        daemon.wait_for_queue(0)
    served_by(daemon.chat("a"))
    assert "gpu/b: loading" not in daemon.log


def test_a_load_whose_client_left_does_not_hold_up_the_next_model(start, load_gate):
    daemon = start(servers={"gpu": gpu(presets("b", a=load_gate().options))})
    with daemon.unread_chat("a"):
        pid = eventually(lambda: daemon.pid("gpu/a"))
    assert served_by(daemon.chat("b")) == "gpu/b"
    assert process_state(pid) == "gone"


@pytest.mark.parametrize("change", ["maintenance", "unload", "reload", "cancel", "lend"])
def test_a_waiting_startup_load_is_shown_and_can_be_called_off(start, change):
    daemon = start(servers={"gpu": gpu(presets("a"))}, pause={"linger": "1h"})
    daemon.chat("a")
    for seed in range(2):  # the second load replaces the first
        daemon.reload(servers={"gpu": gpu(presets("a", b={"load-on-startup": "true", "seed": seed}))})
    [load] = eventually(lambda: len(loads := daemon.status()["actions"]) == 1 and loads[0]["reason"] and loads)
    assert (load["target"], load["reason"]) == ("gpu/b", "a is in interactive use")

    if change == "reload":
        daemon.reload(servers={"gpu": gpu(presets("a", "b"))})
    else:
        fields = {"maintenance": {"target": "gpu/b", "on": True}, "cancel": {"id": load["id"]}}
        daemon.admin(change, **fields.get(change, {})).raise_for_status()
    eventually(lambda: not daemon.status()["actions"])
    daemon.admin("unload").raise_for_status()
    throughout(lambda: "gpu/b: loading" not in daemon.log, 0.3)
    assert "load-on-startup:" not in daemon.log


@pytest.mark.parametrize("fields", [{}, {"model": "cpu"}], ids=["all", "server"])
def test_an_unload_calls_off_a_waiting_startup_load_although_nothing_is_loaded(start, fields):
    daemon = start(servers={"cpu": cpu(presets("a"))})
    daemon.admin("pause")
    daemon.reload(servers={"cpu": cpu(presets("a", b={"load-on-startup": "true"}))})
    eventually(lambda: any(action["reason"] for action in daemon.status()["actions"]))
    assert daemon.admin("unload", **fields).json() == {"unloaded": []}
    eventually(lambda: not daemon.status()["actions"])
