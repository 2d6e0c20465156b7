from collections import Counter
from math import inf

from hypothesis import given
from hypothesis import strategies as st

from llamasup.policy.pools import Chooser, Dealer, Standing, State
from llamasup.policy.reason import Reason

READY = Standing(ready_at=0)
DOWN = Standing(State.DOWN, Reason("down", "down"))
BUSY = Standing(State.BUSY, Reason("busy", "busy"), has_queue=True)
TWO_TIERS = [{"a": 1}, {"b": 1}]


@st.composite
def choosers(draw):
    weights = draw(st.lists(st.lists(st.integers(1, 5), min_size=1, max_size=3), min_size=1, max_size=3))
    tiers = [{f"{n}/{m}": weight for m, weight in enumerate(tier)} for n, tier in enumerate(weights)]
    standings = {}
    for target in (target for tier in tiers for target in tier):
        state = draw(st.sampled_from(State))
        has_queue = draw(st.booleans())
        ready_at = 0 if state in (State.READY, State.SUSPECT) else 50
        reason = None if state is State.READY else Reason(state, state)
        standings[target] = Standing(state, reason, has_queue, ready_at, is_standby=draw(st.booleans()))
    spill_after = draw(st.sampled_from([None, 0, 5, 20]))
    home = draw(st.sampled_from([None, *standings]))
    return Chooser(tiers, standings, Dealer(), draw(st.sampled_from([0, 10])), 10, spill_after, home)


def choose(tiers, now=0, dealer=None, **settings):
    standings = {name: settings.pop(name) for tier in tiers for name in tier}
    return Chooser(tiers, standings, dealer or Dealer(), 0, now, **settings).choose()


@given(choosers())
def test_a_request_is_refused_only_when_every_target_is_down_and_each_skip_has_a_reason(chooser):
    choice = chooser.choose()
    assert bool(choice.target or choice.waits) == any(s.state is not State.DOWN for s in chooser.standings.values())
    assert choice.skipped.keys() == chooser.standings.keys() - {choice.target}
    assert not choice.target or chooser.standings[choice.target].takes_request(chooser.now)
    assert choice.review_at > chooser.now


@given(choosers())
def test_a_standby_is_chosen_only_when_nothing_ahead_of_it_is_up(chooser):
    target = chooser.choose().target
    if target and chooser.standings[target].is_standby:
        ahead = [standing for name, standing in chooser.standings.items() if name[0] < target[0]]
        assert all(standing.state in (State.DOWN, State.SUSPECT) for standing in ahead)


@given(st.lists(st.integers(1, 9), min_size=1, max_size=5))
def test_shares_follow_the_weights_exactly(weights):
    tier = {f"t{n}": weight for n, weight in enumerate(weights)}
    dealer = Dealer()
    dealt = Counter()
    for _ in range(3 * sum(weights)):
        choice = choose([tier], dealer=dealer, **dict.fromkeys(tier, READY))
        dealer.on_dealt(choice)
        dealt[choice.target] += 1
    assert dealt == {name: 3 * weight for name, weight in tier.items()}


def test_busy_is_not_down():
    assert choose(TWO_TIERS, now=3600, a=BUSY, b=READY).target == "a"
    assert choose(TWO_TIERS, a=DOWN, b=READY).target == "b"


def test_a_busy_tier_spills_after_its_time():
    early = choose(TWO_TIERS, now=1, a=BUSY, b=READY, spill_after=5)
    assert (early.target, early.review_at) == ("a", 5)
    assert choose(TWO_TIERS, now=5, a=BUSY, b=READY, spill_after=5).target == "b"


def test_a_conversation_stays_home_but_not_on_a_later_tier():
    assert choose([{"a": 9, "b": 1}], a=READY, b=BUSY, home="b").target == "b"
    assert choose(TWO_TIERS, a=READY, b=READY, home="b").target == "a"


def test_a_target_that_only_seems_ready_gets_a_deadline_if_there_is_a_tier_to_spill_to():
    seems_ready = Standing(has_queue=True, may_be_busy=True)
    assert choose(TWO_TIERS, a=seems_ready, b=READY, spill_after=5).review_at == 5
    assert choose(TWO_TIERS, a=seems_ready, b=READY, spill_after=5, home="a").review_at == 5
    assert 8 < choose(TWO_TIERS, now=8, a=seems_ready, b=READY, spill_after=5).review_at < inf
    assert choose(TWO_TIERS, a=seems_ready, b=READY).review_at == inf
    assert choose(TWO_TIERS, a=DOWN, b=seems_ready, spill_after=5).review_at == inf


def test_a_pool_that_prefers_what_is_loaded_leaves_a_target_that_must_wait_for_a_turn():
    standings = {
        "home": Standing(State.BUSY, has_queue=True, waits_for_a_turn=True),
        "serving": Standing(State.BUSY, has_queue=True),
        "cold": Standing(has_queue=True, needs_a_load=True),
    }

    def choice_among(*names):
        tiers = [dict.fromkeys(names, 1)]
        known = {name: standings[name] for name in names}
        return Chooser(tiers, known, Dealer(), 0, 0, home="home", prefers_loaded=True).choose()

    choice = choice_among("home", "serving", "cold")
    assert choice.target == "serving"
    assert "would wait for another model's turn" in choice.skipped["home"].text
    assert choice_among("home", "cold").target == "home"


