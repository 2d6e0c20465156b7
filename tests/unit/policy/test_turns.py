"""Turns, holds and guesses, on a fake clock and with loads as slow as real ones."""

import random
from itertools import groupby
from statistics import median

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from bench.replay import Replay, replay
from bench.sessions import Turn, draw_sessions
from llamasup.config.schema import Priority
from llamasup.policy.gaps import Gaps
from llamasup.policy.reason import Reason, Why
from llamasup.policy.timings import Timing
from llamasup.policy.turns import GREATEST_STRETCH, QUESTION_SECONDS, SHARE_SURELY_LEFT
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


@pytest.mark.parametrize("seed", range(3))
def test_an_agent_with_slow_and_uneven_tools_is_held_beside_one_with_quick_tools(seed):
    """Cutting the slower agent's holds would lower the mean wait, but leave that agent a request or two a load."""
    dice = random.Random(seed)
    quick = [Turn(5, dice.uniform(0.2, 1), calls_a_tool=True) for _ in range(1200)]  # it outlasts the other
    slow = [Turn(5, dice.uniform(5, 15), calls_a_tool=True) for _ in range(16)]
    loads_of_each = Replay([quick, slow], load_seconds=30).run().loads / 2
    assert len(slow) / loads_of_each >= 3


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


@given(short_tokens=st.integers(1, 1000), asked_at=st.floats(40, 200))
def test_a_short_request_uses_a_draining_model_only_if_that_delays_no_swap(short_tokens, asked_at):
    world = World(load_seconds=5)
    long_answer = world.request(0, "a", 300)
    rival = world.request(6, "b", client="person")
    short = world.request(asked_at, "a", short_tokens / 10, size=Size(20, short_tokens))
    unbounded = world.request(asked_at, "a")
    world.run()
    assert world.started[rival] < world.ended[long_answer] + world.load_seconds + SLACK
    assert world.started[unbounded] > world.started[rival]
    assert world.waited(short) == 0 or short_tokens > 50


def test_a_short_request_that_came_too_early_starts_once_the_long_answer_has_run_long_enough():
    world = World(load_seconds=5, max_wait=0)
    long_answer = world.request(0, "a", 300)
    world.request(6, "b", client="person")
    short = world.request(7, "a", 4, size=Size(0, 40))
    world.run()
    assert world.started[short] == pytest.approx(world.started[long_answer] + 4 / SHARE_SURELY_LEFT)


@given(short_tokens=st.integers(10, 1000), long_seconds=st.floats(60, 1000), every=st.floats(1, 10))
def test_the_short_requests_of_one_drain_together_take_a_quarter_of_it_at_most(short_tokens, long_seconds, every):
    world = World(load_seconds=5)
    world.checks_reasons = False
    long_answer = world.request(0, "a", long_seconds)
    rival = world.request(6, "b", client="person")
    seconds = short_tokens / 10
    shorts = [world.request(40 + every * step, "a", seconds, size=Size(0, short_tokens)) for step in range(100)]
    world.run()
    went_first = [short for short in shorts if world.started[short] < world.started[rival]]
    assert len(went_first) * seconds <= SHARE_SURELY_LEFT * long_seconds + SLACK
    assert world.started[rival] < world.ended[long_answer] + QUESTION_SECONDS + world.load_seconds + SLACK


def test_short_requests_count_with_the_time_that_they_took_and_not_with_their_limit():
    world = World(load_seconds=5)
    world.request(0, "a", 300)
    world.request(6, "b", client="person")
    completions = [world.request(150 + 3 * step, "a", 0.4, size=Size(0, 256)) for step in range(50)]
    assert not any(map(world.run().waited, completions))


def test_an_answer_that_began_during_the_turn_does_not_use_up_the_short_requests_of_the_drain():
    world = World(load_seconds=5)
    world.request(0, "a", 200)
    world.request(12, "a", 60, size=Size(0, 600))
    world.request(40, "b", client="person")
    completion = world.request(75, "a", 0.4, size=Size(0, 32))
    assert world.run().waited(completion) == 0


def test_a_rival_that_has_left_does_not_use_up_the_short_requests_of_the_next_drain():
    world = World(load_seconds=5, max_wait=0)
    world.request(0, "a", 300)
    world.cancel(110, world.request(6, "b", client="person"))
    world.request(100, "a", 20, size=Size(0, 200))
    world.request(130, "b", client="person")
    short = world.request(131, "a", 20, size=Size(0, 200))
    assert world.run().waited(short) == 0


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


def test_a_short_request_passes_one_whose_limit_is_too_high_for_the_drain():
    world = World(load_seconds=5, max_wait=0)
    world.request(0, "a", 300)
    rival = world.request(6, "b", client="person")
    title = world.request(100, "a", 2, size=Size(0, 1000))
    completion = world.request(101, "a", 0.1, size=Size(0, 1))
    assert world.run().waited(completion) == 0
    assert world.started[title] > world.started[rival]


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


def test_a_request_that_turns_out_short_passes_an_unbounded_one_in_a_drain():
    world = World(load_seconds=5, max_wait=0)
    world.request(0, "a", 300)
    world.request(6, "b", client="person")
    world.request(100, "a", 20, client="chat")
    title = world.request(101, "a", 2, size=Size(0, 500), client="titles")
    world.run(until=102)
    world.scheduler.turns.timings.of["a"].on_speeds(100, 1000, 100)  # as when the model's first answer ends
    world.at(103, lambda: world.scheduler.on_tick(103))
    assert world.run().waited(title) < 5


def test_two_clients_with_one_task_on_one_model_both_keep_their_hold():
    world = World(load_seconds=15)
    first = world.agent(0, "a", 2, gap=2, conversation="one task", client="one")
    world.request(16.5, "a", 0.2, conversation="one task", client="two")
    world.request(16.6, "b", client="person")
    assert world.run().waited(first[1]) == 0
