"""What a new try takes over from one that gave up during its model's load."""

import pytest

from llamasup.config.schema import Priority
from llamasup.policy.retries import Departure, Retries
from llamasup.policy.waiting import Ticket


def ticket_at(moment):
    return Ticket("a", Priority.INTERACTIVE, moment, client="one")


def wait_kept_after_missing_a_load(retries, arrived):
    """Has a request wait 25 s for its load and 5 s in it. Returns the seconds of that which its next try keeps."""
    left_at = arrived + 30
    departure = Departure(left_at, arrived, arrived, was_in_a_loop=False, was_passed=False, is_for_its_pool=False)
    retries.on_left(ticket_at(arrived), departure, load_began=arrived + 25)
    return left_at - retries.take(ticket_at(left_at)).waits_since


@pytest.mark.parametrize(("was_served_between", "seconds_kept"), [(False, 5), (True, 30)])
def test_a_second_missed_load_uses_up_the_wait_unless_the_client_was_served_between(was_served_between, seconds_kept):
    retries = Retries()
    assert wait_kept_after_missing_a_load(retries, arrived=0) == 30
    if was_served_between:
        assert retries.take(ticket_at(100)) is None
    assert wait_kept_after_missing_a_load(retries, arrived=100) == seconds_kept
