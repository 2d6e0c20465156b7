"""When the scheduler ends an answer that can go on afterwards."""

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from llamasup.config.schema import Priority
from llamasup.policy.cuts import Cut
from llamasup.policy.demand import Basis, Demand
from llamasup.policy.reason import Reason, Why
from llamasup.policy.shared_cache import CacheSize
from llamasup.policy.swap_state import Clearance, Grant, PutBack, SwapRules, Unload
from llamasup.policy.swaps import Scheduler
from llamasup.policy.waiting import Ticket
from tests.rig.host import FLEET, Host, need
from tests.rig.world import World


def ticket(model, arrived, **fields):
    return Ticket(model, Priority.INTERACTIVE, arrived, **{"can_continue": True, **fields})


def running(tickets, slots=4, cache=None):
    """Returns a scheduler on which each of these has had the model `a` since it arrived."""
    scheduler = Scheduler(SwapRules())
    scheduler.on_request(tickets[0], tickets[0].arrived)
    scheduler.on_cleared("a", Clearance(), tickets[0].arrived)
    assert scheduler.on_loaded("a", slots, tickets[0].arrived, cache) == [Grant(tickets[0])]
    for each in tickets[1:]:
        assert scheduler.on_request(each, each.arrived) == [Grant(each)]
    return scheduler


def next_actions(scheduler, until=3600):
    """Lets time pass until the scheduler does something. Returns when, and what."""
    while (now := scheduler.wake_at) < until:
        actions = scheduler.on_tick(now)
        if actions:
            return now, actions
    return None, []


@given(st.lists(st.integers(0, 600), min_size=1, max_size=4).map(sorted), st.integers(0, 100))
def test_endless_answers_hold_a_person_up_for_30_seconds_and_then_wait_their_turn(arrivals, later):
    answers = [ticket("a", arrived) for arrived in arrivals]
    scheduler = running(answers)
    person = ticket("b", arrivals[-1] + later)
    assert scheduler.on_request(person, person.arrived) == []
    now, actions = next_actions(scheduler)
    assert (now, actions) == (person.arrived + 30, [PutBack(answer) for answer in answers])
    assert {action.cause for action in actions} == {Cut.OVERDUE}
    for answer in answers:
        actions = [*scheduler.on_release(answer, now), *scheduler.on_request(ticket("a", now, is_resumed=True), now)]
        assert not any(isinstance(action, Grant) for action in actions)
    assert isinstance(scheduler.on_cleared("b", Clearance(), now)[0], Unload)


def test_nothing_is_cut_for_an_agent_or_while_another_answer_would_keep_the_model():
    scheduler = running([ticket("a", 0)])
    scheduler.on_request(ticket("b", 1, is_resumed=True), 1)
    assert next_actions(scheduler) == (None, [])

    scheduler = running([ticket("a", 0), ticket("a", 0, can_continue=False)])
    scheduler.on_request(ticket("b", 1), 1)
    assert next_actions(scheduler) == (None, [])


@pytest.mark.parametrize("why", [Why.RELOAD, Why.UNLOAD])
@pytest.mark.parametrize("persons_model", ["a", "b"])
def test_a_model_that_is_going_for_good_finishes_its_answers_although_a_person_waits(why, persons_model):
    scheduler = running([ticket("a", 0)], slots=1)
    scheduler.on_retire("a", Reason(why, "it has to go"), 1)
    scheduler.on_request(ticket(persons_model, 2), 2)
    assert next_actions(scheduler) == (None, [])


def test_for_a_slot_only_the_youngest_steps_aside_and_another_if_that_one_cannot():
    answers = [ticket("a", 0), ticket("a", 1)]
    scheduler = running(answers, slots=2)
    person = ticket("a", 100)
    scheduler.on_request(person, 100)
    assert next_actions(scheduler) == (130, [PutBack(answers[1])])
    assert scheduler.on_stays(answers[1], 131) == [PutBack(answers[0])]
    assert scheduler.on_release(answers[0], 132) == [Grant(person)]


@given(
    slots=st.sampled_from([1, 4]),
    agents_models=st.lists(st.sampled_from("ab"), max_size=4),
    persons_model=st.sampled_from("abc"),
    asked_at=st.floats(60, 1500),
)
@example(slots=1, agents_models=["b", "a"], persons_model="c", asked_at=440)
def test_waiting_agents_do_not_hide_a_person_behind_a_long_answer(slots, agents_models, persons_model, asked_at):
    load_seconds = 15
    agents_seconds = 2
    world = World(load_seconds=load_seconds, slots=slots)
    world.request(0, "a", 3000, can_continue=True)
    for number, model in enumerate(agents_models):
        world.request(20 + number, model, agents_seconds, can_continue=True, is_resumed=True)
    person = world.request(asked_at, persons_model)
    # Agents that have waited for five minutes go first, at the cost of one more swap for each of their models.
    swaps = 1 + len(set(agents_models))
    assert world.run().waited(person) < 30 + swaps * (load_seconds + 1) + len(agents_models) * agents_seconds


