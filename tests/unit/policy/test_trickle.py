"""Background work beside agents that always have a request waiting."""

import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llamasup.config.schema import Priority
from llamasup.policy.turns import QUESTION_SECONDS, SHORTEST_STARVATION_SECONDS, STARVATION
from tests.rig.host import Host, need
from tests.rig.world import World

LOAD_SECONDS = 15
PATIENCE = 600
AGENTS_WAIT = 12 + 10 * LOAD_SECONDS
END = 2500


def busy_world(models, agents_each=3, **options):
    """Returns a world whose agents never leave one of `models` without a request, and the lists of their tickets."""
    world = World(**{"load_seconds": LOAD_SECONDS, "patience": PATIENCE, **options})
    world.checks_reasons = False
    agents = []
    for number, model in itertools.product(range(agents_each), models):
        name = f"{model}{number}"
        agents.append(world.agent(len(agents) * 0.7, model, 10_000, 5, conversation=name, client=name, linger=60))
    return world, agents


def longest_wait(world, agents):
    return max(world.started.get(turn, world.now) - turn.arrived for turn in itertools.chain(*agents))


@pytest.mark.parametrize("is_batch", [False, True], ids=["request", "batch line"])
@pytest.mark.parametrize("slots", [1, 4])
@pytest.mark.parametrize("wanted", ["a", "c"], ids=["an agent's model", "another model"])
@pytest.mark.parametrize("models", ["a", "ab"])
def test_it_starts_soon_after_its_patience_has_run_out(models, wanted, slots, is_batch):
    world, _ = busy_world(models, agents_each=10, slots=slots)
    work = world.request(100, wanted, 5, Priority.BACKGROUND, is_batch=is_batch)
    world.run(until=100 + PATIENCE + AGENTS_WAIT + 3 * LOAD_SECONDS)
    assert world.outcomes.get(work) == "answered"
    assert world.waited(work) >= PATIENCE


def test_a_long_queue_of_it_costs_the_agents_one_load_for_each_patience():
    world, _ = busy_world("ab")
    lines = world.batch(100, "c", 1000, seconds=5)
    world.run(until=END)
    assert world.loads.count("c") == 3
    assert sum(line in world.started for line in lines) == 3 * world.slots


def test_each_model_that_it_waits_for_gets_a_turn():
    world, _ = busy_world("ab")
    batches = [world.batch(100, model, 1000, seconds=5, client=model) for model in "acd"]
    world.run(until=100 + 3 * (PATIENCE + AGENTS_WAIT + 3 * LOAD_SECONDS))
    assert all(lines[0] in world.started for lines in batches)


@pytest.mark.parametrize("seconds", [20, 2 * PATIENCE], ids=["short answers", "long answers"])
@pytest.mark.parametrize("wanted", ["c", "cd", "ac"])
def test_agents_wait_for_one_round_of_its_answers_however_many_are_queued(wanted, seconds):
    world, agents = busy_world("ab", agents_each=2, slots=2)
    work = [[world.request(100, model, seconds, Priority.BACKGROUND) for _ in range(30)] for model in wanted]
    world.run(until=len(wanted) * (PATIENCE + seconds + 2 * AGENTS_WAIT) + seconds)
    assert all(requests[0] in world.started for requests in work)
    assert longest_wait(world, agents) < seconds + 2 * AGENTS_WAIT + 4 * LOAD_SECONDS


def test_token_counts_do_not_take_its_turn():
    world, _ = busy_world("a", agents_each=6, slots=2)
    work = world.request(100, "a", 5, Priority.BACKGROUND)
    for moment in range(200, END, 200):
        world.request(moment, "a", 0.01, Priority.BACKGROUND, needs_slot=False)
    assert world.run(until=END).waited(work) < PATIENCE + 10


def test_a_pool_is_told_that_a_model_which_drains_for_it_takes_questions_but_no_agents():
    world = World(load_seconds=LOAD_SECONDS, patience=PATIENCE)
    world.request(50, "a", END, ends_with_a_tool_result=True, client="long")
    world.request(100, "c", 5, Priority.BACKGROUND)
    for moment in range(100 + PATIENCE, 200 + PATIENCE, 15):
        world.request(moment, "a", 2, client=str(moment), conversation=str(moment))
    scheduler = world.run(until=250 + PATIENCE).scheduler
    assert not scheduler.is_busy("a", now=world.now)
    assert scheduler.needs_a_load("a", world.now)
    assert scheduler.waits_for_a_turn("a", world.now)


