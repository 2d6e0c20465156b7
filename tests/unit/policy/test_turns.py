"""How long a model's turn lasts and who goes next, on a fake clock and with loads as slow as real ones."""

from itertools import groupby
from statistics import median

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from bench.replay import replay
from bench.sessions import draw_sessions
from llamasup.config.schema import Priority
from llamasup.policy.timings import Timing
from llamasup.policy.turns import GREATEST_STRETCH, QUESTION_SECONDS
from llamasup.policy.waiting import Size
from tests.rig.world import World

LOADS = st.sampled_from([5, 15, 30, 90])
SLACK = 0.5  # for the guard and the unload


def lengths_of_turns(world):
    """Returns how many requests each model served in a row."""
    return [len(list(run)) for _, run in groupby(world.started, key=lambda ticket: ticket.model)]


@given(load_seconds=LOADS, gap=st.floats(0.1, 2), seconds=st.floats(0.5, 3))
def test_two_agents_make_many_turns_for_each_load(load_seconds, gap, seconds):
    world = World(load_seconds=load_seconds)
    world.checks_reasons = False
    world.agent(0, "a", 60, seconds, gap)
    world.agent(0.5, "b", 60, seconds, gap)
    assert len(world.run().outcomes) / len(world.loads) >= 5


@pytest.mark.parametrize("load_seconds", [4.1, 4.3, 4.5])
def test_tool_calls_of_half_a_load_are_learnt_within_the_first_turns(load_seconds):
    world = World(load_seconds=load_seconds)
    world.agent(0, "a", 100, seconds=0.3, gap=2.01)
    world.agent(0.01, "b", 100, seconds=0.3, gap=2.01)
    assert len(world.run(until=100).outcomes) / len(world.loads) >= 5


@pytest.mark.parametrize("load_seconds", [4.1, 4.3, 4.5])
@pytest.mark.parametrize("first_seconds", [0.1, 0.4, 2.5])
def test_an_agent_that_starts_second_is_not_taken_for_slow_and_kept_to_one_request_a_load(load_seconds, first_seconds):
    world = World(load_seconds=load_seconds)
    world.checks_reasons = False
    world.agent(0, "a", 100, seconds=0.1, gap=2.01)
    cold = world.request(0.01, "b", first_seconds, conversation="agent of b", client="agent of b")
    world.tool_calls.add(cold)
    world.when_answered[cold] = lambda: world.agent(world.now + 2.01, "b", 100, seconds=0.1, gap=2.01)
    world.run(until=100)
    assert sum(ticket.model == "b" for ticket in world.outcomes) >= 10


@pytest.mark.parametrize("calls_tools", [True, False])
def test_a_slower_agent_or_script_is_not_kept_to_one_request_for_each_load(calls_tools):
    world = World(load_seconds=4.3)
    world.checks_reasons = False
    world.agent(0, "quick", 1000, seconds=0.3, gap=2.01, calls_tools=calls_tools)
    slow = world.agent(0.5, "slow", 1000, seconds=2.5, gap=2.01, calls_tools=calls_tools)
    world.run(until=900)
    assert len(slow) / world.loads.count("slow") >= 2


def test_a_script_beside_an_agent_does_not_halve_the_turns_of_another_models_agent():
    def turns_of_b(*, has_a_script):
        world = World(load_seconds=10)
        world.checks_reasons = False
        world.agent(0, "a", 1000, gap=4)
        turns = world.agent(0.5, "b", 1000, gap=4)
        if has_a_script:
            world.agent(1, "a", 2000, gap=0.05, calls_tools=False, conversation="script", client="script")
        world.run(until=1200)
        return len(turns)

    assert turns_of_b(has_a_script=True) > 0.7 * turns_of_b(has_a_script=False)


def test_a_slow_first_answer_counts_no_more_than_the_next_ones():
    timing = Timing()
    for seconds in (41, 1, 1, 1):
        timing.on_answer(seconds)
    assert timing.answer_seconds == pytest.approx(11)


def test_one_load_from_a_cold_disk_does_not_lengthen_a_batchs_turn():
    world = World(load_seconds=3)
    world.request(0, "a")
    world.request(100, "b")
    world.run().load_seconds_of["a"] = 20
    world.batch(200, "a", 2000)
    first_line = world.batch(230, "b", 1)[0]
    assert world.run().waited(first_line) < QUESTION_SECONDS + 2 + world.load_seconds + SLACK


@pytest.mark.parametrize(
    ("rivals_priority", "rival_leaves", "loads"),
    [
        (Priority.INTERACTIVE, False, ["b", "a", "b", "a"]),
        (Priority.INTERACTIVE, True, ["b", "a", "a"]),
        (Priority.BACKGROUND, False, ["b", "a", "a", "b"]),
    ],
)
def test_a_question_during_an_unload_does_not_take_the_card_back_from_an_agent(rivals_priority, rival_leaves, loads):
    world = World(load_seconds=15)
    world.unload_seconds = 4
    agent = world.agent(0, "b", 2, gap=100, priority=rivals_priority)
    world.request(50, "a", seconds=60, client="someone")
    world.run(until=129)
    (rival,) = (ticket for ticket in agent if ticket not in world.started)
    world.run(until=131)
    assert world.processes == {"a": None}, "it is being unloaded"
    world.request(131, "a", client="someone else")
    if rival_leaves:
        world.cancel(132, rival)
    assert world.run().loads == loads