@pytest.mark.parametrize("persons_model", ["gpu/a", "paint/a"])
def test_a_long_answer_steps_aside_for_a_person_behind_an_agent_on_any_server_of_the_card(persons_model):
    host = Host(dict.fromkeys((persons_model, "gpu/b", "gpu/c"), need(mi25=13)), load_seconds=15, max_wait=30)
    host.request(1, "gpu/b", 900, can_continue=True)
    host.request(100, "gpu/c", 20, ends_with_a_tool_result=True)
    person = host.request(101, persons_model)
    assert host.run().waited(person) == pytest.approx(30 + 15 + 20 + 15, abs=1)


def test_a_long_answer_steps_aside_for_a_person_whose_own_model_must_go_with_it():
    host = Host(
        {"gpu/small": need(mi25=7), "paint/small": need(mi25=7), "gpu/large": need(mi25=13)},
        load_seconds=15,
        max_wait=30,
    )
    host.request(1, "paint/small")
    host.request(20, "gpu/small", 3000, can_continue=True)
    host.request(100, "gpu/large", 20, ends_with_a_tool_result=True)
    person = host.request(200, "paint/small")
    assert host.run().waited(person) == pytest.approx(30 + 15 + 20 + 15, abs=1)


def test_the_slot_that_is_freed_for_a_person_goes_to_that_person():
    world = World(slots=1)
    world.request(0, "a", 1200, can_continue=True)
    for number in range(4):
        world.request(20 + number, "a", 20, can_continue=True, is_resumed=True)
    person = world.request(50, "a")
    assert world.run().waited(person) == 30
    assert list(world.outcomes.values()).count("put aside") == 1


@given(st.lists(st.integers(1000, 14_000), min_size=2, max_size=4))
def test_growing_answers_are_cut_before_they_overflow_and_the_oldest_never(prompts):
    size = CacheSize(65_536, 65_536)
    answers = [ticket("a", n, demand=Demand(tokens, basis=Basis.EXACT)) for n, tokens in enumerate(prompts)]
    scheduler = running(answers, cache=size)
    left = list(answers)
    for written in range(32, 40_000, 32):
        for answer in list(left):
            for action in scheduler.on_written(answer, written, 10) if answer in left else ():
                assert action == PutBack(left.pop())
                scheduler.on_release(action.ticket, 10)
                scheduler.on_slots_seen("a", 0, 10)
        assert sum(answer.demand.prompt_tokens + written for answer in left) <= size.tokens
    assert left == answers[:1]


@pytest.mark.parametrize(
    ("writer", "agents_model", "persons_model"),
    [("gpu/wide", "paint/m", "small/complete"), ("gpu/moe", "paint/m", "cpu/big"), ("gpu/moe", "cpu/big", "gpu/chat")],
)
def test_a_long_answer_steps_aside_for_a_person_who_needs_another_of_its_devices(writer, agents_model, persons_model):
    host = Host(FLEET, load_seconds=15, max_wait=30)
    host.request(1, writer, 900, can_continue=True)
    host.request(100, agents_model, 10, ends_with_a_tool_result=True)
    person = host.request(150, persons_model)
    assert host.run().waited(person) == pytest.approx(30 + 15, abs=1)


def test_a_long_answer_goes_on_while_a_person_waits_only_for_another_model():
    sizes = {"gpu/a": 9, "gpu/b": 9, "paint/a": 6, "paint/b": 6}
    host = Host({model: need(mi25=size) for model, size in sizes.items()}, load_seconds=15)
    host.request(1, "paint/a", 600)
    essay = host.request(20, "gpu/a", 300, can_continue=True)
    host.request(60, "gpu/b", 10, ends_with_a_tool_result=True)
    host.request(100, "paint/b")
    assert host.run().outcomes[essay] == "answered"


def test_a_queue_of_agents_is_cut_short_for_a_person_who_needs_their_second_card():
    host = Host(FLEET, load_seconds=15, slots=1, max_wait=30)
    for _ in range(12):
        host.request(1, "gpu/wide", 20, ends_with_a_tool_result=True)
    host.request(20, "paint/m", 10, ends_with_a_tool_result=True)
    person = host.request(21, "small/complete")
    assert host.run().waited(person) < 30 + 2 * 20 + 4 * 15


@pytest.mark.parametrize("priority", Priority)
def test_an_answer_that_may_not_swap_its_model_back_in_is_not_cut_for_a_swap(priority):
    answer = Ticket("a", priority, 0, can_continue=True, can_restart=True, may_swap=False)
    scheduler = running([ticket("a", 0)])
    scheduler.rules = SwapRules(makes_way=True)
    [first] = scheduler.residents["a"].leases
    scheduler.on_release(first, 0, answered=True)
    assert scheduler.on_request(answer, 0) == [Grant(answer)]
    assert scheduler.on_request(ticket("b", 1), 1) == []
    assert next_actions(scheduler) == (None, [])
