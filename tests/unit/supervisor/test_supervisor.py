"""Every action of the scheduler gets its answering event, whatever its task raises."""

import asyncio
import time
from contextlib import suppress

import pytest

from llamasup.config.schema import Priority
from llamasup.errors import Refusal
from tests.rig.engine import supervised

CALLS = ["look_at_files", "estimate", "start", "wait_until_spawned", "wait_until_loaded", "watch", "stop"]


@pytest.mark.parametrize("error", [KeyError("a bug"), OSError(24, "Too many open files")], ids=repr)
@pytest.mark.parametrize("call", CALLS)
def test_a_server_goes_on_serving_after_any_call_to_its_engine_has_raised(tmp_path, call, error):
    async def main():
        async with supervised(tmp_path, "a", "b") as rig:
            first = await rig.ask("a")
            rig.engine.faults.at = call
            rig.engine.faults.error = error
            with suppress(Refusal):
                await rig.ask("b")

            second = await rig.ask("b")
            third = await rig.ask("a")

            assert rig.engine.faults.at is None
            assert (second.spec.name, third.spec.name) == ("b", "a")
            assert first.has_ended
            assert [instance for instance in rig.engine.instances if not instance.has_ended] == [third]

    asyncio.run(main())


def test_a_waiter_that_is_cancelled_leaves_nothing_behind(tmp_path):
    async def main():
        async with supervised(tmp_path, "a") as rig:
            for turns_of_the_loop in range(12):
                waiter = asyncio.create_task(rig.ask("a"))
                for _ in range(turns_of_the_loop):
                    await asyncio.sleep(0)
                waiter.cancel()
                await asyncio.wait([waiter])
                assert not rig.supervisor.is_busy("a", Priority.INTERACTIVE, time.monotonic())
            instance = await rig.ask("a")
            assert instance.in_flight == 0

    asyncio.run(main())
