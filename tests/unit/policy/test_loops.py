"""Agents as they really behave: they time out and retry, rewrite their history, run side by side and hand work on."""

import itertools
from dataclasses import replace

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from llamasup.config.schema import Priority
from llamasup.policy.reason import Reason, Why
from llamasup.policy.retries import RETRY_SECONDS
from llamasup.policy.swap_state import Seat, Unload
from llamasup.policy.turns import QUESTION_SECONDS, SHORTEST_STARVATION_SECONDS, STARVATION
from llamasup.policy.waiting import Size
from tests.rig.world import World

LOAD_SECONDS = 15


@pytest.fixture
def world():
    world = World(load_seconds=LOAD_SECONDS)
    world.checks_reasons = False
    return world


def renamed_agent(world, moment, model, names, until):
    """Starts an agent whose conversation has the next of `names` at each turn. Returns its tickets, as they come."""
    tickets = []

    def ask(moment):
        ticket = world.request(
            moment, model, 3, conversation=next(names), client=model, ends_with_a_tool_result=bool(tickets)
        )
        tickets.append(ticket)
        if moment < until:
            world.tool_calls.add(ticket)
            world.when_answered[ticket] = lambda: ask(world.now + 1)

    ask(moment)
    return tickets


def tries_of(world, first_at, timeout, backoff, count, **traits):
    tries = [world.request(first_at + number * (timeout + backoff), "b", **traits) for number in range(count)]
    for each in tries:
        world.cancel(each.arrived + timeout, each)
    return tries


def until_answered(world, first_at, model, timeout, backoff, seconds):
    """Starts a client that tries again after each timeout. Returns its tries, as they come."""
    tries = []

    def ask(moment):
        if not tries or world.outcomes[tries[-1]] != "answered":
            tries.append(world.request(moment, model, seconds, conversation=model, client=model))
            world.cancel(moment + timeout, tries[-1])
            world.at(moment + timeout, lambda: ask(world.now + backoff))
        return []

    ask(first_at)
    return tries


@pytest.mark.parametrize(("timeout", "backoff"), [(60, 0.5), (120, 0.5), (60, 8)])
def test_an_agent_that_times_out_and_retries_gets_its_turn(world, timeout, backoff):
    world.agent(0, "a", 300, seconds=3)
    tries = tries_of(world, 100, timeout, backoff, 6, conversation="b", client="b", ends_with_a_tool_result=True)
    world.run()
    first_served = next(each for each in tries if each in world.started)
    assert 10 * LOAD_SECONDS < world.started[first_served] - tries[0].arrived < 20 * LOAD_SECONDS


def test_a_question_that_times_out_within_the_30_seconds_gets_its_turn():
    world = World(load_seconds=2)
    world.agent(0, "a", 300, gap=0.2)
    tries = tries_of(world, 100, timeout=20, backoff=1, count=2, conversation="b", client="b")
    assert world.run().started[tries[1]] - tries[0].arrived < QUESTION_SECONDS + 5


def test_a_request_long_after_one_that_left_waits_from_the_start(world):
    world.agent(0, "a", 300, seconds=3, gap=0.1)
    _, later = tries_of(world, 100, 25, RETRY_SECONDS + 1, 2, conversation="b", client="b")
    world.run(until=later.arrived)
    assert world.scheduler.waiting.since(later) == later.arrived


def test_an_agent_that_rewrites_its_first_messages_is_still_an_agent(world):
    rewriting = renamed_agent(world, 0, "a", map(str, itertools.count()), until=1800)
    steady = world.agent(0.5, "b", 1000, seconds=3)
    world.run(until=1800)
    assert len(steady) == pytest.approx(len(rewriting), rel=0.3)
    assert len(world.loads) < 15


def test_sub_agents_with_the_same_first_messages_are_all_agents(world):
    for number in range(3):
        renamed_agent(world, 1.3 * number, "a", itertools.repeat("same"), until=1800)
    world.agent(0.5, "b", 1000, seconds=3)
    assert len(world.run(until=1800).loads) < 15


def test_the_old_name_of_a_rewritten_conversation_is_not_expected_back(world):
    renamed_agent(world, 0, "a", map(str, itertools.count()), until=40)
    world.request(50, "b", client="person")
    assert world.run().loads == ["a", "b"]