def test_a_question_keeps_its_bound_if_it_shares_only_a_victim_with_it():
    spread = need(mi25=11, rx=5)
    needs = {"gpu/a": spread, "gpu/b": spread, "gpu/chat": need(mi25=13), "small/draft": need(rx=4)}
    host = Host(needs, load_seconds=LOAD_SECONDS)
    host.checks_reasons = False
    for number in range(6):
        name = str(number)
        host.agent(1 + 2 * number, f"gpu/{'ab'[number % 2]}", 9999, 5, client=name, conversation=name, linger=60)
    host.request(240, "small/draft", 5, Priority.BACKGROUND, is_batch=True)
    question = host.request(2045, "gpu/chat", 5, client="person")
    assert host.run(until=END).waited(question) < QUESTION_SECONDS + 5 + LOAD_SECONDS + 1


@pytest.mark.parametrize("load_seconds", [2, LOAD_SECONDS])
def test_a_short_patience_does_not_put_it_before_agents_any_sooner_than_a_starving_agent_goes_first(load_seconds):
    world, _ = busy_world("ab", patience=1, load_seconds=load_seconds)
    work = world.request(100, "c", 5, Priority.BACKGROUND)
    assert world.run(until=END).waited(work) >= max(SHORTEST_STARVATION_SECONDS, STARVATION * load_seconds)


@pytest.mark.parametrize("rules", [{"max_wait": 30}, {"makes_way": True}], ids=["max_wait", "cpu"])
def test_it_never_goes_before_agents_under_a_hard_bound_or_on_a_cpu_server(rules):
    world, _ = busy_world("ab", **rules)
    work = world.request(100, "c", 5, Priority.BACKGROUND)
    assert work not in world.run(until=END).started


def test_it_does_not_go_before_agents_during_a_pause():
    world, _ = busy_world("ab")
    world.at(50, lambda: world.scheduler.on_hold(True, world.now))
    world.request(100, "c", 5, Priority.BACKGROUND)
    assert "c" not in world.run(until=END).loads


def test_the_agents_are_told_that_its_model_loads_first():
    world, agents = busy_world("ab")
    world.request(100, "c", 5, Priority.BACKGROUND, is_batch=True)
    world.run(until=100 + PATIENCE)
    waiting = [turns[-1] for turns in agents if turns[-1].model not in world.scheduler.residents]
    assert {world.scheduler.why(turn, world.now).text for turn in waiting} == {"c loads first"}


def test_the_expected_waits_count_its_turn():
    world, agents = busy_world("ab")
    work = world.request(100, "c", 1, Priority.BACKGROUND, is_batch=True)
    world.run(until=100 + PATIENCE)
    asked_at = world.now
    turn = next(turns[-1] for turns in agents if turns[-1].model not in world.scheduler.residents)
    expected = {ticket: world.scheduler.expected_wait(ticket, asked_at) for ticket in (work, turn)}
    world.run(until=END)
    assert expected[turn] >= expected[work] + LOAD_SECONDS
    assert expected[work] == pytest.approx(world.started[work] - asked_at, abs=LOAD_SECONDS)


def test_people_who_keep_the_loaded_model_busy_do_not_starve_an_agent_behind_it():
    world = World(load_seconds=LOAD_SECONDS, patience=100)
    world.checks_reasons = False
    for number in range(300):
        world.request(5 * number, "a", 12, client=f"person {number}", conversation=str(number))
    world.request(20, "c", 5, Priority.BACKGROUND)
    agent = world.request(600, "b", ends_with_a_tool_result=True)
    assert world.run(until=1200).waited(agent) < STARVATION * (LOAD_SECONDS + 1) + 12 + LOAD_SECONDS


@settings(max_examples=8)
@given(
    wanted=st.sampled_from("abc"),
    asked_for=st.sampled_from("abcd"),
    asked_at=st.floats(100 + PATIENCE - 50, 100 + PATIENCE + 250),
    slots=st.sampled_from([1, 4]),
    is_batch=st.booleans(),
)
def test_a_person_keeps_their_bound_and_the_agents_go_on(wanted, asked_for, asked_at, slots, is_batch):
    world, agents = busy_world("ab", agents_each=2, slots=slots)
    world.checks_rest = True
    work = [world.request(100, wanted, 5, Priority.BACKGROUND, is_batch=is_batch) for _ in range(10)]
    question = world.request(asked_at, asked_for, client="person")
    world.run(until=100 + PATIENCE + 3 * AGENTS_WAIT)
    behind_its_own_agents = 2 * 5 if asked_for in "ab" else 0
    assert world.waited(question) < QUESTION_SECONDS + 5 + LOAD_SECONDS + 1 + behind_its_own_agents
    assert work[0] in world.started
    assert longest_wait(world, agents) < 2 * AGENTS_WAIT + 4 * LOAD_SECONDS
