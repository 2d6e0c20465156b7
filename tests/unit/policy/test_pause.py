from math import inf

from hypothesis import given
from hypothesis import strategies as st

from llamasup.config.schema import Priority
from llamasup.policy.pause import LINGER, MANUAL, REQUEST, Session, must_freeze
from llamasup.policy.reason import Reason
from llamasup.policy.swap_state import Phase, Resident
from llamasup.policy.waiting import Ticket

steps = st.lists(
    st.tuples(st.sampled_from(["begin", "end", "work", "no work", "pause", "wait"]), st.floats(0, 100)), max_size=60
)
holds = st.sampled_from([None, MANUAL, REQUEST, LINGER])
tickets = st.lists(st.builds(Ticket, st.sampled_from("ab"), st.sampled_from(Priority), st.just(0)), max_size=4)


@st.composite
def residents(draw):
    resident = Resident("a", 0, 0, draw(st.sampled_from(Phase)))
    resident.leases = dict.fromkeys(draw(tickets))
    resident.retiring = draw(st.sampled_from([None, Reason("reload", "changed")]))
    return resident


def play(session, script):
    now = 0
    for step, amount in script:
        now += amount / 4
        if step == "begin":
            session.on_begin("someone", now)
        elif step == "end" and session.requests:
            session.on_end(amount, now)
        elif step == "pause":
            session.manual_until = now + amount
        elif step in ("work", "no work"):
            session.on_work(step == "work", now)
        yield now


@given(steps, st.floats(0, 200))
def test_background_work_is_held_during_every_interactive_request_whatever_its_patience(script, patience):
    session = Session(patience)
    for now in play(session, script):
        assert session.hold(now) or not session.requests
        assert bool(session.why(now)) == bool(session.hold(now))


@given(steps, st.floats(0, 200))
def test_every_hold_ends_by_its_own_alarms_at_the_time_that_it_promised(script, patience):
    session = Session(patience)
    now = max(play(session, script), default=0)
    while session.requests:
        session.on_end(30, now)
    promised = session.resumes_at(now)
    while session.hold(now):
        now = session.wake_at(now)
        assert now < inf
    assert now == promised


@given(holds, residents(), tickets)
def test_a_child_is_frozen_only_under_a_hold_and_never_while_wanted_or_unloading(hold, resident, waiting):
    is_wanted = any(ticket.interactive for ticket in (*resident.leases, *waiting))
    if not hold or is_wanted or resident.phase is Phase.UNLOADING:
        assert not must_freeze(hold, resident, waiting)


@given(residents(), tickets)
def test_background_work_alone_never_runs_beside_an_interactive_request(resident, waiting):
    is_wanted = any(ticket.interactive for ticket in (*resident.leases, *waiting))
    is_working = resident.phase is Phase.LOADING or (resident.phase is Phase.LOADED and bool(resident.leases))
    assert must_freeze(REQUEST, resident, waiting) == (is_working and not is_wanted)


def test_after_patience_background_work_gets_the_gaps_until_the_session_really_ends():
    session = Session(patience=100)
    session.on_work(True, 0)
    gaps = []
    for start in (*range(0, 200, 20), 1000):
        session.on_begin("someone", start)
        session.on_end(60, start + 5)
        gaps.append(session.hold(start + 6) is None)
    assert gaps == [False] * 5 + [True] * 5 + [False]


def test_a_client_that_sends_one_request_at_a_time_waits_out_patience_once():
    session = Session(patience=100)
    session.on_begin("someone", 0)
    session.on_end(1000, 1)
    session.on_work(True, 2)
    for now, has_work in ((110, False), (111, True)):
        session.on_work(has_work, now)
    assert (session.hold(112), session.hold(101)) == (None, LINGER)


def test_a_short_linger_does_not_cut_a_longer_one():
    session = Session(patience=inf)
    for now, linger in ((0, 60), (10, 0)):
        session.on_begin("someone", now)
        session.on_end(linger, now)
    assert (session.hold(59), session.hold(60)) == (LINGER, None)


def test_the_session_is_held_by_a_request_that_still_runs():
    session = Session(patience=600)
    session.on_begin("the long one", 0)
    session.on_begin("the short one", 1)
    session.on_end(60, 2, "the short one")
    assert "the long one" in session.why(3).text
