"""A model is busy, and so makes a pool spill, only for a request that would really wait there."""

from copy import deepcopy

import pytest
from hypothesis import given
from hypothesis import strategies as st

from llamasup.config.schema import Priority
from llamasup.policy.swap_state import Clearance, Grant, PutBack, SwapRules
from llamasup.policy.swaps import Scheduler
from llamasup.policy.waiting import Ticket
from tests.rig.world import World

REQUESTS = st.lists(st.tuples(st.sampled_from("ab"), st.sampled_from(Priority), st.booleans()), max_size=6)


def with_a_loaded(rules, slots):
    """Returns a scheduler whose model `a` has one interactive request running, so that it stays."""
    scheduler = Scheduler(rules)
    scheduler.on_request(Ticket("a", Priority.INTERACTIVE, 0), 0)
    scheduler.on_cleared("a", Clearance(), 0)
    scheduler.on_loaded("a", slots, 0)
    return scheduler


@given(REQUESTS, st.sampled_from(Priority), st.integers(1, 4), st.booleans(), st.sampled_from([10, 100]))
def test_a_loaded_model_is_busy_only_if_the_request_would_not_start(earlier, priority, slots, is_cpu, now):
    scheduler = with_a_loaded(SwapRules(max_wait=30, makes_way=is_cpu), slots)
    for moment, (model, its_priority, is_batch) in enumerate(earlier, 1):
        is_batch = is_batch and its_priority is Priority.BACKGROUND
        for action in scheduler.on_request(Ticket(model, its_priority, moment, is_batch=is_batch), moment):
            if isinstance(action, PutBack):
                scheduler.on_release(action.ticket, moment)
    ticket = Ticket("a", priority, now)

    actions = deepcopy(scheduler).on_request(ticket, now)

    would_start = Grant(ticket) in actions or any(isinstance(action, PutBack) for action in actions)
    assert scheduler.is_busy("a", priority, now) == (not would_start)


@pytest.mark.parametrize("calls_tools", [True, False])
@pytest.mark.parametrize("priority", Priority)
def test_a_card_is_busy_between_two_turns_of_a_loop_and_free_once_that_has_ended(calls_tools, priority):
    world = World(load_seconds=15)
    turns = world.agent(0, "a", 20, seconds=1, gap=2, calls_tools=calls_tools)
    world.run(until=50)
    assert not world.running
    assert world.scheduler.is_busy("b", priority, 50)

    world.run()
    assert not world.scheduler.is_busy("b", priority, world.ended[turns[-1]] + 60)


def test_a_card_is_not_busy_just_after_a_persons_answer():
    world = World(load_seconds=15)
    question = world.request(0, "a")
    assert not world.run().scheduler.is_busy("b", Priority.INTERACTIVE, world.ended[question])


@pytest.mark.parametrize(
    ("max_wait", "client", "runs_side_by_side"),
    [(None, "a person", False), (0, "a person", False), (None, "agent of a", False), (None, "agent of a", True)],
)
def test_a_hold_makes_a_card_busy_only_for_a_request_that_it_would_delay(max_wait, client, runs_side_by_side):
    world = World(load_seconds=15, max_wait=max_wait)
    world.agent(0, "a", 20, seconds=1, gap=2)
    if runs_side_by_side:
        world.scheduler.turns.habits.on_models_at_once(client, 0)
    is_busy = world.run(until=49.1).scheduler.is_busy("b", Priority.INTERACTIVE, 49.1, client)
    request = world.request(49.1, "b", client=client, conversation="other", ends_with_a_tool_result=runs_side_by_side)
    assert is_busy == (world.run().waited(request) > world.load_seconds + 0.1)
