"""A request that is stopped, refused or given up costs its conversation nothing that the model has computed."""

import pytest

from tests.rig.ports import free_port
from tests.rig.small_models import hybrid_model
from tests.rig.talk import Talk, server, swap_away, words
from tests.rig.waiting import eventually

NO_RAM = {"parallel": 1, "cache-ram": 0}


def stop_a_stream(talk):
    with talk.daemon.stream("a", messages=talk.messages):
        pass
    eventually(lambda: talk.daemon.model("gpu/a")["running"] == 0)


def longest_slot(daemon, port):
    slots = daemon.http.get(f"http://127.0.0.1:{port}/slots", params={"model": "a"}).json()
    return max(slot.get("n_prompt_tokens", 0) for slot in slots)


def test_a_stopped_or_refused_turn_keeps_a_conversation_that_ram_cannot_hold(start, each_build):
    daemon = start(llama_server=each_build, servers=server(**NO_RAM, c=2048))
    stopped = Talk(daemon, length=600)
    stop_a_stream(stopped)
    refused = Talk(daemon, seed=1, length=600).turn(remembered="Yes.")
    too_long = [*refused.messages[:-1], {"role": "user", "content": words(1500, seed=2)}]
    assert daemon.chat("a", messages=too_long).status_code == 400
    assert stopped.turn(remembered="Yes.").reused > 0.95
    assert refused.ask().reused > 0.95

    stopped.messages[-1]["content"] = words(600, seed=3)
    stop_a_stream(stopped)
    assert stopped.ask().reused > 0.95  # its file holds only half


def test_a_request_that_was_given_up_is_not_set_back_to_its_file_when_it_is_tried_again(start, current):
    servers = server(parallel=2, c=32768, **{"cache-ram": 0})
    port = servers["gpu"]["port"] = free_port()
    daemon = start(llama_server=current, servers=servers)
    talk = Talk(daemon, length=600).turn(remembered="Yes.")
    swap_away(daemon)
    talk.messages[-1]["content"] = words(600, seed=1)
    with daemon.unread_chat("a", 15_000, messages=talk.messages):
        eventually(lambda: ": restored " in daemon.log and longest_slot(daemon, port) > 1300)
    eventually(lambda: daemon.model("gpu/a")["running"] == 0)
    assert talk.ask().reused > 0.95
    assert daemon.log.count(": restored ") == 1


@pytest.mark.slow
def test_a_stopped_turn_is_rewound_to_its_prompt_although_its_length_is_not_known(start, older):
    daemon = start(llama_server=older, servers=server(model=hybrid_model(), **NO_RAM))
    talk = Talk(daemon)
    stop_a_stream(talk)
    swap_away(daemon)
    assert talk.ask().reused > 0.95
