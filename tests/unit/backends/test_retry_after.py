"""The dates in a provider's Retry-After header."""

import time

import pytest

from llamasup.backends.url import _seconds_in


@pytest.fixture
def _east_of_greenwich():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TZ", "EAST-5")
        time.tzset()
        yield
    time.tzset()


@pytest.mark.usefixtures("_east_of_greenwich")
@pytest.mark.parametrize("form", ["%a, %d %b %Y %H:%M:%S GMT", "%a, %d %b %Y %H:%M:%S -0000", "%a %b %d %H:%M:%S %Y"])
def test_a_date_is_in_utc_wherever_the_host_is(form):
    in_ten_minutes = time.strftime(form, time.gmtime(time.time() + 600))
    assert _seconds_in(in_ten_minutes) == pytest.approx(600, abs=60)


@pytest.mark.parametrize("text", ["soon", "inf", f"Sun, 06 Nov {10**20} 08:49:37 GMT"])
def test_nonsense_is_passed_over(text):
    assert _seconds_in(text) is None
