"""Breakers, hosts, keys and wedged children."""

from itertools import pairwise

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from llamasup.config.schema import UrlServer
from llamasup.policy.breaker import Breaker
from llamasup.policy.hosts import Health, HostHealth
from llamasup.policy.liveness import Sign, StallMeter
from llamasup.policy.pacer import Key, Pacer

LONGEST = 120


@given(st.lists(st.tuples(st.sampled_from(["failure", "answer", "probe"]), st.floats(0, 50))), st.booleans())
@example([("failure", 1)] * 3 + [("probe", 200)] * 5, True)  # the breaker opens
def test_no_history_keeps_a_healthy_target_locked_out(history, has_stragglers):
    breaker = Breaker((15, LONGEST))
    now = 0
    for event, seconds in history:
        now += seconds
        if event == "failure":
            breaker.on_failure("500", now)
        elif event == "answer":
            breaker.on_answer()
        elif now >= breaker.probe_at:
            breaker.on_probe("still 500", now)
    healed = now
    while breaker.is_open:
        now += 1
        if has_stragglers:
            breaker.on_failure("a call from before", now)
        if now >= breaker.probe_at:
            breaker.on_probe(None, now)
        assert now <= healed + LONGEST + 1


def test_a_breaker_backs_off_within_its_limits():
    breaker = Breaker((15, LONGEST))
    waits = []
    now = 0
    for _ in range(3):
        breaker.on_failure("500", now)
    for _ in range(6):
        waits.append(breaker.probe_at - now)
        breaker.on_probe("500", now := breaker.probe_at)
    assert waits == [15, 30, 60, 120, 120, 120]


@given(st.lists(st.sampled_from(["beat", "beat", "beat", "missed", "refused"]), max_size=80))
@example(["missed"] * 3 + ["beat"] * 3 + ["missed"] + ["beat"] * 6)  # down by missed beats alone
def test_a_host_comes_back_only_after_it_has_stayed_well(beats):
    host = HostHealth("beast", recover_after=5)
    for now, beat in enumerate(beats):
        before = host.state
        if beat == "beat":
            host.on_beat(now)
        elif beat == "missed":
            host.on_missed_beat()
        else:
            host.on_unreachable("refused")
        recent = beats[: now + 1]
        if before is not Health.UP:
            assert (host.state is Health.UP) == (recent[-6:] == ["beat"] * 6)
        else:
            assert (host.state is Health.DOWN) == (beat == "refused" or recent[-3:] == ["missed"] * 3)


def pacer(keys, **settings):
    return Pacer(UrlServer(url="http://127.0.0.1/v1", **settings), [Key(n) for n in range(keys)])


def run_flat_out(pacer, latency, seconds):
    """The start times of each key's calls, when requests never run out."""
    now = 0
    ends = []
    starts = {key: [] for key in pacer.keys}
    while now < seconds:
        while ends and ends[0][0] <= now:
            pacer.on_done(ends.pop(0)[1], was_limited=False)
        while pacer.ready_at() <= now:
            key = pacer.take(now)
            assert key.in_flight <= pacer.server.per_key.parallel
            starts[key].append(now)
            ends.append((now + latency, key))
        now = min([pacer.ready_at(), *(end for end, _ in ends[:1])])
    return starts


@given(st.integers(1, 14), st.integers(1, 3), st.integers(1, 20), st.integers(1, 90))
def test_keys_keep_their_limits_and_reach_the_ceiling_that_is_reported(keys, parallel, interval, latency):
    paced = pacer(keys, per_key={"parallel": parallel, "interval": f"{interval}s"})
    starts = run_flat_out(paced, latency, seconds=3000)
    assert all(later - earlier >= interval for times in starts.values() for earlier, later in pairwise(times))
    assert sum(map(len, starts.values())) / 50 == pytest.approx(paced.ceiling(latency).per_minute, rel=0.05)


def test_a_429_rests_one_key_only():
    paced = pacer(2)
    limited = paced.take(0)
    paced.on_limited(limited, 30, now=0)
    paced.on_done(limited, was_limited=True)
    assert limited not in {paced.take(now) for now in range(1, 30)}
    assert paced.take(30) is limited


def test_only_a_call_that_began_after_the_last_429_doubles_the_rest():
    paced = pacer(1, backoff=["15s", "120s"])
    (key,) = paced.keys
    rests = []
    for started, retry_after, now in [(0, None, 1), (0, None, 1), (0, 40, 1), (41, None, 42)]:
        paced.on_limited(key, retry_after, now, started=started)
        rests.append(key.rests_until - now)
    assert rests == [15, 15, 40, 30]


def test_a_retry_waits_for_the_busy_key_that_has_credit():
    paced = pacer(4, per_key={"parallel": 1}, backoff=["15s", "120s"])
    good, *broke = paced.keys
    for key in broke:
        paced.on_limited(key, None, now=0, has_no_credit=True)
    assert paced.take(1) is good
    tried_again = paced.take(100)
    paced.on_limited(tried_again, None, now=101, has_no_credit=True, started=100)
    paced.on_done(tried_again, was_limited=True, started=100)
    assert paced.ready_at() == 101 + 15
    paced.on_done(good, was_limited=False, started=1)
    assert paced.take(102, retried_model="m") is good


def seconds_until_wedged(sign, limit=10_000):
    meter = StallMeter(stall_timeout=120)
    return next((now for now in range(0, limit, 5) if meter.on_sign(sign, now)), None)


def test_slow_is_not_dead():
    assert seconds_until_wedged(Sign.STOPPED) <= 10
    assert seconds_until_wedged(Sign.STILL) == pytest.approx(120, abs=5)
    assert seconds_until_wedged(Sign.WORKING) == pytest.approx(1800, abs=5)
    assert seconds_until_wedged(Sign.ALIVE) is None


def test_a_suspend_of_the_machine_does_not_count_as_a_stall():
    meter = StallMeter(stall_timeout=120)
    assert not any(meter.on_sign(Sign.STILL, now) for now in (0, 8 * 3600))


def test_a_slow_answer_from_before_the_trouble_does_not_close_a_breaker():
    breaker = Breaker((15, 120))
    for now in (20, 21, 22):
        breaker.on_failure("dead air", now)
    breaker.on_answer(asked_at=0)
    assert breaker.is_open
    breaker.on_answer(asked_at=23)
    assert not breaker.is_open
