"""Loads that nobody asked for, where they meet loans, failures, batch hours and unloads by hand."""

import pytest

from llamasup.config.schema import Priority
from llamasup.errors import Code
from llamasup.policy.reason import Reason, Why
from llamasup.policy.swap_state import Seat, SwapRules
from tests.rig.host import FLEET, LENT, Host, need
from tests.rig.world import FAILED, World

BY_HAND = Reason(Why.UNLOAD, "by hand")


def unload(world, moment, model):
    world.at(moment, lambda: world.scheduler.on_retire(model, BY_HAND, moment))


def lend(host, start, end):
    server = host.servers["gpu"]
    was_loaded = []

    def begin():
        was_loaded.extend(resident.model for resident in host.scheduler.residents_of(server))
        return host.scheduler.on_closed(server, LENT, start)

    def reclaim():
        server.comes_back = was_loaded
        return host.scheduler.on_closed(server, None, end)

    host.at(start, begin)
    host.at(end, reclaim)


@pytest.mark.parametrize("batch_model", ["night", "home"])
def test_batch_lines_that_wait_for_their_hours_do_not_keep_idle_load_away(batch_model):
    world = World(idle_load="home")
    world.request(0, "night")
    world.at(0, lambda: world.scheduler.on_batches_held(True, 0))
    world.request(1, batch_model, priority=Priority.BACKGROUND, is_batch=True)
    world.request(1, "night", priority=Priority.BACKGROUND, is_batch=True)
    assert list(world.run().processes) == ["home"]


def test_a_guess_gives_way_although_batch_lines_wait_for_its_model_and_their_hours():
    world = World(load_seconds=30, idle_load="home")
    world.at(0, lambda: world.scheduler.on_batches_held(True, 0))
    world.request(1, "home", priority=Priority.BACKGROUND, is_batch=True)
    person = world.request(10, "b")
    assert world.run(until=45).waited(person) < world.load_seconds + 1


@pytest.mark.parametrize("unloaded_at", [50, 150])
def test_a_loan_does_not_undo_an_unload_by_hand(unloaded_at):
    host = Host(FLEET)
    host.servers["gpu"].rules = SwapRules(idle_load="gpu/chat")
    unload(host, unloaded_at, "gpu/chat")
    lend(host, 100, 200)
    assert host.run().loads == ["gpu/chat"]


def test_a_loan_that_ends_while_a_model_drains_leaves_the_model_in_service():
    host = Host(FLEET)
    host.request(1, "gpu/chat", seconds=300)
    lend(host, 100, 200)
    later = host.request(210, "gpu/chat")
    assert host.run(until=220).outcomes == {later: "answered"}
    assert host.run().loads == ["gpu/chat"]


@pytest.mark.parametrize("reason", [BY_HAND, Reason(Why.RELOAD, "changed")], ids=str)
@pytest.mark.parametrize("moment", [50, 150])
def test_a_loan_that_ends_while_a_model_drains_leaves_it_any_other_reason_to_go(reason, moment):
    host = Host(FLEET)
    host.request(1, "gpu/chat", seconds=300)
    host.at(moment, lambda: host.scheduler.on_retire("gpu/chat", reason, moment))
    lend(host, 100, 200)
    assert host.run(until=250).scheduler.residents["gpu/chat"].retiring == reason


@pytest.mark.parametrize("unloaded_at", [50, 150])
def test_calling_off_an_unload_does_not_keep_a_model_on_a_lent_card(unloaded_at):
    host = Host(FLEET)
    host.request(1, "gpu/chat", seconds=300)
    unload(host, unloaded_at, "gpu/chat")
    lend(host, 100, 1000)
    host.at(160, lambda: host.scheduler.on_unload_called_off("gpu/chat", 160))
    assert not host.run(until=400).processes


