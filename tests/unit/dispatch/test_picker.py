"""How requests wait for a pool's only target, here a `url` server that takes one call at a time."""

import asyncio
from contextlib import asynccontextmanager
from types import SimpleNamespace

import pytest

from llamasup.config.endpoints import CHAT
from llamasup.config.loader import load_settings
from llamasup.config.schema import Priority
from llamasup.dispatch.dispatcher import Dispatcher
from llamasup.dispatch.routing import find_route
from llamasup.errors import Code, Refusal
from llamasup.fleet.fleet import Fleet
from llamasup.fleet.plan import read_plan
from llamasup.fleet.reload import Reloader
from llamasup.history.trace import Trace
from llamasup.policy.pools import Standing, State
from llamasup.policy.reason import Reason, Why
from llamasup.protocol.body import read_json
from llamasup.protocol.call import Call

CONFIG = """
state_dir: state
limits: {queue: 10}
servers:
  up: {url: "http://127.0.0.1:1/v1", private: true}
pools:
  m: {use: [up/real]}
"""


async def settle():
    """Lets every task run until it waits for something to change."""
    for _ in range(50):
        await asyncio.sleep(0)


@asynccontextmanager
async def busy_pool(folder):
    """Yields a rig whose `ask` starts a request, and whose `free_a_place` lets one of them have the target."""
    (folder / "llamasup.yaml").write_text(CONFIG)
    settings = load_settings(folder / "llamasup.yaml")
    fleet = Fleet(settings)
    await Reloader(fleet).apply(read_plan(settings), on_commit=lambda settings: None)
    picker = Dispatcher(fleet).picker
    rig = SimpleNamespace(is_free=False, served=[])

    def standing(target, priority, now, client):
        return Standing(State.READY) if rig.is_free else Standing(State.BUSY, Reason(Why.BUSY, "it is full"))

    async def pick(name, priority):
        call = Call(CHAT, read_json(b'{"model":"m"}', 128))
        await picker.pick(find_route(fleet, call), call, Trace(priority=priority), {})
        rig.is_free = False
        rig.served.append(name)

    async def ask(name, priority=Priority.INTERACTIVE):
        task = asyncio.create_task(pick(name, priority))
        await settle()
        return task

    async def free_a_place():
        rig.is_free = True
        fleet.changes.notify()
        await settle()

    fleet.backends["up"].standing = standing
    rig.ask = ask
    rig.free_a_place = free_a_place
    try:
        yield rig
    finally:
        await fleet.stop()


def test_interactive_requests_go_first_and_each_kind_in_order_of_arrival(tmp_path):
    async def main():
        async with busy_pool(tmp_path) as rig:
            await rig.ask("night 1", Priority.BACKGROUND)
            await rig.ask("day 1")
            await rig.ask("night 2", Priority.BACKGROUND)
            await rig.ask("day 2")
            for _ in range(4):
                await rig.free_a_place()
            return rig.served

    assert asyncio.run(main()) == ["day 1", "day 2", "night 1", "night 2"]


def test_a_newcomer_does_not_take_the_place_that_a_waiter_is_about_to_get(tmp_path):
    async def main():
        async with busy_pool(tmp_path) as rig:
            await rig.ask("waiter")
            rig.is_free = True
            await rig.ask("newcomer")
            await rig.free_a_place()
            return rig.served

    assert asyncio.run(main()) == ["waiter"]


def test_a_full_queue_refuses_at_once_and_has_room_again_when_the_first_waiter_leaves(tmp_path):
    async def main():
        async with busy_pool(tmp_path) as rig:
            first, *_ = [await rig.ask(number) for number in range(10)]
            with pytest.raises(Refusal) as refusal:
                await (await rig.ask("too many"))
            assert refusal.value.code is Code.QUEUE_FULL
            first.cancel()
            assert not (await rig.ask("in its place")).done()
            await rig.free_a_place()
            return rig.served

    assert asyncio.run(main()) == [1]
