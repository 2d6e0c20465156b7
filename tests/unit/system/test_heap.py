"""When the daemon gives memory back. How much comes back is measured by `bench/run soak` and `bench/run bodies`."""

import asyncio
import gc
import time
import weakref
from types import SimpleNamespace

import pytest
import uvloop

from llamasup.config.units import MIB
from llamasup.protocol.body import LARGE_BYTES
from llamasup.system import heap


@pytest.fixture
def trims(monkeypatch):
    """Gets an item for each call of malloc_trim, and keeps the tests' own allocator as it is."""
    calls = asyncio.Queue()
    libc = SimpleNamespace(malloc_trim=calls.put_nowait, mallopt=lambda *_: None)
    monkeypatch.setattr(heap, "ctypes", SimpleNamespace(CDLL=lambda _: libc))
    monkeypatch.setattr(heap, "DELAY_SECONDS", 0.05)
    gc.disable()
    yield calls
    gc.enable()


class Garbage:
    def __init__(self):
        self.cycle = self


@pytest.mark.parametrize(
    ("bodies", "is_collected"),
    [([0], False), ([MIB // 4] * 200, False), ([MIB], True), ([40 * MIB, 0], True)],
)
def test_every_request_leads_to_a_trim_and_only_large_bodies_to_a_collection(trims, bodies, is_collected):
    async def run():
        memory = heap.Heap(LARGE_BYTES)
        garbage = weakref.ref(Garbage())
        for size in bodies:
            memory.on_released(size, time.monotonic())
        await asyncio.wait_for(trims.get(), 30)
        assert (garbage() is None) == is_collected

    uvloop.run(run())


def test_a_body_that_was_still_held_at_the_first_collection_goes_with_the_second(trims):
    async def run():
        held = Garbage()
        garbage = weakref.ref(held)
        heap.Heap(LARGE_BYTES).on_released(40 * MIB, time.monotonic())
        await asyncio.wait_for(trims.get(), 30)
        del held
        await asyncio.wait_for(trims.get(), 30)
        assert garbage() is None

    uvloop.run(run())


@pytest.mark.parametrize("first_body", [0, 40 * MIB])
def test_steady_traffic_does_not_put_the_trims_off(trims, first_body):
    async def run():
        memory = heap.Heap(LARGE_BYTES)
        memory.on_released(first_body, time.monotonic())
        deadline = time.monotonic() + 30
        while trims.qsize() < 3:
            assert time.monotonic() < deadline
            memory.on_released(100, time.monotonic())
            await asyncio.sleep(0)

    uvloop.run(run())
