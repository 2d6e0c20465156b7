import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from llamasup.config.schema import Priority
from llamasup.config.units import MIB
from llamasup.policy import warm
from llamasup.policy.reason import Reason
from llamasup.policy.swap_state import Clearance, SwapRules
from llamasup.policy.swaps import Scheduler
from llamasup.policy.waiting import Ticket
from llamasup.policy.warm import REST_SECONDS, STRIKES, CacheKind, Ledger, Turn

BODIES = [bytes(size) for size in (1, MIB, 3 * MIB)]
TURNS = st.builds(lambda name, body: Turn(name, 600, 8, "/", body), st.sampled_from("abcdef"), st.sampled_from(BODIES))


@given(st.lists(TURNS, min_size=1), st.integers(1, 5))
def test_only_the_latest_turn_of_a_bounded_number_of_conversations_is_remembered(turns, slots):
    kept = []
    for turn in turns:
        kept = warm.with_turn(kept, turn, slots)
    latest = {turn.conversation: turn for turn in turns}
    assert kept[0] is turns[-1]
    assert all(latest.pop(turn.conversation) is turn for turn in kept)
    assert len(kept) <= slots
    assert sum(len(turn.body) for turn in kept) <= warm.REMEMBERED_BYTES


@given(st.integers(32, 200), st.integers(0, 200))
@example(100, 100 - warm.REWIND_TOKENS)
@example(100, 95)
def test_a_rewind_ends_before_the_opening_of_the_answer_and_on_no_checkpoint(prompt, restored):
    point = warm.rewind_point(prompt, restored)
    assert prompt - warm.REWIND_TOKENS <= point < prompt - warm.LAST_CHECKPOINT_TOKENS
    assert point != restored


@given(st.dictionaries(st.text(max_size=2), st.integers(1, 50)), st.integers(0, 100))
def test_what_is_chosen_fits_and_nothing_more_would(sizes, room):
    chosen = warm.that_fit(sizes, room)
    left = room - sum(sizes[name] for name in chosen)
    assert left >= 0
    assert all(size > left for name, size in sizes.items() if name not in chosen)


@given(st.lists(st.booleans()))
def test_saving_rests_after_misses_in_a_row_and_always_gets_another_try(reuses):
    ledger = Ledger()
    for is_reused in reuses:
        ledger.on_saved(1000, MIB, 0.01, now=0)
        ledger.on_return(1000, 1020, 990 if is_reused else 0, now=0)
    assert bool(ledger.why_not(0)) == (reuses[-STRIKES:] == [False] * STRIKES)
    assert not ledger.why_not(REST_SECONDS)


@given(st.floats(10, 50_000), st.floats(1.1, 20))
def test_saving_rests_where_recomputing_is_cheaper(tokens_per_second, seconds):
    ledger = Ledger()
    ledger.on_prompt(8000, tokens_per_second)
    for _ in range(STRIKES):
        ledger.on_saved(8000, MIB, seconds, now=0)
    reason = ledger.why_not(0)
    assert (reason and reason.code) == ("recomputing_is_cheaper" if 8000 / tokens_per_second < 2 * seconds else None)


@pytest.mark.parametrize(
    ("kind", "cached_tokens", "must_rewind"),
    [
        (CacheKind.RECURRENT, [0], False),
        (CacheKind.RECURRENT, [0, 3000, 0], True),  # a turn that only extends its file needs no checkpoint
        (CacheKind.RECURRENT, [600, 600], False),
        (CacheKind.RECURRENT, [2990, 0, 0], False),
        (CacheKind.SLIDING, [2990, 0, 0], True),  # its window alone may reach that far
        (CacheKind.SLIDING, [2000, 0, 0], False),
    ],
)
def test_files_are_doubted_only_after_blank_returns_and_while_none_has_used_a_checkpoint(
    kind, cached_tokens, must_rewind
):
    ledger = Ledger(files_hold_checkpoints=True)
    for tokens in cached_tokens:
        ledger.on_return(3000, 3100, tokens, now=0)
    assert ledger.must_rewind(kind, has_full_window=False) == must_rewind


def test_a_save_that_works_forgives_those_that_failed():
    ledger = Ledger()
    failure = Reason(warm.SAVE_FAILED, "the disk is full")
    for _ in range(STRIKES):
        ledger.on_loss(failure, now=0)
    assert str(ledger.why_not(0)) == f"the disk is full ({STRIKES} losses in a row; next try in 1h)"
    ledger.on_saved(1000, MIB, 0.01, now=REST_SECONDS)
    ledger.on_loss(failure, now=REST_SECONDS)
    assert not ledger.why_not(REST_SECONDS)


def test_a_model_is_next_up_from_the_start_of_the_drain_until_its_own_load():
    scheduler = Scheduler(SwapRules())
    seen = []
    first, second = (Ticket(model, Priority.INTERACTIVE, 0) for model in "ab")
    for event in (
        lambda: scheduler.on_request(first, 0),
        lambda: scheduler.on_cleared("a", Clearance(), 0),
        lambda: scheduler.on_loaded("a", 4, 0),
        lambda: scheduler.on_request(second, 1),
        lambda: scheduler.on_release(first, 2),
        lambda: scheduler.on_cleared("b", Clearance(), 2),
        lambda: scheduler.on_unloaded("a", 3),
        lambda: scheduler.on_cleared("b", Clearance(), 3),
    ):
        event()
        seen.append(scheduler.next_up)
    assert seen == [None, None, None, "b", "b", "b", None, None]
