"""No device is ever overcommitted, and nothing is evicted in vain, over several cards and servers."""

from itertools import combinations

from hypothesis import example, given
from hypothesis import strategies as st

from llamasup.config.schema import Priority
from llamasup.config.units import GIB
from llamasup.errors import Code
from llamasup.policy.charges import Card, need_of
from llamasup.policy.ledger import RAM, Charge, Holder, evictions_for, used_bytes
from llamasup.policy.swap_state import SwapRules
from llamasup.policy.vram import Estimate, Footprint, judge
from tests.rig.host import FLEET, LENT, Host, fits, need

REQUESTS = st.lists(
    st.tuples(st.floats(0.1, 300), st.sampled_from(list(FLEET)), st.floats(0.1, 40), st.sampled_from(Priority)),
    max_size=40,
)


@given(
    REQUESTS,
    st.sets(st.sampled_from(["gpu/embed", "cpu/rerank"])),
    st.integers(1, 3),
    st.sampled_from([0, 0.1]),
    st.randoms(use_true_random=False),
)
def test_no_card_is_overcommitted_nothing_is_evicted_in_vain_and_all_are_served(requests, kept, places, faults, dice):
    host = Host(FLEET, dice, kept=sorted(kept), places={"gpu": places, "small": 2}, faults=faults, load_seconds=15)
    tickets = [host.request(*request, linger=60) for request in requests]
    host.at(10_000, lambda: setattr(host, "faults", 0) or [])
    host.run()
    assert not host.work
    assert faults or {host.outcomes[ticket] for ticket in tickets} <= {"answered"}
    assert kept <= host.processes.keys()


HOLDERS = st.lists(
    st.tuples(st.integers(0, 6), st.integers(0, 3), st.booleans(), st.none() | st.integers(0, 20)), max_size=11
)


@given(HOLDERS, st.integers(1, 15), st.integers(1, 7), st.integers(1, 6))
@example([(1, 0, False, cost) for cost in range(11)], 14, 1, 1)  # too many candidates to try every set
def test_the_planner_gives_the_cheapest_set_or_says_that_there_is_none(drawn, on_mi25, on_rx, places):
    holders = [Holder(str(n), need(mi25=a, rx=b).charges, place, cost) for n, (a, b, place, cost) in enumerate(drawn)]
    wanted = need(mi25=on_mi25, rx=on_rx)

    def is_enough(victims):
        rest = [holder for holder in holders if holder not in victims]
        return fits([wanted, *rest]) and sum(holder.has_a_place for holder in rest) < places

    evictable = [holder for holder in holders if holder.cost is not None]
    victims = evictions_for(wanted, holders, places)
    assert (victims is not None) == is_enough(evictable)
    if victims is None:
        return
    assert is_enough(victims)
    assert not any(is_enough([other for other in victims if other is not spared]) for spared in victims)
    if len(evictable) <= 8:
        sets = (each for size in range(len(evictable) + 1) for each in combinations(evictable, size))
        assert sum(each.cost for each in victims) == min(sum(h.cost for h in each) for each in sets if is_enough(each))


def test_a_model_is_evicted_from_the_card_that_is_wanted():
    host = Host({"g/a": need(mi25=12), "g/b": need(rx=6), "g/c": need(rx=6)}, places={"g": 3})
    for moment, model in enumerate(("g/a", "g/b", "g/c"), 1):
        host.request(moment * 100, model)
    assert host.run().evicted == ["g/b"]


def test_the_model_that_is_quicker_to_bring_back_goes():
    host = Host({"slow/m": need(mi25=6), "quick/m": need(mi25=6), "new/m": need(mi25=6)})
    host.scheduler.turns.timings.of["slow/m"].loads = [60, 60]
    for moment, model in enumerate(("slow/m", "quick/m", "new/m"), 1):
        host.request(moment * 100, model)
    assert host.run().evicted == ["quick/m"]


def test_what_cannot_fit_beside_a_kept_model_is_refused_and_evicts_nothing():
    host = Host({"g/embed": need(mi25=2), "g/a": need(mi25=9), "other/huge": need(mi25=14)}, kept=["g/embed"])
    host.request(10, "g/a")
    huge = host.request(100, "other/huge")
    assert (host.run().outcomes[huge], host.evicted) == ("vram_busy", [])


def test_a_kept_model_loads_first_and_answers_during_a_swap():
    host = Host(FLEET, kept=["gpu/embed"], load_seconds=30)
    host.request(0.001, "gpu/coder")
    host.request(100, "gpu/chat")
    lookup = host.request(110, "gpu/embed")
    assert (host.run().loads, host.waited(lookup)) == (["gpu/embed", "gpu/coder", "gpu/chat"], 0)


