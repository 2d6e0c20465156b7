"""The timers that requests share."""

import asyncio
from functools import partial

import pytest
import uvloop

from llamasup.system.timers import Deadline, Timers


def test_each_timer_rings_once_never_early_and_not_after_it_was_cancelled():
    async def run():
        loop = asyncio.get_running_loop()
        timers = Timers()
        rung = asyncio.Queue()

        def ring(number, due):
            rung.put_nowait((number, loop.time() >= due))

        for number in range(30):
            seconds = (0.005, 0.02)[number % 2]
            timers.start(seconds, callback := partial(ring, number, loop.time() + seconds))
            if number % 3 == 0:
                timers.cancel(seconds, callback)
            await asyncio.sleep(0.002 * (number % 4))
        timers.start(0.05, partial(rung.put_nowait, None))
        seen = []
        while entry := await rung.get():
            seen.append(entry)
        return seen

    assert sorted(uvloop.run(run())) == [(number, True) for number in range(30) if number % 3]


def test_a_deadline_ends_its_own_block_and_only_as_last_allowed():
    async def run():
        timers = Timers()
        with Deadline(timers) as left:
            left.allow(0.01)
        with Deadline(timers) as lifted:
            lifted.allow(0.01)
            lifted.allow(None)
            with pytest.raises(TimeoutError), Deadline(timers) as missed:
                missed.allow(0.02)
                await asyncio.Event().wait()
            await asyncio.sleep(0)
        return asyncio.current_task().cancelling()

    assert uvloop.run(run()) == 0