def test_a_client_whose_tool_calls_hand_the_work_to_another_model_pays_no_hold(world):
    tickets = []

    def ask(moment):
        model = "ab"[len(tickets) % 2]
        tickets.append(world.request(moment, model, conversation=model, client="one"))
        world.tool_calls.add(tickets[-1])
        if len(tickets) < 10:
            world.when_answered[tickets[-1]] = lambda: ask(world.now + 0.01)

    ask(0)
    assert max(map(world.run(until=170).waited, tickets)) < LOAD_SECONDS + 0.5


def test_one_clients_agents_that_run_side_by_side_are_held_for(world):
    world.agent(0, "a", 100, gap=2, client="one")
    world.agent(0.5, "b", 100, gap=2, client="one")
    assert len(world.run().outcomes) / len(world.loads) > 10


def test_a_model_waits_for_a_turn_while_its_rival_has_one_or_is_due_one(world):
    world.request(0, "a", seconds=100)
    world.request(20, "b")
    scheduler = world.run(until=20).scheduler
    assert [scheduler.waits_for_a_turn(model, 49) for model in "ab"] == [False, True]
    assert [scheduler.needs_a_load(model, 49) for model in "ab"] == [False, False]
    assert [scheduler.waits_for_a_turn(model, 51) for model in "ab"] == [True, False]
    assert [scheduler.needs_a_load(model, 51) for model in "ab"] == [True, False]


@pytest.mark.parametrize("is_an_agent", [False, True])
def test_a_timeout_that_is_shorter_than_the_load_gets_an_answer_for_its_swap(world, is_an_agent):
    world.agent(0, "a", 300, seconds=3, gap=0.2)
    tries = tries_of(world, 100, 10, 2, 60, conversation="b", client="b", ends_with_a_tool_result=is_an_agent)
    world.run(until=tries[-1].arrived)
    answers = sum(world.outcomes.get(each) == "answered" for each in tries)
    assert answers >= world.loads.count("b") - 1 > 0


def test_a_retry_keeps_its_wait_behind_a_newer_request_for_its_model(world):
    world.agent(0, "a", 300, seconds=3)
    tries = tries_of(world, 100, 120, 0.5, 2, conversation="b", client="b", ends_with_a_tool_result=True)
    world.request(215, "b", conversation="c", client="c", ends_with_a_tool_result=True)
    assert world.run().started[tries[1]] - tries[0].arrived < 13 * LOAD_SECONDS


def test_requests_that_their_pool_sends_elsewhere_do_not_add_up_to_a_swap(world):
    def spill(ticket):
        del world.work[ticket]
        return world.scheduler.on_reconsidered(ticket, world.now)

    world.agent(0, "a", 300, seconds=3, gap=0.2)
    for number in range(20):
        ticket = world.request(100 + 25 * number, "b", conversation="b", client="b")
        world.at(ticket.arrived + 5, lambda ticket=ticket: spill(ticket))
    assert world.run().loads == ["a"]


def test_a_lower_models_max_spares_the_load_that_a_request_waits_for():
    world = World(load_seconds=LOAD_SECONDS, models_max=2)
    world.request(0, "a")
    waiter = world.request(100, "b")
    scheduler = world.run(until=114).scheduler
    (server,) = scheduler.servers
    server.rules = replace(server.rules, models_max=1)
    actions = scheduler.on_seats(server, {model: Seat(server) for model in "ab"}, 114)
    assert [(type(action), action.model) for action in actions] == [(Unload, "a")]
    assert waiter in scheduler.waiting


def test_completions_that_an_editor_calls_off_do_not_add_up_to_a_swap(world):
    world.agent(0, "a", 100, seconds=3, gap=0.2)
    tries_of(world, 20, timeout=0.8, backoff=0.2, count=200, conversation="file", client="editor")
    assert world.run().loads == ["a"]


def test_an_answer_that_a_timeout_cut_short_is_tried_again_on_the_loaded_model(world):
    world.agent(0, "a", 300, seconds=3)
    first, second = tries_of(world, 100, timeout=60, backoff=2, count=2, seconds=20, conversation="b", client="b")
    world.run()
    assert first in world.started
    assert (world.outcomes[first], world.outcomes[second], world.waited(second)) == ("cancelled", "answered", 0)


