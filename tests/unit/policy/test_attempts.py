"""The failover table, against any sequence of faults."""

from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from llamasup.config.schema import Priority
from llamasup.config.target import Target
from llamasup.errors import Code
from llamasup.policy.attempts import MAX_ATTEMPTS, Attempts, Fault, GiveUp, RuleOut, TryAgain, waits_for_a_host
from llamasup.policy.pools import Standing, State
from llamasup.policy.reason import Reason, Why

LOCAL = Target("gpu", "a")
CLOUD = Target("cloud", "m")
CLOUD_TOO = Target("cloud", "n")
TARGETS = (CLOUD, CLOUD_TOO, LOCAL)
ALL_READY = dict.fromkeys(TARGETS, Standing())


def run_request(priority, faults):
    """Sends a request to its first target that is not ruled out, and returns each attempt that it made."""
    attempts = Attempts(priority)
    candidates = dict(ALL_READY)
    made = []
    for fault in faults:
        if not candidates:
            break
        target = next(iter(candidates))
        made.append((target, fault))
        decision = attempts.on_failure(target, fault, candidates)
        if decision == GiveUp():
            break
        for ruled_out in decision.targets if isinstance(decision, RuleOut) else ():
            del candidates[ruled_out]
    return made


@given(st.sampled_from(Priority), st.lists(st.sampled_from(Fault), min_size=12, max_size=12))
def test_attempts_are_bounded_and_a_target_that_answered_badly_is_not_asked_again(priority, faults):
    made = run_request(priority, faults)

    counted = [fault for _, fault in made if priority is Priority.INTERACTIVE or fault is not Fault.HOST_DOWN]
    assert len(counted) - sum(map(counted.count, (Fault.UNSUITED, Fault.LENT, Fault.RELOADED))) <= MAX_ATTEMPTS
    for index, (target, fault) in enumerate(made):
        if fault in (Fault.BAD_ANSWER, Fault.DEAD_AIR, Fault.UNAVAILABLE):
            assert target not in [later for later, _ in made[index + 1 :]]
    assert all(count <= 2 for (_, fault), count in Counter(made).items() if fault is Fault.CRASHED)


@given(st.lists(st.sampled_from(Fault), min_size=MAX_ATTEMPTS, max_size=MAX_ATTEMPTS))
def test_no_request_gives_up_while_it_has_attempts_and_targets_left(faults):
    assert len(run_request(Priority.INTERACTIVE, faults)) == MAX_ATTEMPTS


@given(st.sampled_from(Priority), st.sampled_from(Fault))
def test_nothing_is_tried_again_once_the_client_has_a_part_of_the_answer(priority, fault):
    assert Attempts(priority).on_failure(LOCAL, fault, ALL_READY, has_emitted=True) == GiveUp()


def test_a_crash_earns_one_more_try():
    made = run_request(Priority.INTERACTIVE, [Fault.CRASHED] * 3)
    assert [target for target, _ in made] == [CLOUD, CLOUD, CLOUD_TOO]


def test_the_last_attempt_goes_to_another_server_and_not_to_a_third_key():
    made = run_request(Priority.INTERACTIVE, [Fault.KEY_REFUSED] * 3)
    assert [target for target, _ in made] == [CLOUD, CLOUD, LOCAL]


@pytest.mark.parametrize("other", [Standing(State.DOWN), Standing(is_standby=True)])
def test_a_third_key_is_tried_if_no_other_server_could_serve(other):
    attempts = Attempts(Priority.INTERACTIVE)
    candidates = {CLOUD: Standing(), LOCAL: other}
    decisions = [attempts.on_failure(CLOUD, Fault.KEY_REFUSED, candidates) for _ in range(3)]
    assert decisions == [TryAgain(), TryAgain(), GiveUp()]


def test_background_work_outwaits_a_host_unless_it_may_be_the_cause():
    assert len(run_request(Priority.BACKGROUND, [Fault.HOST_DOWN] * 50)) == 50
    down = [Reason(Why.HOST_DOWN, "beast is down")]
    assert waits_for_a_host(Priority.BACKGROUND, down, [])
    assert not waits_for_a_host(Priority.INTERACTIVE, down, [])
    assert not waits_for_a_host(Priority.BACKGROUND, down, [Reason(Code.UPSTREAM_FAILED, "it crashed")])
    for is_batch in (False, True):
        assert waits_for_a_host(Priority.BACKGROUND, down, [Reason(Why.NO_ROUTE, "404")], is_batch=is_batch)


def test_a_batch_line_goes_back_to_its_batch_to_try_a_standby_that_failed_to_load():
    down = [Reason(Why.HOST_DOWN, "beast is down")]
    failed = [Reason(Code.LOAD_FAILED, "its file is damaged")]
    assert waits_for_a_host(Priority.BACKGROUND, down, failed)
    assert not waits_for_a_host(Priority.BACKGROUND, down, failed, is_batch=True)
