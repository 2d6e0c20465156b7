"""Expected waits, against the waits that follow on a fake clock."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bench.replay import replay
from bench.sessions import Turn, draw_sessions
from llamasup.config.schema import Priority
from llamasup.policy.swap_state import Phase
from llamasup.policy.waiting import Ticket
from tests.rig.host import Host, need
from tests.rig.world import World

USUAL_SECONDS = 20


def practised(models="ab", **options):
    """Returns a world that has timed each model's load and its usual answer. The last model stays loaded."""
    world = World(load_seconds=15, **options)
    for step, model in enumerate(models):
        world.request(100 * step, model, USUAL_SECONDS)
    return world.run()


def expected_and_real_wait(world, ticket):
    expected = world.run(until=ticket.arrived).scheduler.expected_wait(ticket, ticket.arrived)
    return expected, world.run().waited(ticket)


@pytest.mark.parametrize("load_seconds", [5, 30])
def test_the_expected_wait_for_a_swap_is_close_to_the_real_one(load_seconds):
    world = World(load_seconds=load_seconds)
    for step, model in enumerate("abab"):
        world.request(100 * step, model, 10)
    world.request(500, "b", 10)
    waiter = world.request(502, "a")
    for moment in (503, 511, 512):
        world.run(until=moment)
        world.at(moment, list)
        expected_start = moment + world.run(until=moment).scheduler.why(waiter, moment).seconds_left
        assert expected_start == pytest.approx(510 + load_seconds, abs=1)
    assert world.run().started[waiter] == pytest.approx(510 + load_seconds, abs=1)


def test_no_wait_is_promised_before_any_load_has_been_timed():
    world = World(load_seconds=30)
    first = world.request(0, "a")
    assert world.run(until=1).scheduler.why(first, 1).seconds_left is None


@given(slots=st.sampled_from([1, 2, 4]), earlier=st.integers(0, 12), their_model=st.sampled_from("ab"))
def test_earlier_requests_count_whichever_model_they_wait_for(slots, earlier, their_model):
    world = practised(slots=slots)
    for _ in range(earlier):
        world.request(1000, their_model, USUAL_SECONDS)
    expected, real = expected_and_real_wait(world, world.request(1000.001, "a"))
    assert expected == pytest.approx(real, abs=1)


def test_earlier_questions_for_other_models_count():
    world = practised("acdeb")
    questions = [world.request(1000 + number / 1000, model, USUAL_SECONDS) for number, model in enumerate("acde")]
    expected, real = expected_and_real_wait(world, questions[-1])
    assert real > 3 * (world.load_seconds + USUAL_SECONDS)
    assert expected == pytest.approx(real, abs=1)


@pytest.mark.parametrize("has_a_starving_agent", [False, True])
@pytest.mark.parametrize("model", ["a", "b"])
def test_a_long_answer_counts_only_until_it_is_put_aside(model, has_a_starving_agent):
    world = practised(slots=1)
    world.request(1000, "b", 3000, can_continue=True)
    if has_a_starving_agent:
        world.request(1001, "a", USUAL_SECONDS, is_resumed=True)
    expected, real = expected_and_real_wait(world, world.request(1600, model))
    assert expected == pytest.approx(real, abs=1)


def test_a_batch_line_that_will_be_put_back_keeps_nobody_waiting():
    world = practised(slots=1, makes_way=True)
    world.request(1000, "b", 600, Priority.BACKGROUND, is_batch=True)
    ticket = world.request(1002, "b")
    assert world.run(until=1001).scheduler.expected_wait(ticket, 1001) == world.run().waited(ticket) == 0


def test_a_frozen_answer_says_nothing_of_how_long_answers_take():
    world = practised(makes_way=True)
    world.request(1000, "b", USUAL_SECONDS + 1800, Priority.BACKGROUND)
    world.at(1005, lambda: world.scheduler.on_hold(True, world.now))
    world.at(2805, lambda: world.scheduler.on_hold(False, world.now))
    assert world.run().scheduler.turns.timings.of["b"].answer_seconds == pytest.approx(USUAL_SECONDS)