def test_an_unload_by_hand_keeps_the_card_free_of_other_servers_guesses_until_it_is_used_again():
    host = Host(FLEET)
    host.servers["gpu"].rules = SwapRules(idle_load="gpu/chat")
    host.servers["paint"].rules = SwapRules(idle_load="paint/m")
    (first,) = host.run().loads
    unload(host, 100, first)
    host.request(200, "cpu/rerank")
    assert list(host.run().processes) == ["cpu/rerank"]
    host.request(1000, "whisper/m")
    assert {"gpu/chat", "paint/m"} & host.run().processes.keys()


@pytest.mark.parametrize("trouble", ["a pause", "a kept model that fails", "an earlier unload"])
def test_what_was_loaded_before_a_loan_comes_back_in_spite_of(trouble):
    host = Host(FLEET, kept=["gpu/embed"])
    host.request(1, "gpu/chat")
    if trouble == "a pause":
        host.at(50, lambda: host.scheduler.on_hold(True, 50, host.servers["gpu"]))
    elif trouble == "an earlier unload":
        unload(host, 50, "gpu/embed")
    else:
        host.broken.add("gpu/embed")
    lend(host, 100, 200)
    host.run(until=199)
    assert not host.processes
    assert "gpu/chat" in host.run(until=400).processes


def test_a_model_that_fails_to_come_back_from_a_loan_is_tried_once():
    host = Host(FLEET)
    host.request(1, "gpu/chat")
    lend(host, 100, 200)
    host.run(until=150).broken.add("gpu/chat")
    assert host.run().loads == ["gpu/chat", "gpu/chat"]


def test_a_kept_model_that_fails_does_not_keep_idle_load_away():
    host = Host(FLEET, kept=["gpu/embed"])
    host.servers["gpu"].rules = SwapRules(idle_load="gpu/chat")
    host.broken.add("gpu/embed")
    assert "gpu/chat" in host.run(until=400).processes


def test_idle_load_comes_back_from_a_crash_after_the_next_request():
    world = World(idle_load="home")
    world.request(0, "home")
    world.at(50, lambda: world.scheduler.on_failed("home", FAILED, 50))
    assert not world.run().processes
    world.request(100, "b")
    assert world.run().loads == ["home", "b", "home"]


def test_idle_load_evicts_nothing_once_its_load_has_failed():
    world = World(idle_load="home")
    world.broken.add("home")
    world.request(0, "home")
    world.request(100, "b")
    assert list(world.run().processes) == ["b"]


def test_a_key_that_may_not_swap_cannot_evict_by_joining_a_batch():
    world = World()
    world.request(0, "chat", linger=600)
    world.request(5, "night", priority=Priority.BACKGROUND, is_batch=True)
    editor = world.request(6, "night", may_swap=False)
    world.run(until=500)
    assert (world.outcomes[editor], world.loads) == (Code.WOULD_SWAP, ["chat"])


def test_a_key_that_may_not_swap_does_not_hasten_the_swap_that_it_joins():
    def swapped_at(is_joined):
        world = World(load_seconds=10)
        waiter = world.agent(0, "b", 2, gap=50)
        world.agent(15, "a", 500)
        joined = world.request(65, "b", may_swap=False, client="editor") if is_joined else None
        world.run(until=400)
        assert not joined or world.outcomes[joined] == "answered"
        return world.started[waiter[1]]

    assert swapped_at(is_joined=True) == swapped_at(is_joined=False)


@pytest.mark.parametrize("trouble", ["broken", "denied"])
def test_the_retries_of_a_kept_model_let_a_slow_idle_load_finish(trouble):
    host = Host(FLEET, kept=["gpu/embed"], load_seconds=70)
    host.servers["gpu"].rules = SwapRules(idle_load="gpu/chat")
    getattr(host, trouble).add("gpu/embed")
    host.run(until=3600)
    assert (host.loads.count("gpu/chat"), "gpu/chat" in host.processes) == (1, True)


def test_a_guess_leaves_room_for_a_kept_model_that_will_be_tried_again():
    host = Host({"a/home": need(mi25=6), "b/home": need(mi25=6), "a/kept": need(mi25=4)}, kept=["a/kept"])
    for name, server in host.servers.items():
        server.rules = SwapRules(idle_load=f"{name}/home")
    host.broken.add("a/kept")
    assert not host.run(until=3600).evicted


