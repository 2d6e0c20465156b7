"""Which conversations are saved before a request displaces them, at the sizes of an agent on a 14B model."""

import json

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from llamasup.config.units import GIB
from llamasup.policy.kept import Slot
from llamasup.policy.shelf import Shelf, SlotLayout
from llamasup.policy.slot_plans import ComingRequest, SlotPlanner, must_fetch_from_ram
from llamasup.policy.starts import Start, plan_start
from llamasup.policy.warm import Ledger, Turn
from llamasup.policy.write_budget import WriteBudget
from llamasup.protocol.body import read_json
from llamasup.protocol.opening import start_of

BYTES_PER_TOKEN = 3 * GIB // 16_384
AGENT = Start(tools=1, tools_bytes=60_000)
STRANGER = Start(tools=2)
EMPTY = Slot(-1, 1, is_busy=False)


def shelf_with(tokens, saved_tokens, ledger=None, start=AGENT):
    """Returns a shelf whose one conversation is in slot 0 of a shared cache, and the slots."""
    shelf = Shelf(
        SlotLayout(True, 8 * GIB, True), ledger or Ledger(bytes_per_token=BYTES_PER_TOKEN), sibling_bytes=1024
    )
    shelf.on_turn(Turn("first", tokens, 1, "", b"{}"), start, shelf.on_launch("first", start), saved_tokens)
    slots = [Slot(7, 0, is_busy=False, tokens=tokens), EMPTY]
    assert shelf.on_slots_seen(slots) == []
    return shelf, slots


@pytest.mark.parametrize(
    ("saved_tokens", "coming", "coming_tokens", "is_saved"),
    [
        (0, STRANGER, 1000, True),
        (19_000, STRANGER, 1000, False),  # RAM will keep it
        (19_000, STRANGER, 30_000, True),  # RAM has no room for both
        (19_000, AGENT, 1000, True),  # its sibling takes the slot over
        (19_900, AGENT, 1000, False),
    ],
)
def test_a_conversation_is_saved_when_it_may_be_lost_or_has_grown_much(saved_tokens, coming, coming_tokens, is_saved):
    shelf, slots = shelf_with(20_000, saved_tokens)
    plan = SlotPlanner(shelf, slots, ComingRequest("second", coming, coming_tokens)).plan_without_a_restore()
    assert bool(plan.save) == is_saved


def test_growth_that_is_computed_sooner_than_the_whole_is_written_is_not_saved():
    ledger = Ledger(tokens_per_second=1000)
    ledger.on_saved(20_000, 20_000 * BYTES_PER_TOKEN, seconds=3, now=0)
    for saved_tokens, is_saved in ((19_000, False), (16_000, True)):
        shelf, slots = shelf_with(20_000, saved_tokens, ledger)
        plan = SlotPlanner(shelf, slots, ComingRequest("second", AGENT, 1000)).plan_without_a_restore()
        assert bool(plan.save) == is_saved


