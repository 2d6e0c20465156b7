import random

from hypothesis import given, settings
from hypothesis import strategies as st

from llamasup.config.schema import Priority
from llamasup.policy.reason import Reason
from tests.rig.world import World

BACKGROUND = Priority.BACKGROUND
seeds = st.integers(0, 2**32)


def busy_world(seed, faults):
    dice = random.Random(seed)
    world = World(
        seed,
        slots=dice.choice([1, 2, 4]),
        load_seconds=dice.choice([0.2, 3, 40]),
        faults=faults,
        sizes={model: dice.choice([10, 45, 70]) for model in "abcd"},
        models_max=dice.choice([1, 1, 2, 3]),
        max_wait=dice.choice([0, 5, 30]),
        idle_unload=dice.choice([None, 4]),
        queue_limit=dice.choice([8, 1000]) if faults else 1000,
        makes_way=dice.random() < 0.5,
    )
    for _ in range(dice.randrange(1, 80)):
        moment, priority = dice.uniform(0, 60), dice.choice(list(Priority))
        traits = {"linger": dice.choice([0, 20]), "needs_slot": dice.random() < 0.9, "can_restart": dice.random() < 0.5}
        is_batch = priority is BACKGROUND and dice.random() < 0.5
        ticket = world.request(
            moment, dice.choice("abcd"), dice.expovariate(0.5), priority, is_batch=is_batch, **traits
        )
        if dice.random() < faults:
            world.cancel(moment + dice.expovariate(0.3), ticket)
    scheduler = world.scheduler
    for _ in range(dice.randrange(4)):
        model, start = dice.choice("abcd"), dice.uniform(0, 60)
        world.at(dice.uniform(0, 60), lambda m=model: scheduler.on_retire(m, Reason("reload", "changed"), world.now))
        world.at(start, lambda: scheduler.on_hold(True, world.now))
        world.at(start + dice.uniform(0, 20), lambda: scheduler.on_hold(False, world.now))
    return world


@settings(max_examples=300)
@given(seeds)
def test_whatever_fails_or_is_cancelled_every_request_ends_once_and_no_lease_is_left(seed):
    world = busy_world(seed, faults=0.15).run()
    assert not world.work
    assert not any(resident.leases for resident in world.scheduler.residents.values())


@settings(max_examples=300)
@given(seeds)
def test_without_faults_every_request_is_answered(seed):
    world = busy_world(seed, faults=0).run()
    assert not world.work
    assert set(world.outcomes.values()) <= {"answered", "put back"}


@given(seeds)
def test_endless_traffic_for_the_residents_delays_a_rival_by_a_bounded_time(seed):
    dice = random.Random(seed)
    residents, max_wait, longest_answer = "ab"[: dice.choice([1, 2])], dice.choice([5, 30]), 2
    world = World(seed, slots=16, load_seconds=3, max_wait=max_wait, models_max=len(residents))
    for step in range(400):
        world.request(step / 4, dice.choice(residents), dice.uniform(0.5, longest_answer), linger=60)
    rival = world.request(dice.uniform(10, 30), "z")
    assert world.run().waited(rival) <= max_wait + longest_answer + world.load_seconds + 0.5


def test_waiters_are_grouped_by_model():
    world = World(slots=1)
    for step, model in enumerate("ababab"):
        world.request(step / 100, model)
    assert world.run().loads == ["a", "b"]


@given(seeds)
def test_clients_that_rotate_over_the_models_merge_into_one_group_in_whatever_order_they_start(seed):
    dice, world = random.Random(seed), World(load_seconds=0.3)

    def ask(moment, turns):
        if turns:
            world.when_answered[world.request(moment, turns[0], 0.05)] = lambda: ask(world.now + 0.01, turns[1:])

    for client in range(8):
        ask(dice.uniform(0, 0.1), ("abc" * 5)[client % 3 :][:12])
    assert len(world.run().loads) <= 16
    assert list(world.outcomes.values()) == ["answered"] * 96


def test_a_model_serves_the_request_that_loaded_it_even_with_no_patience_at_all():
    world = World(max_wait=0)
    first, second = world.request(0, "a"), world.request(0.1, "b")
    world.run()
    assert world.ended[first] < world.started[second]
    assert world.loads == ["a", "b"]


def test_the_resident_is_kept_briefly_for_a_next_turn():
    world = World(load_seconds=10)
    world.request(0, "a", seconds=5)
    world.request(12, "b")
    next_turn = world.request(15.2, "a")
    assert world.run().waited(next_turn) == 0
    assert world.loads == ["a", "b"]


def test_the_grace_is_small_against_the_cost_of_a_swap():
    world = World(load_seconds=0.3)
    first, rival = world.request(0, "a"), world.request(0.5, "b")
    world.run()
    assert world.started[rival] - world.ended[first] < 2 * world.load_seconds


def test_an_interactive_request_passes_queued_background_work_which_still_finishes():
    world = World(slots=1)
    jobs = [world.request(0, "a", priority=BACKGROUND) for _ in range(10)]
    chat = world.request(2.5, "a")
    world.run()
    assert sum(world.started[job] < world.started[chat] for job in jobs) == 1
    assert all(world.outcomes[job] == "answered" for job in jobs)


def test_background_work_does_not_evict_a_model_in_interactive_use():
    world = World()
    turns = [world.request(moment, "a", linger=60) for moment in (0, 50, 100)]
    job = world.request(5, "b", priority=BACKGROUND)
    assert world.run().started[job] > world.ended[turns[-1]] + 60
    assert world.loads == ["a", "b"]


def test_two_models_stay_when_both_the_count_and_the_memory_allow():
    for sizes, loads in (({"a": 40, "b": 40}, 2), ({"a": 40, "b": 70}, 4)):
        world = World(models_max=2, sizes=sizes)
        for step, model in enumerate("abab"):
            world.request(step * 10, model)
        assert len(world.run().loads) == loads


def test_an_idle_model_is_unloaded_on_time():
    world = World(idle_unload=10)
    ticket = world.request(0, "a")
    assert "a" in world.run(until=12.5).processes
    assert not world.run().processes
    assert world.now < world.ended[ticket] + 10.1


def test_a_model_that_keeps_failing_backs_off_and_is_tried_again_later():
    world = World(load_seconds=0.1)
    world.broken.add("a")
    for step in range(600):
        world.request(step / 10, "a")
    assert len(world.run().loads) < 10
    world.broken.clear()
    later = world.request(world.now + 120, "a")
    assert world.run().outcomes[later] == "answered"


def test_background_work_cannot_fill_the_queue():
    world = World(queue_limit=8)
    jobs = [world.request(0, "a", priority=BACKGROUND) for _ in range(20)]
    chat = world.request(0.1, "a")
    world.run()
    assert world.outcomes[jobs[-1]] == "queue_full"
    assert world.outcomes[chat] == "answered"


@given(seeds)
def test_on_a_cpu_server_an_interactive_request_never_waits_behind_background_work(seed):
    dice = random.Random(seed)
    world = World(seed, slots=dice.choice([1, 2, 4]), makes_way=True)
    for _ in range(20):
        is_batch = dice.random() < 0.5
        world.request(dice.uniform(0, 3), "a", 500, BACKGROUND, is_batch=is_batch, can_restart=True)
    chats = [world.request(10 + 20 * step, "a", linger=dice.choice([0, 60])) for step in range(5)]
    for_another_model = world.request(200, "b")
    world.run()
    assert [world.waited(chat) for chat in chats] == [0] * 5
    assert world.waited(for_another_model) < 2 * world.load_seconds
