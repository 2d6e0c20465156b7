from hypothesis import given, settings
from hypothesis import strategies as st

from llamasup.config.schema import Priority
from llamasup.policy.reason import Reason
from llamasup.policy.swap_state import Clearance
from tests.rig.world import World

BACKGROUND = Priority.BACKGROUND
MODELS = st.sampled_from("abcd")
MOMENTS = st.integers(0, 6000).map(lambda hundredths: hundredths / 100)
DURATIONS = st.integers(1, 1000).map(lambda hundredths: hundredths / 100)
THOROUGH = settings(max_examples=3 * settings.default.max_examples)
DICE = st.randoms(use_true_random=False)

SERVERS = st.fixed_dictionaries(
    {
        "slots": st.sampled_from([1, 2, 4]),
        "load_seconds": st.sampled_from([0.2, 3, 40]),
        "sizes": st.fixed_dictionaries({model: st.sampled_from([10, 45, 70]) for model in "abcd"}),
        "models_max": st.sampled_from([1, 2, 3]),
        "max_wait": st.sampled_from([0, 5, 30, None]),
        "idle_load": st.sampled_from([None, "a"]),
        "idle_unload": st.sampled_from([None, 4]),
        "makes_way": st.booleans(),
    }
)
TRAITS = st.sampled_from(
    [
        {"priority": priority, "is_batch": is_batch, "linger": linger, "needs_slot": slot, "can_restart": restart}
        for priority, is_batch in [(Priority.INTERACTIVE, False), (BACKGROUND, False), (BACKGROUND, True)]
        for linger in (0, 20)
        for slot in (True, False)
        for restart in (False, True)
    ]
)
# Hypothesis's own lists are short. These have a length that is drawn first, and shrinks too.
REQUESTS = st.integers(1, 60).flatmap(
    lambda count: st.lists(st.tuples(MOMENTS, MODELS, DURATIONS, TRAITS), min_size=count, max_size=count)
)
RELOADS = st.lists(st.tuples(MOMENTS, MODELS), max_size=3)
PAUSES = st.lists(st.tuples(MOMENTS, DURATIONS), max_size=3)
CANCELS = st.lists(st.tuples(st.integers(0, 59), DURATIONS), max_size=12)


def fill(world, requests, reloads, pauses):
    """Schedules all of these in the world, and returns the requests' tickets."""
    scheduler = world.scheduler
    for moment, model in reloads:
        world.at(moment, lambda model=model: scheduler.on_retire(model, Reason("reload", "changed"), world.now))
    for moment, seconds in pauses:
        world.at(moment, lambda: scheduler.on_hold(True, world.now))
        world.at(moment + 2 * seconds, lambda: scheduler.on_hold(False, world.now))
    tickets = []
    for number, (moment, model, seconds, traits) in enumerate(requests):
        tickets.append(world.request(moment, model, seconds, conversation=f"{model} {number % 3}", **traits))
    world.tool_calls.update(tickets[::2])
    return tickets


@THOROUGH
@given(SERVERS, st.sampled_from([1000, 8]), REQUESTS, RELOADS, PAUSES, CANCELS, DICE)
def test_whatever_fails_or_is_cancelled_every_request_ends_once_and_no_lease_is_left(
    server, queue_limit, requests, reloads, pauses, cancels, dice
):
    world = World(dice, faults=0.15, queue_limit=queue_limit, **server)
    tickets = fill(world, requests, reloads, pauses)
    for number, seconds in cancels:
        ticket = tickets[number % len(tickets)]
        world.cancel(ticket.arrived + seconds, ticket)
    world.run()
    assert not world.work
    assert not any(resident.leases for resident in world.scheduler.residents.values())


@THOROUGH
@given(SERVERS, REQUESTS, RELOADS, PAUSES)
def test_without_faults_every_request_is_answered(server, requests, reloads, pauses):
    world = World(queue_limit=1000, **server)
    world.checks_reasons = False  # the test above does, on the same kind of traffic
    world.checks_rest = True
    fill(world, requests, reloads, pauses)
    world.run()
    assert not world.work
    assert set(world.outcomes.values()) <= {"answered", "put back"}