def test_a_kept_model_that_the_guard_refuses_drains_nothing_and_loads_once_it_is_cleared():
    host = Host({"gpu/chat": need(mi25=9), "gpu/huge": need(mi25=15)}, kept=["gpu/huge"])
    host.denied.add("gpu/huge")
    _, *later = [host.request(200 + 20 * number, "gpu/chat", 50, client=str(number)) for number in range(50)]
    assert max(map(host.run(until=1500).waited, later)) == 0
    host.denied.clear()
    assert list(host.run().processes) == ["gpu/huge"]


def test_idle_load_may_be_a_model_that_does_not_count_in_models_max():
    world = World(idle_load="embed")
    (server,) = world.scheduler.servers
    world.at(0, lambda: world.scheduler.on_seats(server, {"embed": Seat(server, is_counted=False)}, 0))
    assert world.run().loads == ["embed"]


def test_idle_load_takes_other_victims_than_another_servers_idle_load():
    host = Host({"a/x": need(mi25=6), "a/w": need(mi25=4), "b/y": need(mi25=3), "c/z": need(mi25=7)})
    host.servers["a"].rules = SwapRules(idle_load="a/x")
    host.servers["b"].rules = SwapRules(idle_load="b/y")
    host.request(100, "a/w")
    host.request(104, "c/z")
    assert set(host.run().processes) == {"a/x", "b/y"}


def test_a_model_whose_load_failed_and_then_worked_comes_back_from_a_loan():
    host = Host(FLEET, load_seconds=10)
    host.broken.add("gpu/chat")
    host.request(1, "gpu/chat")
    host.run().broken.clear()
    host.cancel(55, host.request(50, "gpu/chat"))
    lend(host, 100, 200)
    assert list(host.run().processes) == ["gpu/chat"]


def test_an_unload_by_hand_holds_when_the_models_weights_go_and_ends_with_a_reload():
    host = Host(FLEET)
    server = host.servers["gpu"]
    seats = {"gpu/chat": Seat(server, frozenset(["mi25"]))}
    host.request(1, "gpu/coder")
    unload(host, 50, "gpu/coder")
    host.run()
    server.rules = SwapRules(idle_load="gpu/chat")
    host.at(100, lambda: host.scheduler.on_seats(server, seats, 100))
    assert not host.run().processes
    host.scheduler.on_reloaded(server)
    host.at(200, lambda: host.scheduler.on_seats(server, seats, 200))
    assert list(host.run().processes) == ["gpu/chat"]


def test_a_refused_request_does_not_bring_back_a_kept_model_that_was_unloaded_by_hand():
    needs = {"gpu/a": need(mi25=7), "gpu/b": need(mi25=7), "gpu/kept": need(mi25=4)}
    host = Host(needs, kept=["gpu/kept"], places={"gpu": 2})
    unload(host, 10, "gpu/kept")
    host.request(20, "gpu/a")
    host.request(30, "gpu/b")
    refused = host.request(100, "gpu/kept", may_swap=False)
    assert (host.run().outcomes[refused], host.evicted) == (Code.WOULD_SWAP, [])


def test_a_model_that_only_paused_work_waits_for_still_needs_a_load():
    world = World()
    world.at(0, lambda: world.scheduler.on_hold(True, 0))
    paused = world.request(1, "big", priority=Priority.BACKGROUND)
    world.run(until=100)
    assert list(world.scheduler.waiting) == [paused]
    assert world.scheduler.needs_a_load("big", world.now)


def test_a_model_that_background_work_waits_for_needs_a_load_while_that_work_is_kept_out():
    world = World()
    world.request(0, "a", linger=60)
    world.request(5, "b", priority=Priority.BACKGROUND, is_batch=True)
    assert world.run(until=10).scheduler.needs_a_load("b", 10)
    assert not world.scheduler.needs_a_load("b", 100)