def test_a_batch_line_that_queues_among_equals_is_dealt_again_each_time_its_wait_doubles():
    equals = [{"a": 9, "b": 1}]
    choice = choose(equals, now=20, a=BUSY, b=BUSY, is_batch=True)
    assert (choice.target, choice.review_at) == ("a", 40)

    assert choose(equals, now=20, a=BUSY, b=BUSY).review_at == inf
    assert choose(equals, now=20, a=READY, b=BUSY, is_batch=True).review_at == inf
    assert choose(equals, now=9000, a=BUSY, b=BUSY, is_batch=True).review_at == 9300
    assert choose(TWO_TIERS, now=20, a=BUSY, b=READY, is_batch=True).review_at == inf


def test_a_batch_line_avoids_a_target_from_which_it_is_kept_out_although_its_prompt_cache_is_there():
    equals = [{"a": 9, "b": 1}]
    kept_out = Standing(State.BUSY, has_queue=True, needs_a_load=True, is_kept_out=True)
    assert choose(equals, a=BUSY, b=READY, is_batch=True, home="a").target == "a"
    assert choose(equals, a=kept_out, b=BUSY, is_batch=True, home="a").target == "b"
    assert choose(equals, a=kept_out, b=kept_out, is_batch=True).target == "a"


def test_a_batch_line_avoids_a_paused_target_although_that_looks_free_and_is_loaded():
    equals = [{"a": 9, "b": 1}]
    paused = Standing(has_queue=True, is_kept_out=True)
    unloaded = Standing(has_queue=True, needs_a_load=True)
    assert choose(equals, a=paused, b=BUSY, is_batch=True).target == "b"
    assert choose(equals, a=paused, b=unloaded, is_batch=True, prefers_loaded=True).target == "b"


def test_a_paused_target_does_not_count_as_busy_for_spilling():
    tiers = [{"a": 1, "b": 1}, {"paid": 1}]
    paused = Standing(has_queue=True, is_kept_out=True)
    resting = Standing(State.RESTING, Reason("resting", "resting"), ready_at=50)
    for other in (paused, resting, DOWN):
        choice = choose(tiers, now=20, a=paused, b=other, paid=READY, is_batch=True, spill_after=5)
        assert (choice.target, choice.review_at) == ("a", 40)


def test_a_batch_line_that_waits_only_for_a_load_stays_until_it_is_kept_out():
    equals = [{"a": 9, "b": 1}]
    free = Standing(has_queue=True, needs_a_load=True)
    first = choose(equals, now=20, a=free, b=free, is_batch=True)
    assert (first.target, first.review_at, first.awaits_only_a_load) == ("a", 40, True)

    again = choose(equals, now=40, a=BUSY, b=free, is_batch=True, awaited="a")
    assert (again.target, again.review_at, again.awaits_only_a_load) == ("a", 80, True)
    assert "waiting for a to load" in again.skipped["b"].text

    for standing in (Standing(has_queue=True, is_kept_out=True), DOWN):
        assert choose(equals, a=standing, b=BUSY, is_batch=True, awaited="a").target == "b"


def test_a_batch_line_is_not_bound_to_a_peer_that_others_may_have_filled():
    free_as_last_seen = Standing(has_queue=True, may_be_busy=True)
    choice = choose([{"a": 9, "b": 1}], a=free_as_last_seen, b=BUSY, is_batch=True)
    assert (choice.target, choice.awaits_only_a_load) == ("a", False)


def test_a_waiting_batch_line_first_names_the_target_that_it_waits_for():
    paused = Standing(reason=Reason("paused", "paused"), has_queue=True, is_kept_out=True)
    paced = Standing(State.BUSY, Reason("busy", "busy"), ready_at=50)
    choice = choose([{"a": 1, "b": 1}], a=paused, b=paced, is_batch=True)
    assert (choice.waits, list(choice.skipped)) == (True, ["b", "a"])


def test_a_batch_line_also_stays_for_its_load_on_a_host_that_has_only_just_come_back():
    equals = [{"a": 1, "b": 9}]
    back = Standing(State.SUSPECT, Reason("recovering", "recovering"), has_queue=True)
    assert choose(equals, a=back, b=back, is_batch=True).awaits_only_a_load
    assert choose(equals, a=back, b=back, is_batch=True, awaited="a").target == "a"


def test_a_batch_line_is_not_taken_back_from_a_peer_that_would_call_its_load_off():
    older = Standing(has_queue=True, needs_a_load=True, may_drop_a_load=True)
    choice = choose([{"a": 9, "b": 1}], a=older, b=BUSY, is_batch=True)
    assert (choice.target, choice.review_at) == ("a", inf)
