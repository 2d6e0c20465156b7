"""A pause by hand, on a machine that sleeps."""

import asyncio
import time

from llamasup.history.history import Became, History, Topic
from llamasup.supervisor import pauser

HOUR = 3600


def test_a_timed_pause_ends_when_its_time_has_passed_during_a_suspend(monkeypatch):
    async def run():
        has_changed = asyncio.Event()
        paused = pauser.Pauser(HOUR, History(), has_changed.set)
        paused.pause_until(time.time() + 8 * HOUR)
        assert paused.view().paused
        has_changed.clear()
        real_time = time.time
        monkeypatch.setattr(time, "time", lambda: real_time() + 14 * HOUR)
        await asyncio.wait_for(has_changed.wait(), 30)
        return paused.view()

    monkeypatch.setattr(pauser, "LOOK_SECONDS", 0.01)
    assert not asyncio.run(run()).paused


def test_a_stop_does_not_record_that_a_pause_by_hand_has_ended():
    async def run():
        paused = pauser.Pauser(HOUR, history, lambda: None)
        paused.pause_until(time.time() + HOUR)
        paused.lift_for_good()

    history = History()
    asyncio.run(run())
    assert [event.state for event in history.events[Topic.PAUSE]] == [Became.MANUAL, Became.RUNNING]