@given(
    residents=st.sampled_from(["a", "ab"]),
    max_wait=st.sampled_from([5, 30]),
    pattern=st.lists(st.tuples(st.integers(0, 1), st.floats(0.5, 2)), min_size=1, max_size=40),
    rival_comes=st.floats(10, 30),
)
def test_endless_traffic_for_the_residents_delays_a_rival_by_a_bounded_time(residents, max_wait, pattern, rival_comes):
    longest_answer = 2
    world = World(slots=16, load_seconds=3, max_wait=max_wait, models_max=len(residents))
    for step in range(400):
        number, seconds = pattern[step % len(pattern)]
        world.request(step / 4, residents[number % len(residents)], seconds, linger=60)
    rival = world.request(rival_comes, "z")
    assert world.run().waited(rival) <= max_wait + longest_answer + world.load_seconds + 0.5


def test_waiters_are_grouped_by_model():
    world = World(slots=1)
    for step, model in enumerate("ababab"):
        world.request(step / 100, model)
    assert world.run().loads == ["a", "b"]


@given(st.lists(st.floats(0, 0.1), min_size=8, max_size=8))
def test_clients_that_rotate_over_the_models_merge_into_one_group_in_whatever_order_they_start(starts):
    world = World(load_seconds=0.3)

    def ask(moment, turns):
        if turns:
            world.when_answered[world.request(moment, turns[0], 0.05)] = lambda: ask(world.now + 0.01, turns[1:])

    for client, start in enumerate(starts):
        ask(start, ("abc" * 5)[client % 3 :][:12])
    assert len(world.run().loads) <= 16
    assert list(world.outcomes.values()) == ["answered"] * 96


def test_a_model_serves_the_request_that_loaded_it_even_with_no_patience_at_all():
    world = World(max_wait=0)
    first = world.request(0, "a")
    second = world.request(0.1, "b")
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
    first = world.request(0, "a")
    rival = world.request(0.5, "b")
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


def test_a_model_whose_turn_is_over_takes_no_new_request_while_another_victim_unloads():
    world = World(models_max=2, sizes={"a": 20, "b": 60, "c": 90}, max_wait=1)
    world.scheduler.expected["c"] = Clearance(90, world.room).need
    world.request(0, "a")
    world.request(0, "b", seconds=10)
    rival = world.request(5, "c")
    late = world.request(8, "b", seconds=100)
    world.at(9, lambda: world.scheduler.on_retire("a", Reason("reload", "its preset changed"), 9))
    world.at(9.01, lambda: world.scheduler.on_tick(9.01))
    world.run()
    assert world.started[rival] < world.started[late]


def test_a_victim_keeps_its_work_during_a_slow_load_even_while_a_third_model_unloads():
    world = World(models_max=3, sizes={"idle": 10, "busy": 50, "slow": 10, "rival": 60}, makes_way=True, idle_unload=60)
    world.scheduler.expected["rival"] = Clearance(60, world.room).need
    world.request(0, "idle")
    line = world.request(0, "busy", 100, BACKGROUND, is_batch=True)
    world.run(until=9).load_seconds = 120
    world.request(10, "slow")
    world.request(12, "rival")
    assert world.run().outcomes[line] == "answered"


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


@given(
    slots=st.sampled_from([1, 2, 4]),
    jobs=st.lists(st.tuples(st.floats(0, 3), st.booleans()), min_size=20, max_size=20),
    lingers=st.lists(st.sampled_from([0, 60]), min_size=5, max_size=5),
)
def test_on_a_cpu_server_an_interactive_request_never_waits_behind_background_work(slots, jobs, lingers):
    world = World(slots=slots, makes_way=True)
    for moment, is_batch in jobs:
        world.request(moment, "a", 500, BACKGROUND, is_batch=is_batch, can_restart=True)
    chats = [world.request(10 + 20 * step, "a", linger=linger) for step, linger in enumerate(lingers)]
    for_another_model = world.request(200, "b")
    world.run()
    assert [world.waited(chat) for chat in chats] == [0] * 5
    assert world.waited(for_another_model) < 2 * world.load_seconds
