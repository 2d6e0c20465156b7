"""When an idle model is held for its client's next request, and for how long."""

import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bench.replay import Replay
from bench.sessions import Turn
from llamasup.policy.gaps import Gaps
from tests.rig.world import World

SLACK = 0.5  # for the guard and the unload


@pytest.mark.parametrize("load_seconds", [1, 1.7, 3, 5, 10, 30])
@pytest.mark.parametrize("gap_in_loads", [0.8, 1, 1.2, 1.5, 2])
def test_holds_that_miss_an_agents_steady_tool_calls_soon_stop(load_seconds, gap_in_loads, monkeypatch):
    def seconds_for_fifteen_turns():
        world = World(load_seconds=load_seconds)
        world.checks_reasons = False
        world.agent(0, "a", 15, seconds=0.1, gap=gap_in_loads * load_seconds)
        world.agent(0.01, "b", 15, seconds=0.1, gap=gap_in_loads * load_seconds)
        world.run()
        return max(world.started.values())

    with_holds = seconds_for_fifteen_turns()
    monkeypatch.setattr(Gaps, "best_hold", lambda gaps, worth_seconds: 0)
    assert with_holds <= 1.1 * seconds_for_fifteen_turns()


def test_one_gap_of_another_length_brings_back_the_hold_that_steady_tool_calls_had_ended():
    gaps = Gaps(after_a_tool_call=True)
    for _ in range(3):
        gaps.on_gap(3.1)
    assert gaps.best_hold(worth_seconds=3) == 0
    gaps.on_gap(0.1)
    assert gaps.best_hold(worth_seconds=3) > 0


@pytest.mark.parametrize("seed", range(3))
def test_an_agent_with_slow_and_uneven_tools_is_held_beside_one_with_quick_tools(seed):
    """Cutting the slower agent's holds would lower the mean wait, but leave that agent a request or two a load."""
    dice = random.Random(seed)
    quick = [Turn(5, dice.uniform(0.2, 1), calls_a_tool=True) for _ in range(1200)]  # it outlasts the other
    slow = [Turn(5, dice.uniform(5, 15), calls_a_tool=True) for _ in range(16)]
    loads_of_each = Replay([quick, slow], load_seconds=30).run().loads / 2
    assert len(slow) / loads_of_each >= 3


@pytest.mark.parametrize(("calls_a_tool", "is_held"), [(True, True), (False, False)])
def test_a_model_is_held_after_a_tool_call_and_not_after_a_finished_answer(calls_a_tool, is_held):
    world = World(load_seconds=15)
    _, second = turns = [world.request(0, "a", conversation="c"), world.request(18, "a", conversation="c")]
    world.tool_calls.update(turns if calls_a_tool else [])
    world.request(15.5, "b", client="someone else")
    assert (world.run().waited(second) == 0) == is_held


def test_a_script_that_loops_without_tools_is_learnt():
    world = World(load_seconds=15)
    world.agent(0, "a", 40, gap=2, calls_tools=False)
    world.agent(0.5, "b", 40, gap=2, calls_tools=False)
    assert len(world.run().loads) <= 10


@given(gap=st.floats(3.1, 9.9), load_seconds=st.sampled_from([30, 90]))
def test_a_script_with_longer_but_steady_pauses_is_learnt_too(gap, load_seconds):
    world = World(load_seconds=load_seconds)
    world.agent(0, "a", 40, gap=gap, calls_tools=False)
    world.agent(0.5, "b", 40, gap=gap, calls_tools=False)
    assert len(world.run().loads) <= 16


@pytest.mark.parametrize(("load_seconds", "pause"), [(3, 4), (5, 6), (10, 9.5), (15, 7), (20, 9.5), (30, 6)])
def test_a_steady_script_beside_an_agent_is_not_kept_to_one_request_for_each_load(load_seconds, pause):
    world = World(load_seconds=load_seconds)
    world.checks_reasons = False
    world.agent(0, "a", 999, seconds=3)
    requests = world.agent(1, "b", 999, seconds=2, gap=pause, calls_tools=False)
    world.run(until=1800)
    assert len(requests) > 2 * world.loads.count("b")


def test_a_conversation_whose_tools_are_always_slow_is_hardly_waited_for():
    def hold_after(slow_calls):
        world = World(load_seconds=15, max_wait=300)
        turns = world.agent(0, "a", slow_calls + 2, gap=500)
        world.run(until=max(slow_calls - 0.5, 0) * 501)
        answer = turns[-1]
        rival = world.request(answer.arrived + 0.1, "b", client="someone else")
        return world.run().started[rival] - world.ended[answer] - world.load_seconds

    assert hold_after(30) < hold_after(0) / 2


@pytest.mark.parametrize("calls_a_tool", [True, False])
def test_one_client_that_changes_models_pays_no_hold(calls_a_tool):
    world = World(load_seconds=30)
    first = world.request(0, "a", conversation="planning", client="one")
    world.tool_calls.update([first] if calls_a_tool else [])
    second = world.request(31.1, "b", conversation="coding", client="one")
    assert world.run().waited(second) < world.load_seconds + 0.1


def test_agents_are_held_within_a_max_wait_of_only_a_few_swaps():
    world = World(load_seconds=5, max_wait=15)
    turns = [world.agent(moment, model, 60, seconds=0.5, gap=2) for moment, model in enumerate("ab")]
    assert len(world.run().loads) < 120 / 3
    assert max(world.waited(turn) for each in turns for turn in each) < 15 + 0.5 + 5 + SLACK


@pytest.mark.parametrize("load_seconds", [0.1, 0.3, 2])
def test_a_script_that_has_ended_is_not_waited_for_longer_than_a_swap_there_and_back(load_seconds):
    world = World(load_seconds=load_seconds)
    requests = world.agent(0, "a", 20, gap=0.01, calls_tools=False)
    rival = world.request(load_seconds + 20, "b", client="someone else")
    hold = world.run().started[rival] - world.ended[requests[-1]] - load_seconds - world.unload_seconds
    assert 0 < hold < 2 * (load_seconds + world.unload_seconds)


def test_a_hold_outlasts_another_clients_request_with_the_same_opening():
    world = World(load_seconds=15)
    first = world.agent(0, "a", 2, gap=2, conversation="one task")
    world.agent(17, "b", 2, conversation="one task")
    assert world.run().waited(first[1]) == 0


def test_a_model_is_held_for_a_client_that_leaves_as_soon_as_it_has_its_tool_call():
    world = World(load_seconds=15)
    world.request(0, "a", client="earlier")
    first = world.request(16, "a", 100, conversation="c", client="agent")
    world.tool_calls.add(first)
    world.request(17, "b", client="someone else")
    world.cancel(18, first)
    second = world.request(20, "a", conversation="c", client="agent", ends_with_a_tool_result=True)
    assert world.run().waited(second) == 0


def test_two_clients_with_one_task_on_one_model_both_keep_their_hold():
    world = World(load_seconds=15)
    first = world.agent(0, "a", 2, gap=2, conversation="one task", client="one")
    world.request(16.5, "a", 0.2, conversation="one task", client="two")
    world.request(16.6, "b", client="person")
    assert world.run().waited(first[1]) == 0