def test_a_person_who_stops_an_answer_and_changes_models_pays_no_hold(world):
    world.cancel(20, world.request(0, "a", seconds=60, client="one"))
    changed = world.request(21, "b", client="one")
    assert world.run().waited(changed) < LOAD_SECONDS + 0.5


def test_a_slow_model_that_nobody_uses_gives_up_its_place_to_two_agents():
    world = World(load_seconds=5, models_max=2)
    world.checks_reasons = False
    world.load_seconds_of["large"] = 30
    world.request(0, "large")
    world.agent(100, "a", 300, seconds=3)
    world.agent(600, "b", 150, seconds=3)
    assert world.run().loads == ["large", "a", "b"]


@pytest.mark.parametrize(("agents", "models"), [(6, 6), (10, 2)])
def test_agents_that_wait_long_for_each_other_do_not_delay_a_person(agents, models):
    world = World(load_seconds=5, slots=2)
    world.checks_reasons = False
    for number in range(agents):
        world.agent(number, f"m{number % models}", 10, seconds=60, conversation=str(number), client=str(number))
    questions = [world.request(moment, "person", client="person") for moment in (900, 1300, 1700)]
    assert max(map(world.run().waited, questions)) < QUESTION_SECONDS + 60 + 2 * 5 + 1


@pytest.mark.parametrize("is_reconsidered", [False, True])
def test_only_one_starving_agent_goes_before_a_question(world, is_reconsidered):
    agents = [world.request(100, model, 40, ends_with_a_tool_result=True) for model in "abc"]
    questions = [world.request(10 * n, "xyz"[n % 3], 2, conversation=str(n), client=str(n)) for n in range(100)]
    for question in questions if is_reconsidered else ():
        for second in range(5, 240, 5):
            world.reconsider(question.arrived + second, question)
    starts = world.run().started

    def agents_before(question):
        """Counts the agents whose loads began while the question waited."""
        return sum(question.arrived < starts[each] - LOAD_SECONDS < starts[question] for each in agents)

    assert max(starts[each] for each in agents) < questions[-1].arrived
    assert max(map(agents_before, questions)) == 1


def test_endless_questions_do_not_starve_an_agent_where_two_models_fit():
    world = World(load_seconds=LOAD_SECONDS, models_max=2)
    world.checks_reasons = False
    agent = world.request(100, "a", ends_with_a_tool_result=True)
    for number in range(100):
        world.request(15 * number, "wxyz"[number % 4], 2, conversation=str(number), client=str(number))
    assert world.run().waited(agent) < 600


def test_agents_fill_the_slots_once_although_a_question_has_waited_out_their_load():
    world = World(load_seconds=60, slots=2)
    agents = [world.request(0, "a", 10, ends_with_a_tool_result=True) for _ in range(3)]
    question = world.request(1, "b", client="person")
    starts = world.run().started
    assert [starts[each] < starts[question] for each in agents] == [True, True, False]


@pytest.mark.parametrize(
    ("asked_at", "comes_back", "is_held"), [(0, False, True), (0, True, False), (15, False, False)]
)
def test_a_cut_answer_is_waited_for_only_after_a_long_wait_and_until_its_retry(world, asked_at, comes_back, is_held):
    world.request(0, "a", seconds=0.1)
    world.cancel(20, world.request(asked_at, "a", seconds=60, client="one"))
    if comes_back:
        world.request(20.2, "a", seconds=0.1, client="one")
    rival = world.request(20.1, "b", client="another")
    expected = world.run(until=20.9).scheduler.expected_wait(rival, 20.9)
    assert (world.run().waited(rival) > LOAD_SECONDS + 9) == is_held
    assert expected == pytest.approx(world.started[rival] - 20.9, abs=1)


@pytest.mark.parametrize(("client", "asked_at", "longest_wait"), [("b", 21, 30.5), ("person", 0.5, 60.5)])
def test_a_load_for_a_retry_delays_neither_its_own_client_nor_a_person_past_the_bound(client, asked_at, longest_wait):
    world = World(load_seconds=30)
    tries_of(world, 0, timeout=10, backoff=0.1, count=2, conversation="b", client="b")
    tries_of(world, 20.2, timeout=8, backoff=0, count=int(client != "b"), conversation="b", client="b")
    other = world.request(asked_at, "x", client=client)
    world.request(31, "b", 300, Priority.BACKGROUND)
    assert world.run().waited(other) < longest_wait


