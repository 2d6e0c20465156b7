"""Which short requests may use a model while it drains for another."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from llamasup.policy.turns import QUESTION_SECONDS, SHARE_SURELY_LEFT
from llamasup.policy.waiting import Size
from tests.rig.world import World

SLACK = 0.5  # for the guard and the unload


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


def test_a_short_request_passes_one_whose_limit_is_too_high_for_the_drain():
    world = World(load_seconds=5, max_wait=0)
    world.request(0, "a", 300)
    rival = world.request(6, "b", client="person")
    title = world.request(100, "a", 2, size=Size(0, 1000))
    completion = world.request(101, "a", 0.1, size=Size(0, 1))
    assert world.run().waited(completion) == 0
    assert world.started[title] > world.started[rival]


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
