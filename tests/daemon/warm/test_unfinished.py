"""A request that is stopped, refused or given up costs its conversation nothing that the model has computed."""

from itertools import islice

import pytest

from bench.measuring import url_of_child
from tests.rig.daemon import CHAT_PATH, chat_body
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


def stop_a_stream_at_its_first_token(talk):
    """No client can time that. So the stream is stopped later, and the child is then set back to the bare prompt."""
    with talk.daemon.stream("a", messages=talk.messages) as lines:
        assert len(list(islice(lines, 5))) == 5
    eventually(lambda: talk.daemon.model("gpu/a")["running"] == 0)
    (child,) = talk.daemon.children()
    key = {"Authorization": f"Bearer {child.environ()['LLAMA_API_KEY']}"}
    one_token = chat_body("a", 1, messages=talk.messages)
    talk.daemon.http.post(url_of_child(child) + CHAT_PATH, json=one_token, headers=key).raise_for_status()


@pytest.mark.slow
@pytest.mark.parametrize("stop", [stop_a_stream, stop_a_stream_at_its_first_token])
def test_a_hybrid_models_stopped_turn_is_saved_although_its_length_is_not_known(start, each_build, stop):
    daemon = start(llama_server=each_build, servers=server(model=hybrid_model(), **NO_RAM))
    talk = Talk(daemon)
    stop(talk)
    swap_away(daemon)
    assert talk.ask().reused > 0.95
    assert "saving failed" not in daemon.log


@pytest.mark.slow
def test_a_turn_in_ram_that_was_stopped_at_its_first_token_does_not_abort_a_hybrid_model(start, each_build):
    daemon = start(llama_server=each_build, servers=server(model=hybrid_model(), parallel=1))
    stop_a_stream_at_its_first_token(Talk(daemon))
    assert daemon.chat("a").is_success  # so short a request moves the turn to RAM without a save
    swap_away(daemon)
    assert "saving failed" not in daemon.log
