"""Which request counts as the next try of one that was cancelled."""

import pytest

from llamasup.policy.dropped import NEXT_TRY_SECONDS, DroppedRequests

TEMPLATE = b"Sort it into a category. " * 1000
CANCELLED = b"Ticket 1001. " + TEMPLATE


@pytest.fixture
def dropped():
    requests = DroppedRequests()
    requests.on_dropped("agent", CANCELLED, 0)
    return requests


def test_only_the_first_repeat_is_the_next_try(dropped):
    assert [dropped.take_next_try("agent", CANCELLED, moment) for moment in (1, 2)] == [True, False]


@pytest.mark.parametrize(
    ("client", "body", "moment"),
    [("another", CANCELLED, 1), ("agent", b"Ticket 2002. " + TEMPLATE, 1), ("agent", CANCELLED, NEXT_TRY_SECONDS + 1)],
    ids=["another client", "another body", "too late"],
)
def test_other_requests_are_not(dropped, client, body, moment):
    assert not dropped.take_next_try(client, body, moment)
