"""A child that reads a prompt for many minutes, which no model here is slow enough to do."""

import asyncio

import pytest

from llamasup.llama.child import Child
from llamasup.policy import liveness
from llamasup.system.freezable import Freezable
from llamasup.system.processes import Effort

STALL_TIMEOUT = 0.004  # so that a look takes a millisecond
LOOKS = 40


class ReadingChild(Child):
    """Answers calls only at the end of a batch, which always falls between two looks. It is its own process."""

    def __init__(self, looks_for_a_batch):
        Freezable.__init__(self)
        self.process = self
        self.in_flight = 1
        self.has_spoken = False
        self._looks_for_a_batch = looks_for_a_batch
        self._looks = 0
        self._batch_ends = asyncio.Event()

    async def get(self, path, seconds=2):
        try:
            return await asyncio.wait_for(self._batch_ends.wait(), seconds)
        except TimeoutError:
            return None

    async def exits_within(self, seconds):
        self._looks += 1
        if self._looks % self._looks_for_a_batch == 0:
            self._batch_ends.set()
            self._batch_ends = asyncio.Event()
        return self._looks > LOOKS

    async def cause_of_death(self):
        return "it has read its prompt"

    def effort(self):
        return Effort()

    def is_stopped(self):
        return False

    def _clock(self):
        return self._looks * STALL_TIMEOUT / 4


@pytest.mark.parametrize(("looks_for_a_batch", "is_wedged"), [(2, False), (3, False), (10, True)])
def test_a_child_is_wedged_only_if_one_batch_takes_longer_than_stall_timeout(monkeypatch, looks_for_a_batch, is_wedged):
    monkeypatch.setattr(liveness, "SHORTEST_PERIOD", 0)
    why = asyncio.run(ReadingChild(looks_for_a_batch).watch(STALL_TIMEOUT))
    assert ("made no progress" in why) == is_wedged