def test_a_long_conversation_is_not_judged_by_the_fixed_part_of_a_short_one():
    ledger = Ledger(tokens_per_second=1000)
    ledger.file_sizes.on_file(600, GIB // 2)
    ledger.on_saved(600, GIB // 2, seconds=0.25, now=0)
    shelf, _ = shelf_with(20_000, 19_000, ledger)
    kept = shelf.kept["first"]
    shelf.on_launch(None, None)  # which moves it to RAM
    assert kept.is_worth_saving(ledger, may_be_lost=True)
    assert shelf.turn_to_save(kept)
    assert not shelf.is_sure_to_stay(kept)

    ledger.file_sizes.on_file(30_600, 3 * GIB // 2)
    assert ledger.expected_bytes(15_600) == GIB
    assert shelf.is_sure_to_stay(kept)


@pytest.mark.parametrize("likely_slot", [0, 1])
def test_of_two_slots_of_one_length_a_conversation_is_in_the_one_that_was_made_ready_for_it(likely_slot):
    shelf = Shelf(SlotLayout(True, 8 * GIB, False), Ledger(), sibling_bytes=1024)
    kept = shelf.on_turn(Turn("first", 20_000, 1, "", b"{}"), AGENT, shelf.on_launch("first", AGENT), 0, likely_slot)
    shelf.on_slots_seen([Slot(7, 0, is_busy=False, tokens=20_000), Slot(8, 1, is_busy=False, tokens=20_000)])
    assert kept.slot.number == likely_slot


@pytest.mark.parametrize(
    ("later_requests", "slots", "number"),
    [
        (0, [Slot(7, 0, False, 19_000), Slot(8, 1, False, 26_000)], 1),
        (0, [Slot(7, 0, False), Slot(8, 1, False)], 1),  # a build that reports no lengths
        (1, [Slot(7, 0, False, 26_000), Slot(8, 1, False, 20_000)], 0),
        (1, [Slot(8, 0, False, 20_000)], None),  # the later request took its slot
        (1, [Slot(6, 0, False, 30), Slot(8, 1, False, 20_000)], None),
        (0, [Slot(7, 0, True, 20_000), EMPTY], None),
    ],
)
def test_a_turn_that_was_broken_off_is_found_by_the_order_of_the_requests(later_requests, slots, number):
    shelf = Shelf(SlotLayout(False, 0, False), Ledger(), sibling_bytes=1024)
    kept = shelf.on_turn(Turn("first", 20_000, None, "", b"{}"), AGENT, shelf.on_launch("first", AGENT), 0)
    for _ in range(later_requests):
        shelf.on_launch(None, None)
    shelf.on_slots_seen(slots)
    assert (kept.slot and kept.slot.number) == number
    assert shelf.needs_a_restore("first") == (number is None)


@pytest.mark.parametrize("first_to_start", ["first", "second"])
@pytest.mark.parametrize(("other_start", "needs_its_file"), [(AGENT, True), (STRANGER, False)])
def test_a_request_that_has_not_ended_counts_as_a_sibling(first_to_start, other_start, needs_its_file):
    shelf = Shelf(SlotLayout(True, 8 * GIB, True), Ledger(), sibling_bytes=1024)
    starts = {"first": AGENT, "second": other_start}
    order = sorted(starts, key=lambda name: name != first_to_start)
    launches = {name: shelf.on_launch(name, starts[name]) for name in order}
    shelf.on_turn(Turn("first", 20_000, 1, "", b"{}"), AGENT, launches["first"], 0)
    shelf.on_launch(None, None)  # which moves it to RAM
    assert shelf.needs_a_restore("first") == needs_its_file


def test_a_stranger_displaces_the_turn_that_ended_first_although_it_started_last():
    shelf = Shelf(SlotLayout(False, 8 * GIB, False), Ledger(), sibling_bytes=1024)
    launches = {name: shelf.on_launch(name, AGENT) for name in ("slow", "quick")}
    quick = shelf.on_turn(Turn("quick", 9000, 1, "", b"{}"), AGENT, launches["quick"], 0)
    shelf.on_turn(Turn("slow", 20_000, 1, "", b"{}"), AGENT, launches["slow"], 0)
    slots = [Slot(7, 0, is_busy=False, tokens=20_000), Slot(8, 1, is_busy=False, tokens=9000)]
    shelf.on_slots_seen(slots)
    assert SlotPlanner(shelf, slots, ComingRequest("new", STRANGER, 1000)).plan_without_a_restore().save == [quick]


@pytest.mark.parametrize("has_ended_later", [False, True])
def test_the_slot_of_a_short_request_protects_a_conversation_only_if_that_request_ended_first(has_ended_later):
    shelf = Shelf(SlotLayout(False, 8 * GIB, False), Ledger(), sibling_bytes=1024)
    shelf.on_launch(None, None)
    if not has_ended_later:
        shelf.on_untracked_request(300)
    kept = shelf.on_turn(Turn("first", 9000, 1, "", b"{}"), AGENT, shelf.on_launch("first", AGENT), 0)
    if has_ended_later:
        shelf.on_untracked_request(300)
    slots = [Slot(7, 0, is_busy=False, tokens=300), Slot(8, 1, is_busy=False, tokens=9000)]
    shelf.on_slots_seen(slots)
    plan = SlotPlanner(shelf, slots, ComingRequest("new", STRANGER, 1000)).plan_without_a_restore()
    assert plan.save == [kept] * has_ended_later


def test_a_refused_request_is_not_given_what_another_conversation_left_in_its_slot():
    shelf, slots = shelf_with(20_000, 0)
    shelf.on_unanswered("second", AGENT, shelf.on_launch("second", AGENT), 0, likely_slot=0)
    shelf.on_slots_seen([slots[0]._replace(last_task=8), EMPTY])
    assert "second" not in shelf.kept


def test_a_restore_empties_the_idle_slots_of_a_shared_cache_once_they_are_saved():
    shelf, slots = shelf_with(20_000, 19_000)
    slots.append(Slot(8, 2, is_busy=True, tokens=500))
    plan = SlotPlanner(shelf, slots, ComingRequest("second", STRANGER, 1000)).plan_for_a_restore()
    assert (len(plan.save), plan.erase, plan.restore_into) == (1, [0], 1)
    shelf.on_emptied(0)
    assert shelf.needs_a_restore("first")


ROOMY = SlotLayout(is_shared=True, ram_bytes=8 * GIB, clears_idle_slots=True, shared_tokens=65_536)


@pytest.mark.parametrize(
    ("layout", "start", "loads_only_alone", "is_erased"),
    [
        pytest.param(ROOMY, STRANGER, False, False, id="room in the cache and in RAM"),
        pytest.param(ROOMY, AGENT, False, True, id="a sibling"),
        pytest.param(ROOMY, STRANGER, True, True, id="a build that loads only alone"),
        pytest.param(ROOMY._replace(shared_tokens=32_768), STRANGER, False, True, id="a small cache"),
        pytest.param(ROOMY._replace(ram_bytes=6 * GIB), STRANGER, False, True, id="little RAM"),
        pytest.param(ROOMY._replace(clears_idle_slots=False), STRANGER, False, True, id="no copy to RAM"),
    ],
)
def test_a_restore_spares_an_idle_slot_only_if_ram_will_keep_it(layout, start, loads_only_alone, is_erased):
    shelf = Shelf(layout, Ledger(bytes_per_token=BYTES_PER_TOKEN), sibling_bytes=1024)
    kept = shelf.on_turn(Turn("first", 20_000, 1, "", b"{}"), AGENT, shelf.on_launch("first", AGENT), 19_000)
    slots = [Slot(7, 0, is_busy=False, tokens=20_000), EMPTY]
    shelf.on_slots_seen(slots)
    planner = SlotPlanner(shelf, slots, ComingRequest("second", start, 10_000), loads_only_alone=loads_only_alone)
    assert planner.plan_for_a_restore() == (([kept], [0], 1) if is_erased else ([], [], 1))


@pytest.mark.parametrize(
    ("tokens", "coming", "running_tokens", "is_fetched"),
    [
        (20_000, "first", 0, True),
        (40_000, "first", 0, False),  # RAM had no room for it
        (20_000, "first", 5000, False),  # it can wait until nothing runs
        (20_000, "second", 5000, True),
        (20_000, "first", 20_000, True),  # the running one may push it out
    ],
)
def test_a_sibling_whose_turn_ended_as_another_began_is_fetched_from_ram(tokens, coming, running_tokens, is_fetched):
    shelf, _ = shelf_with(20_000, 20_000)
    launch = shelf.on_launch("second", AGENT)
    shelf.on_launch("third", AGENT)
    swept = shelf.on_turn(Turn("second", tokens, 1, "", b"{}"), AGENT, launch, 0)
    shelf.on_slots_seen([Slot(9, 0, is_busy=True), EMPTY])
    assert (must_fetch_from_ram(shelf, coming, AGENT, running_tokens) is swept) == is_fetched


@pytest.mark.parametrize(
    ("saved_tokens", "coming", "start", "is_fetched"),
    [
        (0, "second", AGENT, True),
        (19_000, "second", AGENT, True),
        (19_900, "second", AGENT, False),
        (0, "second", STRANGER, False),
        (0, "first", AGENT, False),  # llama.cpp fetches it for its own turn
    ],
)
def test_a_conversation_in_ram_is_fetched_before_its_first_sibling_starts(saved_tokens, coming, start, is_fetched):
    shelf, _ = shelf_with(20_000, saved_tokens)
    shelf.on_launch(None, None)
    assert bool(must_fetch_from_ram(shelf, coming, start, running_tokens=0)) == is_fetched
    assert not must_fetch_from_ram(shelf, coming, start, running_tokens=5000)


@pytest.mark.parametrize("reported_tokens", [20_000, None], ids=["1.0", "9222"])
@pytest.mark.parametrize(
    ("cache_tokens", "loads_only_alone", "erased"), [(32_768, False, [0]), (65_536, False, []), (65_536, True, [0])]
)
def test_idle_slots_are_saved_and_erased_if_they_keep_a_conversation_from_leaving_ram(
    reported_tokens, cache_tokens, loads_only_alone, erased
):
    shelf = Shelf(SlotLayout(True, 8 * GIB, True, cache_tokens), Ledger(), sibling_bytes=1024)
    for name, start in (("first", AGENT), ("second", STRANGER)):
        shelf.on_turn(Turn(name, 20_000, 1, "", b"{}"), start, shelf.on_launch(name, start), 19_000)
    slots = [Slot(8, 0, False, reported_tokens, answer_tokens=1), Slot(7, 1, False, tokens=0)]
    shelf.on_slots_seen(slots)
    planner = SlotPlanner(shelf, slots, ComingRequest("first", AGENT, 20_000), loads_only_alone=loads_only_alone)
    plan = planner.plan_without_a_restore()
    assert plan.erase == erased
    assert plan.save == [shelf.kept["second"]] * len(erased)


SHARED = list(range(2000))
OTHER_TASK = [*SHARED, *[-2] * 900]


@pytest.mark.parametrize(
    ("files", "has_checkpoints", "plan"),
    [
        ([], True, (None, 0)),
        ([OTHER_TASK], True, (0, 2000)),
        ([OTHER_TASK], False, (None, 1984)),  # that file could not go back
        ([OTHER_TASK, SHARED[:1984]], False, (1, 0)),
        ([SHARED[:600], OTHER_TASK], False, (0, 1984)),
        ([SHARED[:600], SHARED, OTHER_TASK], True, (1, 0)),
        ([[*SHARED[:300], -2]], False, (None, 0)),
        ([[]], True, (0, 0)),  # one with a picture, whose checkpoints may help
    ],
)
def test_a_shared_start_gets_a_file_unless_the_prompt_extends_one_that_holds_it(files, has_checkpoints, plan):
    assert plan_start([*SHARED, *[-3] * 700], files, 512, has_checkpoints=has_checkpoints) == plan


@given(st.text(max_size=3000), st.text(max_size=300), st.text(max_size=300), st.integers(1, 50))
def test_a_shared_start_is_measured_to_within_a_half_and_never_beyond(start, one, other, repeats):
    prompts = [json.dumps(start * repeats + end).encode() for end in (f"1{one}", f"2{other}")]
    bodies = [read_json(b'{"prompt":%b}' % prompt, 10) for prompt in prompts]
    first, second = (start_of(body.fields, body.opening) for body in bodies)
    common = len(json.dumps(start * repeats)) - 1
    assert first.shared_bytes(second) <= common
    assert first.shared_bytes(second) > common / 2 or not 64 <= common <= 2**18


@given(st.lists(st.tuples(st.integers(0, 6 * 3600), st.integers(1, 40), st.booleans()), max_size=200))
@example([(3600, 40, True)] * 60)  # the budget runs out, and is renewed
def test_no_day_sees_more_writes_than_the_budget(saves):
    budget = WriteBudget()
    now = 0
    written = []
    for seconds, size, is_urgent in saves:
        now += seconds
        if size <= budget.left(100, now, is_urgent=is_urgent):
            budget.on_written(size, now)
            written.append((now, size))
        assert sum(size for at, size in written if at >= now - 24 * 3600) <= 100
    assert budget.left(100, now + 25 * 3600) == 100


@pytest.mark.parametrize("running", [None, "stopped"])
def test_a_refused_request_is_not_given_the_slot_of_one_that_was_running_before_it(running):
    shelf = Shelf(SlotLayout(True, 8 * GIB, True), Ledger(), sibling_bytes=1024)
    launch = shelf.on_launch(running, STRANGER)
    shelf.on_slots_seen([Slot(5, 0, is_busy=True, tokens=4000), EMPTY])
    shelf.on_unanswered("refused", AGENT, shelf.on_launch("refused", AGENT), 3000, likely_slot=1)
    if running:
        shelf.on_turn(Turn(running, 4000, None, "/v1/chat/completions", b"{}"), STRANGER, launch, 0)
    shelf.on_slots_seen([Slot(5, 0, is_busy=False, tokens=4500), EMPTY])
    assert [kept.turn.conversation for kept in shelf.in_slots] == ([running] if running else [])
    assert shelf.needs_a_restore("refused")