@pytest.mark.parametrize(("quick_seconds", "slow_seconds"), [(2, 60), (5, 30)])
def test_equal_agents_get_like_shares_although_one_model_loads_slowly(quick_seconds, slow_seconds):
    world = World(load_seconds=quick_seconds)
    world.checks_reasons = False
    world.load_seconds_of["c"] = slow_seconds
    agents = [world.agent(number / 2, model, 2000, seconds=2) for number, model in enumerate("abc")]
    world.run(until=3600)
    assert max(map(len, agents)) < 2 * min(map(len, agents))


def test_a_turn_grows_with_the_cost_of_a_swap():
    def usual_turn(load_seconds):
        world = World(load_seconds=load_seconds)
        world.checks_reasons = False
        world.agent(0, "a", 600)
        world.agent(0.5, "b", 600)
        return max(lengths_of_turns(world.run())[:4])

    assert usual_turn(30) > 3 * usual_turn(5)


@pytest.mark.parametrize(("slow_seconds", "slow_gap"), [(4, 0.2), (40, 0.2), (1, 8)])
def test_a_model_with_quick_answers_and_tools_gets_longer_turns_but_only_so_much(slow_seconds, slow_gap):
    world = World(load_seconds=30)
    world.checks_reasons = False
    quick = world.agent(0, "quick", 1500, seconds=1, gap=0.2)
    slow = world.agent(0.5, "slow", 1500, seconds=slow_seconds, gap=slow_gap)
    world.run(until=3000)

    def usual_wait(turns):
        waits = [world.waited(turn) for turn in turns if turn in world.started]
        return median(wait for wait in waits if wait > world.load_seconds)

    swap_cost = world.load_seconds + SLACK
    assert 1.3 * usual_wait(quick) < usual_wait(slow) < GREATEST_STRETCH * (12 + 10 * swap_cost) + swap_cost + 1
    assert usual_wait(quick) > 4 * swap_cost, "the slow model still has a turn of several swap costs"


@pytest.mark.parametrize(
    ("later_seconds", "waited_seconds", "goes_first"),
    [(2, 100, "later"), (19, 100, "earlier"), (2, 260, "earlier")],
)
def test_a_clearly_quicker_agent_loads_first_until_the_other_has_waited_long(later_seconds, waited_seconds, goes_first):
    world = World(load_seconds=30)
    turns = {
        "earlier": world.agent(0, "earlier", 2, seconds=20, gap=950),
        "later": world.agent(100, "later", 2, seconds=later_seconds, gap=900),
    }
    world.request(900, "c", 70 + waited_seconds, client="someone else")
    world.run(until=1060)
    expected = {name: world.scheduler.expected_wait(each[1], world.now) for name, each in turns.items()}
    world.run()
    assert turns["earlier"][1].arrived < turns["later"][1].arrived
    assert min(turns, key=lambda name: world.started[turns[name][1]]) == goes_first
    assert min(expected, key=expected.get) == ("later" if later_seconds == 2 else "earlier")