def test_an_agents_turn_ends_for_a_person_who_wants_another_server_of_its_card():
    host = Host(FLEET, load_seconds=10)
    turns = host.agent(1, "gpu/chat", 200, seconds=2, gap=0.5)
    person = host.request(50, "paint/m")
    host.run()
    assert 30 <= host.waited(person) < 45
    assert (len(turns), host.loads) == (200, ["gpu/chat", "paint/m", "gpu/chat"])


def test_background_work_does_not_evict_another_servers_model_in_interactive_use():
    host = Host(FLEET)
    host.request(1, "gpu/chat", linger=60)
    background = host.request(10, "paint/m", priority=Priority.BACKGROUND)
    assert host.run(until=30).scheduler.why(background, 30).text == "gpu/chat is in interactive use"
    assert host.run().started[background] > 60


def test_a_small_model_passes_a_swap_that_waits_and_a_long_load_in_ram_holds_up_nobody():
    host = Host(FLEET, load_seconds=5)
    host.request(1, "gpu/coder", seconds=25)
    host.request(10, "gpu/chat")
    host.request(11.5, "cpu/big")
    speech = host.request(12, "whisper/m")
    assert host.run().waited(speech) < 5.1
    assert host.evicted == ["gpu/coder"]


def test_after_a_loan_the_kept_model_and_the_loaded_one_come_back():
    host = Host(FLEET, kept=["gpu/embed"])
    server = host.servers["gpu"]
    running = host.request(1, "gpu/chat", seconds=20)
    waiting = host.request(8, "gpu/coder")
    host.at(10, lambda: host.scheduler.on_closed(server, LENT, 10))
    host.run()
    assert (host.outcomes, host.processes) == ({running: "answered", waiting: Code.GPU_LENT}, {})
    server.comes_back = ["gpu/chat", "gpu/embed"]
    host.at(100, lambda: host.scheduler.on_closed(server, None, 100))
    assert host.run().loads[2:] == ["gpu/embed", "gpu/chat"]


def test_two_servers_of_one_card_do_not_take_it_from_each_other_for_their_idle_loads():
    host = Host(FLEET)
    host.servers["gpu"].rules = SwapRules(idle_load="gpu/chat")
    host.servers["paint"].rules = SwapRules(idle_load="paint/m")
    assert len(host.run().loads) == 1


def charged(size, cards, rooms, kept=(), mapped_as="", **estimate):
    verdict = judge(
        Estimate(Footprint(size - GIB, GIB), **estimate), sum(rooms[card.key] for card in cards) or size, 0, 0
    )
    return need_of(verdict, cards, rooms, kept, mapped_as).charges


def test_mapped_weights_are_charged_and_only_once_for_all_who_map_them():
    rooms = {RAM: 100 * GIB}
    first, second = (charged(61 * GIB, [], rooms, mapped_as="big.gguf") for _ in range(2))
    assert (used_bytes(first)[RAM], used_bytes(first + second)[RAM]) == (61 * GIB, 62 * GIB)
    assert used_bytes(first + charged(61 * GIB, [], rooms, mapped_as="other.gguf"))[RAM] == 122 * GIB


def test_an_apus_memory_and_a_gpu_models_experts_are_charged_to_ram():
    rooms = {"card": 64 * GIB, RAM: 100 * GIB}
    assert used_bytes(charged(40 * GIB, [Card("card", ram_share=0.75)], rooms)) == {"card": 40 * GIB, RAM: 30 * GIB}
    assert used_bytes(charged(10 * GIB, [Card("card")], rooms, ram_bytes=50 * GIB)) == {"card": 10 * GIB, RAM: 50 * GIB}


def test_a_model_on_two_cards_is_divided_by_what_is_left_or_by_its_split():
    rooms = {"a": 16 * GIB, "b": 8 * GIB}
    by_room = charged(10 * GIB, [Card("a"), Card("b")], rooms, kept=[Charge("a", 8 * GIB)])
    assert used_bytes(by_room) == {"a": 5 * GIB, "b": 5 * GIB}
    assert used_bytes(charged(10 * GIB, [Card("a", 4), Card("b", 1)], rooms)) == {"a": 8 * GIB, "b": 2 * GIB}


def test_a_load_on_another_server_does_not_let_an_evicted_model_go_before_its_rival():
    host = Host({"gpu/a": need(mi25=9), "gpu/b": need(mi25=9), "cpu/c": need(**{RAM: 1})}, load_seconds=15)
    host.unload_seconds = 4
    host.agent(0, "gpu/b", 2, gap=100)
    host.request(50, "gpu/a", seconds=60, client="someone")
    host.run(until=131)
    assert host.processes == {"gpu/a": None}, "it is being unloaded"
    host.request(131, "gpu/a", client="someone else")
    host.request(131, "cpu/c", client="a third")
    assert host.run().loads == ["gpu/b", "gpu/a", "cpu/c", "gpu/b", "gpu/a"]