@pytest.mark.parametrize(
    ("returned_results", "typed_at", "is_a_question"),
    [(True, 100, True), (True, 19, False), (False, 100, False), (False, 700, True)],
)
def test_what_is_typed_in_place_of_a_tools_result_is_a_question(world, returned_results, typed_at, is_a_question):
    traits = {"conversation": "b", "client": "b"}
    world.tool_calls.add(world.request(0, "b", **traits))
    world.tool_calls.add(world.request(17, "b", ends_with_a_tool_result=returned_results, **traits))
    world.at(18.5, lambda: world.scheduler.on_retire("b", Reason(Why.UNLOAD, "so that the next request queues"), 18.5))
    typed = world.request(typed_at, "b", **traits)
    assert world.run(until=typed_at).scheduler.waiting.is_question(typed) == is_a_question


@settings(max_examples=max(settings.default.max_examples // 6, 4))
@given(
    dice=st.randoms(use_true_random=False),
    models_max=st.integers(1, 2),
    load_seconds=st.sampled_from([2, 15, 60]),
)
def test_whatever_clients_retry_or_rewrite_each_request_ends_and_is_told_the_truth(dice, models_max, load_seconds):
    world = World(dice, load_seconds=load_seconds, slots=2, faults=0.05, models_max=models_max)
    tickets = []
    for _ in range(60):
        traits = {"conversation": dice.choice("pqr"), "client": dice.choice("xy")}
        traits["ends_with_a_tool_result"] = dice.random() < 0.5
        ticket = world.request(dice.uniform(0, 600), dice.choice("abc"), dice.choice([1, 20, 90]), **traits)
        tickets.append(ticket)
        if dice.random() < 0.7:
            world.tool_calls.add(ticket)
        if dice.random() < 0.4:
            world.cancel(ticket.arrived + dice.choice([1, 8, 40]), ticket)
        elif dice.random() < 0.2:
            world.reconsider(ticket.arrived + 5, ticket)
    assert world.run().outcomes.keys() == set(tickets)


def test_an_eviction_for_background_work_that_is_out_of_patience_serves_that_work():
    world = World(load_seconds=LOAD_SECONDS, patience=100)
    world.unload_seconds = 2
    world.agent(0, "a", 200, seconds=3, linger=60)
    world.request(20, "b", priority=Priority.BACKGROUND)
    assert world.run().loads == ["a", "b", "a"]


@pytest.mark.parametrize("max_wait", [None, 30])
def test_a_person_does_not_wait_for_a_whole_queue_of_sub_agents(max_wait):
    world = World(load_seconds=LOAD_SECONDS, slots=1, max_wait=max_wait)
    for _ in range(12):
        world.request(0, "a", 20, ends_with_a_tool_result=True)
    question = world.request(20, "b", client="person")
    assert world.run().waited(question) < QUESTION_SECONDS + 20 + LOAD_SECONDS + 1


def test_short_requests_do_not_keep_a_long_answer_from_being_put_aside(world):
    world.request(0, "a", 600, can_continue=True)
    for number in range(3):
        name = str(number)
        world.agent(100 + number, "a", 100, seconds=3, gap=0.1, size=Size(20, 30), conversation=name, client=name)
    question = world.request(110, "b", client="person")
    assert world.run().waited(question) < QUESTION_SECONDS + 3 + LOAD_SECONDS + 1


def test_no_guess_evicts_the_model_of_an_agent_that_may_not_swap(world):
    world.agent(0, "a", 2, gap=500)
    world.request(20, "b", client="person")
    turns = world.agent(36, "b", 20, may_swap=False)
    world.run(until=100)
    assert [world.outcomes[each] for each in turns] == ["answered"] * 20


def test_a_script_that_may_not_swap_gets_no_longer_turn_than_another():
    def agents_wait(may_swap):
        world = World(load_seconds=LOAD_SECONDS)
        world.checks_reasons = False
        world.request(0, "a", 30)
        for name in "xyz":
            world.agent(20, "a", 150, 3, 0.1, calls_tools=False, conversation=name, client=name, may_swap=may_swap)
        agent = world.request(60, "b", ends_with_a_tool_result=True)
        return world.run().waited(agent)

    assert agents_wait(may_swap=False) == pytest.approx(agents_wait(may_swap=True), abs=5)


@pytest.mark.parametrize(("load_seconds", "timeout", "max_wait"), [(30, 20, None), (90, 60, None), (15, 10, 5)])
def test_two_clients_whose_timeouts_are_shorter_than_a_load_do_not_call_off_each_others_loads(
    load_seconds, timeout, max_wait
):
    world = World(load_seconds=load_seconds, max_wait=max_wait)
    both = [until_answered(world, first_at, model, timeout, 1, 2) for first_at, model in ((0, "a"), (3, "b"))]
    world.run(until=4 * load_seconds)
    assert [world.outcomes.get(tries[-1]) for tries in both] == ["answered", "answered"]


@given(
    load_seconds=st.integers(5, 90),
    timeout=st.integers(12, 60),
    backoff=st.integers(1, 8),
    share_for_the_answer=st.floats(0.05, 0.5),
)
def test_a_client_that_keeps_trying_beside_an_agent_is_answered_after_few_loads(
    load_seconds, timeout, backoff, share_for_the_answer
):
    world = World(load_seconds=load_seconds)
    world.checks_reasons = False
    world.agent(0, "a", 60, seconds=10, gap=0.5)
    tries = until_answered(world, 100, "b", timeout, backoff, share_for_the_answer * timeout)
    world.run(until=700)
    assert world.outcomes.get(tries[-1]) == "answered"
    assert world.loads.count("b") <= 2


def test_with_max_wait_a_person_behind_an_agent_does_not_wait_for_a_whole_queue():
    world = World(load_seconds=LOAD_SECONDS, slots=1, max_wait=30)
    for _ in range(12):
        world.request(0, "a", 20, ends_with_a_tool_result=True)
    world.request(19, "b", 2, ends_with_a_tool_result=True, client="agent")
    question = world.request(20, "b", client="person")
    assert world.run().waited(question) < 30 + 20 + LOAD_SECONDS + 3


def test_with_max_wait_short_requests_do_not_keep_a_long_answer_from_stepping_aside_for_a_person_behind_an_agent():
    world = World(load_seconds=LOAD_SECONDS, max_wait=30)
    world.checks_reasons = False
    world.request(0, "a", 600, can_continue=True)
    for name in "123":
        world.agent(100 + int(name), "a", 200, seconds=3, gap=0.1, size=Size(20, 30), conversation=name, client=name)
    world.request(109, "b", 2, ends_with_a_tool_result=True, client="agent")
    question = world.request(110, "b", client="person")
    assert world.run(until=700).waited(question) < 30 + LOAD_SECONDS + 6


def test_background_work_that_is_out_of_patience_fills_the_slots_of_each_load():
    world = World(load_seconds=LOAD_SECONDS, slots=4, patience=100)
    world.agent(0, "a", 100, seconds=3, linger=60)
    work = [world.request(20, "b", 5, Priority.BACKGROUND) for _ in range(8)]
    world.run(until=300)
    assert all(world.outcomes[each] == "answered" for each in work)
    assert world.loads.count("b") == 2


@pytest.mark.parametrize("traits", [{"is_batch": True}, {"can_restart": True}])
def test_on_a_cpu_server_background_work_that_is_out_of_patience_waits_for_a_loop_to_end(traits):
    world = World(load_seconds=LOAD_SECONDS, makes_way=True, patience=100)
    world.agent(0, "a", 100, seconds=3, linger=60)
    work = world.request(20, "b", 5, Priority.BACKGROUND, **traits)
    assert world.run().loads == ["a", "b"]
    assert world.outcomes[work] == "answered"


def test_a_waiter_is_told_whether_the_loaded_model_keeps_its_turn_or_is_finishing(world):
    world.agent(0, "a", 100, seconds=20)
    waiter = world.request(40, "b", client="person")

    def reason_at(moment):
        return world.run(until=moment).scheduler.why(waiter, moment).text

    assert reason_at(50) == "a keeps its turn while its agents ask, for at most 20s more; then b loads"
    assert reason_at(71) == "a is finishing 1 running; then b loads"


@pytest.mark.parametrize("is_asked_again", [False, True])
def test_an_answer_that_is_stopped_after_its_turn_lets_nothing_more_go_before_a_person(is_asked_again):
    world = World(load_seconds=LOAD_SECONDS, slots=1)
    world.cancel(120, world.request(0, "a", 300, client="first"))
    world.request(1, "a", 120, Priority.BACKGROUND, is_batch=True)
    if is_asked_again:
        world.request(123, "a", 300, client="first")
    question = world.request(60, "b", client="second")
    assert world.run().started[question] < 120 + LOAD_SECONDS + 1


def test_batch_lines_that_are_out_of_patience_do_not_fill_a_load_that_was_made_for_an_agent():
    world = World(load_seconds=LOAD_SECONDS, max_wait=30, patience=100)
    world.checks_reasons = False
    turns = [world.agent(moment, model, 100, seconds=5, linger=60) for moment, model in enumerate("ab")]
    for _ in range(8):
        world.request(20, "b", 240, Priority.BACKGROUND, is_batch=True)
    world.run(until=800)
    assert max(world.waited(turn) for turn in itertools.chain(*turns) if turn in world.started) < 60


def test_with_max_wait_the_agents_that_made_way_for_a_person_do_not_load_again_before_that_person():
    world = World(load_seconds=LOAD_SECONDS, slots=1, max_wait=30)
    world.checks_reasons = False
    for name in "1234":
        world.agent(0, "a", 100, seconds=12, gap=0.5, conversation=name)
    world.request(200, "b", 2, ends_with_a_tool_result=True, client="agent")
    world.request(201, "c", client="person")
    assert world.run(until=400).loads == ["a", "b", "c", "a"]


@pytest.mark.parametrize("makes_way", [False, True], ids=["gpu", "cpu"])
def test_background_work_that_cannot_be_put_back_waits_for_an_agent_as_long_as_its_patience(makes_way):
    world = World(load_seconds=LOAD_SECONDS, makes_way=makes_way, patience=100)
    world.agent(0, "a", 100, seconds=3, linger=60)
    work = world.request(20, "b", 5, Priority.BACKGROUND)
    assert 100 < world.run().waited(work) < 100 + LOAD_SECONDS + 5


def test_a_short_patience_does_not_shorten_the_turns_among_background_loops():
    def loads_with(patience):
        world = World(load_seconds=LOAD_SECONDS, patience=patience)
        for moment, model in enumerate("ab"):
            world.agent(moment, model, 100, seconds=3, priority=Priority.BACKGROUND)
        return world.run().loads

    assert loads_with(patience=1) == loads_with(patience=1800)


@given(
    pollers=st.integers(1, 3),
    timeout=st.sampled_from([2, 6, 10, 30]),
    pause=st.sampled_from([1, 5, 20]),
    load_seconds=st.sampled_from([5, 15, 40]),
    max_wait=st.sampled_from([None, 30]),
)
@example(pollers=2, timeout=10, pause=20, load_seconds=15, max_wait=None)
@example(pollers=2, timeout=10, pause=20, load_seconds=15, max_wait=30)
@example(pollers=2, timeout=2, pause=1, load_seconds=15, max_wait=None)
def test_pollers_that_give_up_in_every_load_do_not_starve_agents(pollers, timeout, pause, load_seconds, max_wait):
    world = World(load_seconds=load_seconds, max_wait=max_wait)
    world.checks_reasons = False
    starves_after = max(SHORTEST_STARVATION_SECONDS, STARVATION * load_seconds)
    end = 2 * starves_after
    agents = [world.agent(moment, model, 999, seconds=10) for moment, model in enumerate("ab")]
    for number, model in enumerate("cde"[:pollers]):
        for start in range(50, end, timeout + pause):
            poll = world.request(start + number * (timeout + pause) / pollers, model, 2, client=model)
            world.cancel(poll.arrived + timeout, poll)
    world.run(until=end)
    longest_wait = max(world.started.get(turn, end) - turn.arrived for turn in itertools.chain(*agents))
    assert longest_wait < starves_after + (pollers + len(agents) + 1) * (load_seconds + 10)


@pytest.mark.parametrize(("timeout", "pause"), [(30, 15), (30, 30), (10, 30)])
def test_a_client_that_gave_up_in_one_load_is_served_by_the_next(timeout, pause):
    world = World(load_seconds=5)
    world.agent(1, "a", 999, seconds=4)
    tries = [world.request(start, "b", 2, client="retrying") for start in range(100, 300, timeout + pause)]
    for each in tries:
        world.cancel(each.arrived + timeout, each)
    world.run(until=400)
    assert "answered" in map(world.outcomes.get, tries)