@settings(max_examples=max(settings.default.max_examples // 4, 4))
@given(load_seconds=LOADS, seconds=st.lists(st.floats(1, 40), min_size=3, max_size=3))
def test_no_agent_is_overtaken_for_ever_by_quicker_ones(load_seconds, seconds):
    world = World(load_seconds=load_seconds)
    world.checks_reasons = False
    for number, model in enumerate("abc"):
        world.agent(number, model, 60, seconds[number], gap=0.2)
    world.run()
    swap_cost = load_seconds + SLACK
    longest_turn = GREATEST_STRETCH * (12 + 10 * swap_cost)
    shortest_turn_of_the_third = 3 * swap_cost + max(seconds)
    assert max(map(world.waited, world.started)) < longest_turn + max(seconds) + shortest_turn_of_the_third + swap_cost


@given(load_seconds=LOADS, asked_at=st.floats(0, 1500), seconds=st.floats(0.5, 20))
def test_a_person_waits_at_most_30_seconds_for_a_turn_to_end(load_seconds, asked_at, seconds):
    world = World(load_seconds=load_seconds)
    for number, model in enumerate("abc"):
        world.agent(number, model, 150, seconds)
    question = world.request(asked_at + 10 * load_seconds + 300, "person", client="person")
    world.checks_reasons = False
    world.run(until=question.arrived - 1)
    world.checks_reasons = True
    world.run(until=question.arrived + QUESTION_SECONDS + 3 * (load_seconds + seconds + SLACK))
    started = world.started[question]
    late = [
        ticket for ticket, moment in world.started.items() if question.arrived + QUESTION_SECONDS < moment < started
    ]
    # Only a model that was loading already, or an agent that has had no answer yet, still serves those who waited.
    assert all(ticket.arrived < question.arrived + QUESTION_SECONDS for ticket in late)
    assert len({ticket.model for ticket in late}) <= 1


@pytest.mark.parametrize("asked_at", [101, 104])
def test_a_question_loads_before_agents_whether_it_came_before_them_or_after(asked_at):
    world = World(load_seconds=10)
    agents = [world.agent(0, "c", 2, gap=91, conversation=name, client=name) for name in ("one", "two")]
    world.request(85, "a", 20, client="first")
    question = world.request(asked_at, "b", client="person")
    world.run()
    assert world.started[question] < min(world.started[turns[1]] for turns in agents)


def test_endless_questions_do_not_starve_an_agent():
    world = World(load_seconds=10)
    world.checks_reasons = False
    turns = world.agent(0, "a", 2, gap=100)
    for number in range(400):
        world.request(20 + 5 * number, "xyz"[number % 3], conversation=str(number), client=str(number))
    assert world.run().waited(turns[1]) < 400


@given(load_seconds=LOADS, max_wait=st.sampled_from([0, 10, 120]))
def test_a_duration_is_a_hard_bound_for_agents_too(load_seconds, max_wait):
    world = World(load_seconds=load_seconds, max_wait=max_wait)
    world.checks_reasons = False
    world.agent(0, "a", 100)
    world.agent(0.5, "b", 100)
    world.run()
    assert max(map(world.waited, world.started)) <= max(max_wait, load_seconds + 1) + 2 + load_seconds + SLACK


def test_a_question_for_the_loaded_model_goes_before_an_agent_and_causes_no_load():
    world = World(load_seconds=5)
    world.request(0, "a", 200)
    agent = world.request(6, "b", is_resumed=True)
    question = world.request(150, "a", client="person")
    assert world.run().waited(question) == 0
    assert (world.loads, world.outcomes[agent]) == (["a", "b"], "answered")


def test_endless_questions_for_the_loaded_model_do_not_starve_an_agent():
    world = World(load_seconds=10)
    for number in range(400):
        world.request(5 * number, "a", 8, conversation=str(number), client=str(number))
    agent = world.request(20, "b", is_resumed=True)
    assert world.run().waited(agent) < 400


@given(st.lists(st.floats(0.5, 300), max_size=12), st.sampled_from([0, 0.1]))
@example([120], 0.1)  # it is away when its load ends
def test_a_pool_that_chooses_the_same_model_again_changes_no_load(moments, away_seconds):
    world = World(load_seconds=120)
    first = world.request(0, "a")
    second = world.request(0.1, "b")
    for moment in moments:
        world.reconsider(moment, first, away_seconds)
        world.at(moment + away_seconds / 2, lambda: world.scheduler.on_tick(world.now))  # as any other event would
    world.run()
    assert world.loads == ["a", "b"]
    assert world.started[first] < world.started[second]


def test_a_load_is_called_off_soon_after_its_pool_has_chosen_another_target():
    world = World(load_seconds=120)
    first = world.request(0, "a")
    second = world.request(1, "b")
    world.reconsider(10, first, away_seconds=1000)
    assert world.run(until=500).started[second] < 10 + world.load_seconds + 1


@pytest.mark.parametrize(("away_seconds", "is_question"), [(0, False), (1, False), (20, True)])
def test_an_agent_that_asks_again_at_once_is_still_in_mid_loop(away_seconds, is_question):
    world = World(load_seconds=5)
    turns = world.agent(0, "b", 2, gap=30)
    world.request(10, "a", 500, client="someone else")
    world.run(until=40)
    world.cancel(50, turns[1])
    again = world.request(50 + away_seconds, "b", conversation=turns[1].conversation, client=turns[1].client)
    waiting = world.run(until=75).scheduler.waiting
    assert again in waiting
    assert waiting.is_question(again) == is_question


def test_on_drawn_sessions_auto_waits_far_less_than_a_fixed_30_seconds_and_keeps_the_persons_bound():
    sessions = draw_sessions(30)
    automatic = replay(sessions, 3, 30, 4)
    assert automatic["mean_wait"] < 0.75 * replay(sessions, 3, 30, 4, max_wait=30)["mean_wait"]
    assert 0 < replay(sessions, 3, 30, 4, person_every=240)["person_worst_turn_wait"] <= QUESTION_SECONDS


def test_a_cached_prompt_does_not_make_a_model_seem_to_read_slowly():
    timing = Timing()
    timing.on_speeds(400, reading_speed=16_000, writing_speed=50)
    timing.on_speeds(1, reading_speed=160, writing_speed=50)
    assert timing.seconds_for(Size(1600, 0)) == pytest.approx(0.1)
    timing.on_speeds(400, reading_speed=1600, writing_speed=50)
    assert timing.seconds_for(Size(1600, 0)) == pytest.approx(1)