@pytest.mark.parametrize(("agents", "load_seconds"), [(2, 5), (3, 30), (5, 15)])
def test_agents_with_real_tool_calls_are_told_about_what_they_wait(agents, load_seconds):
    figures = replay(draw_sessions(30), agents, load_seconds, runs=5, estimates=True)
    assert figures["mean_expected_wait"] == pytest.approx(figures["mean_real_wait"], rel=0.2)
    assert figures["within_a_factor_of_two"] > 0.6


@pytest.mark.parametrize("agents", [2, 3])
def test_agents_that_never_pause_are_expected_to_use_their_whole_turns(agents):
    busy = [Turn(seconds=3, gap_after=1, calls_a_tool=True)] * 200
    figures = replay([busy] * agents, agents, load=5, runs=1, estimates=True)
    assert figures["mean_expected_wait"] == pytest.approx(figures["mean_real_wait"], rel=0.3)


def test_a_model_ahead_that_fits_beside_ours_costs_only_its_load():
    world = World(load_seconds=15, models_max=3, idle_unload=10)
    world.request(0, "b", USUAL_SECONDS)
    world.run()
    asked = [world.request(1000 + number / 10, model, USUAL_SECONDS) for number, model in enumerate("abc")]
    expected, real = expected_and_real_wait(world, asked[-1])
    assert real > 2 * world.load_seconds
    assert expected == pytest.approx(real, abs=1)


def test_a_request_that_needs_no_slot_waits_only_for_the_load():
    world = practised(slots=1)
    for _ in range(3):
        world.request(1000, "a", USUAL_SECONDS)
    expected, real = expected_and_real_wait(world, world.request(1000.001, "a", needs_slot=False))
    assert expected == pytest.approx(real, abs=1)


def test_waiters_of_other_servers_on_the_same_card_count():
    models = [f"{server}/m" for server in "pqrs"]
    host = Host({model: need(mi25=9) for model in models}, load_seconds=15)
    for step, model in enumerate(models):
        host.request(100 * step, model, USUAL_SECONDS)
    questions = [host.request(1000 + number, model, USUAL_SECONDS) for number, model in enumerate(models[:3])]
    expected, real = expected_and_real_wait(host, questions[-1])
    assert real > 2 * (host.load_seconds + USUAL_SECONDS)
    assert expected == pytest.approx(real, abs=2)


def test_a_request_that_gets_no_slot_before_its_models_turn_ends_is_told_of_the_rivals_turn():
    world = practised(slots=1)
    for _ in range(3):
        world.request(1000, "b", USUAL_SECONDS)
    world.request(1001, "a", USUAL_SECONDS)
    expected, real = expected_and_real_wait(world, world.request(1002, "b"))
    assert real > 4 * USUAL_SECONDS
    assert expected == pytest.approx(real, abs=1)


def test_background_work_is_promised_nothing_while_people_want_another_model():
    world = practised("abc")
    world.request(1000, "a", USUAL_SECONDS)
    world.request(1001, "b", USUAL_SECONDS)
    expected, real = expected_and_real_wait(world, world.request(1002, "a", priority=Priority.BACKGROUND))
    assert expected is None
    assert real > 2 * world.load_seconds


def test_a_question_is_told_only_of_the_agents_that_start_within_its_30_seconds():
    world = practised(slots=1)
    for _ in range(6):
        world.request(1000, "b", USUAL_SECONDS, ends_with_a_tool_result=True)
    expected, real = expected_and_real_wait(world, world.request(1001, "a"))
    assert real < 3 * USUAL_SECONDS
    assert expected == pytest.approx(real, abs=1)