def test_a_removed_model_is_not_guessed_for_its_last_tool_call():
    host = Host({"gpu/old": need(mi25=13), "gpu/home": need(mi25=13)})
    server = host.servers["gpu"]
    host.tool_calls.add(host.request(1, "gpu/old", seconds=100))
    host.run(until=50).denied.add("gpu/old")
    server.rules = SwapRules(idle_load="gpu/home")
    host.at(50, lambda: host.scheduler.on_retire("gpu/old", Reason(Why.RELOAD, "removed"), 50))
    host.at(50, lambda: host.scheduler.on_seats(server, {"gpu/home": host.scheduler.seat_of("gpu/home")}, 50))
    assert host.run(until=110).loads == ["gpu/old", "gpu/home"]


def test_a_surplus_model_goes_back_into_service_when_the_other_is_unloaded():
    world = World(models_max=2)
    world.request(1, "a", seconds=100)
    world.request(10, "b", seconds=100)
    scheduler = world.run(until=20).scheduler
    server = scheduler.servers[0]
    server.rules = SwapRules(models_max=1)
    scheduler.on_seats(server, dict.fromkeys("ab", Seat(server)), 20)
    assert scheduler.residents["a"].retiring
    scheduler.on_retire("b", BY_HAND, 21)
    assert not scheduler.residents["a"].retiring


@pytest.mark.parametrize("unloads_by_hand", [False, True])
def test_raising_models_max_again_ends_the_drain_that_lowering_it_began(unloads_by_hand):
    world = World(models_max=2)
    world.request(1, "a", seconds=100)
    world.request(10, "b", seconds=100)
    world.run(until=20)
    scheduler = world.scheduler
    server = scheduler.servers[0]
    seats = dict.fromkeys("ab", Seat(server))
    server.rules = SwapRules(models_max=1)
    scheduler.on_seats(server, seats, 20)
    assert scheduler.residents["a"].retiring
    if unloads_by_hand:
        scheduler.on_retire("a", BY_HAND, 21)
    server.rules = SwapRules(models_max=2)
    scheduler.on_seats(server, seats, 22)
    assert scheduler.residents["a"].retiring == (BY_HAND if unloads_by_hand else None)


def with_an_agent_on_a_tool_call(load_seconds):
    world = World(load_seconds=load_seconds)
    world.tool_calls.add(world.request(0, "a", conversation="agent", client="agent"))
    return world


@pytest.mark.parametrize("priority", list(Priority))
def test_a_guess_spares_the_model_of_a_person_who_has_stopped_an_answer(priority):
    world = with_an_agent_on_a_tool_call(load_seconds=2)
    world.cancel(15, world.request(10, "b", 100, priority, client="person"))
    is_spared = world.run(until=25).loads == ["a", "b"]
    assert is_spared == (priority is Priority.INTERACTIVE)
    assert world.run().loads == ["a", "b", "a"]


def test_a_guess_spares_a_model_that_is_held_for_a_retry():
    world = with_an_agent_on_a_tool_call(load_seconds=8)
    world.cancel(30, world.request(10, "b", 100, client="person"))
    world.request(30.5, "b", 0.1, Priority.BACKGROUND, client="script")
    assert world.run(until=39).loads == ["a", "b"]
    assert list(world.scheduler.residents) == ["b"]


@pytest.mark.parametrize("chat_at", [9, 11])
def test_idle_load_spares_a_tool_call_whichever_of_its_victims_was_used_last(chat_at):
    needs = {"one/home": need(mi25=15), "two/agent": need(mi25=5), "two/chat": need(mi25=5)}
    host = Host(needs, places={"two": 2}, load_seconds=0.5)
    host.servers["one"].rules = SwapRules(idle_load="one/home")
    host.request(2, "two/chat", 6, client="person")
    host.tool_calls.add(host.request(10, "two/agent", 0.1, conversation="agent", client="agent"))
    host.request(chat_at, "two/chat", 0.1, client="person")
    assert "two/agent" in host.run(until=35).processes
    assert list(host.run().processes) == ["one/home"]
