"""Choosing a quant, sharing out GPU time, and the hours of batches."""

import time
from datetime import UTC, datetime
from unittest.mock import Mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from llamasup.config.units import parse_hours
from llamasup.fleet import batch_hours
from llamasup.history.history import History
from llamasup.policy.choosing import choose_quant
from llamasup.policy.time_share import TimeShare

BITS = [2, 3, 4, 5, 6, 8, 16]
BERLIN = "CET-1CEST,M3.5.0,M10.5.0/3"


def fits_into(gigabytes):
    """A model of 8 billion weights, whose cache takes a gigabyte for each 8,192 tokens."""
    return lambda position, context: BITS[position] + context / 8192 <= gigabytes


@pytest.mark.parametrize(
    ("device", "gigabytes", "bits", "context"),
    [("gpu", 99, 8, 65536), ("cpu", 99, 5, 65536), ("gpu", 10, 6, 32768), ("gpu", 5, 4, 8192), ("gpu", 4, 2, 16384)],
)
def test_context_gives_way_before_quality_does(device, gigabytes, bits, context):
    assert choose_quant(BITS, device, 131072, fits_into(gigabytes)) == (BITS.index(bits), context)


@given(st.floats(0, 30), st.sampled_from([512, 8192, 40960]), st.sampled_from(["gpu", "cpu"]))
def test_what_is_chosen_fits_and_something_is_chosen_if_anything_does(gigabytes, trained, device):
    fits = fits_into(gigabytes)
    chosen = choose_quant(BITS, device, trained, fits)
    assert bool(chosen) == fits(0, min(trained, 4096))
    assert not chosen or (fits(*chosen) and chosen.context <= trained)


@given(st.lists(st.tuples(st.integers(0, 50), st.integers(1, 20)), max_size=20))
def test_the_shares_of_a_device_add_up_to_the_time_that_it_worked(requests):
    share = TimeShare()
    marks = {}
    total = 0
    moments = [(at, number) for number, (start, length) in enumerate(requests) for at in (start, start + length)]
    for at, number in sorted(moments):
        if number in marks:
            total += share.on_end(marks[number], at)
        else:
            marks[number] = share.on_begin(at)
    assert total == pytest.approx(len({at for start, length in requests for at in range(start, start + length)}))


@pytest.mark.parametrize(
    ("day", "hours", "open_minutes"),
    [
        ("2026-01-10", "23:00-06:00", 7 * 60),
        ("2026-03-28", "23:00-06:00", 6 * 60),  # the clocks go forward
        ("2026-10-24", "23:00-06:00", 8 * 60),  # and back
        ("2026-03-28", "02:30-04:00", 60),  # it starts at a time that this night does not have
    ],
)
def test_batch_hours_follow_the_local_clock(monkeypatch, day, hours, open_minutes):
    noon = datetime.fromisoformat(f"{day}T12:00").replace(tzinfo=UTC).timestamp()
    seen = []
    with monkeypatch.context() as patch:
        patch.setenv("TZ", BERLIN)
        patch.setattr(batch_hours, "Alarm", Mock())
        keeper = batch_hours.BatchHours(Mock(), History())
        for minute in range(24 * 60):
            patch.setattr(time, "time", lambda minute=minute: noon + 60 * minute)
            keeper.adopt(parse_hours(hours))
            seen.append(keeper.why_closed)
    time.tzset()
    assert seen.count(None) == open_minutes