def test_a_question_behind_an_agent_is_not_told_of_the_queue_that_it_cuts_short():
    world = practised("acb", slots=1, max_wait=30)
    for _ in range(8):
        world.request(1000, "b", USUAL_SECONDS, ends_with_a_tool_result=True)
    world.request(1001, "c", USUAL_SECONDS, ends_with_a_tool_result=True)
    expected, real = expected_and_real_wait(world, world.request(1002, "a"))
    assert real < 6 * USUAL_SECONDS
    assert expected == pytest.approx(real, abs=1)


def test_a_question_behind_another_servers_agent_cuts_a_queue_short_as_it_is_told():
    models = ("paint/a", "gpu/c", "gpu/b")
    host = Host(dict.fromkeys(models, need(mi25=13)), load_seconds=15, slots=1, max_wait=30)
    for step, model in enumerate(models):
        host.request(1 + 100 * step, model, USUAL_SECONDS)
    for _ in range(12):
        host.request(1000, "gpu/b", USUAL_SECONDS, ends_with_a_tool_result=True)
    host.request(1001, "gpu/c", USUAL_SECONDS, ends_with_a_tool_result=True)
    expected, real = expected_and_real_wait(host, host.request(1002, "paint/a"))
    assert real < 6 * USUAL_SECONDS
    assert expected == pytest.approx(real, abs=1)


@pytest.mark.parametrize("sizes", [[4], [5], [8], [15], [24], [2000], [6, 10], [6, 2000]])
def test_a_batch_behind_others_is_told_of_their_turn_or_of_their_last_lines(sizes):
    world = practised("ba")
    for number, lines in enumerate(sizes):
        world.batch(200, "a", lines, USUAL_SECONDS, client=f"batch {number}")
    expected, real = expected_and_real_wait(world, world.batch(205, "b", 1)[0])
    assert expected == pytest.approx(real, abs=USUAL_SECONDS)


@pytest.mark.parametrize("tells_its_size", [True, False], ids=["current", "from an older peer"])
@pytest.mark.parametrize("lines", [4, 2000])
def test_a_batch_behind_another_is_told_of_that_batchs_turn(lines, tells_its_size):
    world = practised("ba")
    world.batch(200, "a", lines, USUAL_SECONDS, tells_its_size=tells_its_size)
    expected, real = expected_and_real_wait(world, world.batch(205, "b", 1)[0])
    assert expected == pytest.approx(real, rel=0.15)


def test_a_person_is_not_told_of_the_turn_that_one_batch_keeps_against_another():
    world = practised("cba")
    world.batch(300, "a", 100, USUAL_SECONDS)
    world.batch(305, "b", 100, USUAL_SECONDS)
    question = Ticket("c", Priority.INTERACTIVE, 310)
    expected = world.run(until=310).scheduler.expected_wait(question, 310)
    real = world.request(310, "c", client="person")
    assert expected == pytest.approx(world.run().waited(real), abs=USUAL_SECONDS / 2)


@pytest.mark.parametrize("model", "ab")
def test_background_work_is_not_told_of_batch_lines_that_are_outside_their_hours(model):
    world = practised("ba", slots=1)
    world.checks_reasons = False
    world.at(199, lambda: world.scheduler.on_batches_held(True, 199))
    world.batch(200, "a", 100)
    world.request(204, "a", USUAL_SECONDS, Priority.BACKGROUND)
    expected, real = expected_and_real_wait(world, world.request(205, model, 2, Priority.BACKGROUND))
    assert expected == pytest.approx(real, abs=USUAL_SECONDS / 2)


def test_a_guess_that_would_be_called_off_adds_nothing_to_the_expected_wait():
    world = practised("ab", idle_load="a")
    world.request(1000, "b")
    world.run(until=1000 + 15 + 1 + 10 * 15 + 5)
    assert world.scheduler.residents["a"].phase is Phase.LOADING
    expected = world.scheduler.expected_wait(Ticket("b", Priority.INTERACTIVE, world.now), world.now)
    person = world.request(world.now, "b")
    assert expected == pytest.approx(world.run().waited(person), abs=1)
