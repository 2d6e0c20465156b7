"""Every action of the scheduler gets its answering event, whatever its task raises."""

import asyncio
import multiprocessing
import os
import time
from contextlib import suppress

import pytest

from llamasup.config.endpoints import CHAT
from llamasup.config.schema import Priority
from llamasup.errors import Refusal
from llamasup.history.trace import Trace
from llamasup.policy.swaps import Scheduler
from llamasup.policy.waiting import Ticket
from llamasup.protocol.body import Body
from llamasup.protocol.call import Call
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


def test_a_bug_in_a_listener_of_the_history_stops_no_swap(tmp_path):
    async def main():
        async with supervised(tmp_path, "a", "b") as rig:
            rig.history.event_listeners.append(lambda event: 1 / 0)
            return [(await rig.ask(name)).spec.name for name in "aba"]

    assert asyncio.run(main()) == ["a", "b", "a"]


@pytest.mark.parametrize("event", ["on_request", "on_cleared", "on_loaded", "on_release", "on_unloaded"])
def test_a_bug_in_the_scheduler_ends_the_daemon_for_a_restart(tmp_path, event):
    async def main():
        async with supervised(tmp_path, "a", "b") as rig:
            await rig.ask("a")
            await rig.ask("b")

    def run_with_a_bug():
        setattr(Scheduler, event, lambda *args, **kwargs: 1 / 0)
        asyncio.run(main())

    daemon = multiprocessing.get_context("fork").Process(target=run_with_a_bug)
    daemon.start()
    daemon.join()
    assert daemon.exitcode == os.EX_SOFTWARE


def test_a_request_that_has_ended_may_still_say_that_it_stays(tmp_path, monkeypatch):
    exits = []
    monkeypatch.setattr(os, "_exit", exits.append)

    async def main():
        async with supervised(tmp_path, "a") as rig:
            ticket = Ticket("a", Priority.INTERACTIVE, time.monotonic())
            async with rig.supervisor.lease(ticket, Call(CHAT, Body(b"{}")), Trace()) as lease:
                pass
            lease.stay()

    asyncio.run(main())
    assert exits == []
