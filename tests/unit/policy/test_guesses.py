"""What an idle card loads before anyone has asked for it, and when it loads nothing."""

import pytest

from llamasup.policy.reason import Reason, Why
from tests.rig.world import World

SLACK = 0.5  # for the guard and the unload


def test_an_idle_card_loads_the_model_of_a_conversation_that_is_out_on_a_tool_call():
    world = World(load_seconds=5)
    turns = world.agent(0, "a", 2, gap=40)
    world.request(8, "b", client="person")
    assert world.run().waited(turns[1]) == 0
    assert world.loads == ["a", "b", "a"]


@pytest.mark.parametrize(("asked_at", "loads"), [(20, ["a", "b"]), (200, ["a", "b", "a"])])
def test_a_guess_does_not_at_once_undo_a_load_by_hand_or_for_a_token_count(asked_at, loads):
    world = World(load_seconds=5)
    world.tool_calls.add(world.request(0, "a", conversation="agent", client="agent"))
    world.request(8, "b", 0.01, client="person", needs_slot=False)
    assert world.run(until=asked_at).loads == loads


@pytest.mark.parametrize("pause", [15, 25, 45])
def test_a_guess_that_was_in_a_persons_way_is_not_made_again_for_the_same_tool_call(pause):
    world = World(load_seconds=5)
    turns = world.agent(0, "a", 3, gap=400)
    world.agent(8, "b", 6, gap=pause, calls_tools=False)
    assert world.run(until=400).loads == ["a", "b", "a", "b"]

    world.request(420, "b", client="someone else")
    assert world.run().waited(turns[2]) == 0


def test_a_quiet_card_goes_back_to_idle_load_and_keeps_it():
    world = World(idle_load="home", idle_unload=600)
    world.request(0, "b")
    assert list(world.run().processes) == ["home"]
    assert world.loads == ["b", "home"]


def test_a_model_that_was_unloaded_for_being_idle_is_not_guessed():
    world = World(idle_unload=10)
    world.tool_calls.add(world.request(0, "a"))
    assert world.run().loads == ["a"]


def test_a_guess_gives_way_at_once():
    world = World(load_seconds=30, idle_load="home")
    world.at(0, lambda: world.scheduler.on_tick(0))
    real = world.request(10, "b")
    assert world.run(until=45).waited(real) < world.load_seconds + SLACK
    assert world.loads == ["home", "b"]


def test_nothing_is_guessed_after_an_unload_by_hand_or_a_failure():
    world = World(idle_load="home")
    world.request(0, "home")
    world.at(10, lambda: world.scheduler.on_retire("home", Reason(Why.UNLOAD, "by hand"), 10))
    assert not world.run().processes
    world.broken.add("home")
    world.request(100, "b")
    assert world.run().loads == ["home", "b", "home"]
