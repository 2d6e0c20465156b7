"""Limits how long a save, an erase or a restore may take, apart from its wait for the engine's other work."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from llamasup.config.units import show_duration
from llamasup.engine import Instance

_STEP_SECONDS = 0.25


class Timer:
    """Limits the time of one piece of work on a slot, such as a save.

    The work gets `seconds` of its own. But the engine acts on a slot only between two batches of tokens, and on a slow
    machine one batch of a long prompt takes minutes. So the work gets up to `spare_seconds` more, which are used only
    while `is_busy` says that the engine may be computing a batch.
    """

    def __init__(
        self,
        instance: Instance,
        seconds: float,
        spare_seconds: float,
        is_busy: Callable[[], bool],
        *,
        stops_while_frozen: bool,
    ) -> None:
        self.has_expired = False
        self.was_held_up = False  # the engine was busy at some time, so the work itself may not have been slow
        self._instance = instance
        self._seconds = seconds
        self._spare_seconds = spare_seconds
        self._is_busy = is_busy
        self._stops_while_frozen = stops_while_frozen
        self._seconds_left = seconds
        self._added_seconds = 0.0
        self._spare_seconds_used = 0.0

    def add(self, seconds: float) -> None:
        """Gives the work `seconds` more of its own time. The spare seconds do not change."""
        self._added_seconds += seconds
        self._seconds_left += seconds

    def seconds_left(self) -> float:
        """Returns how many seconds the work has left, not counting the spare seconds for a busy engine."""
        return self._seconds_left

    def why_given_up(self, doing: str) -> str:
        """Says that the work ran out of time. `doing` names the work, as in "saving"."""
        took = show_duration(self._seconds + self._added_seconds - self._seconds_left + self._spare_seconds_used)
        beside = " beside a busy slot" if self.was_held_up else ""
        return f"{doing} was given up after {took}{beside}; warm_return.timeout is {show_duration(self._seconds)}"

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Runs the block, and ends it with TimeoutError once the time is used up."""
        self.was_held_up = self._is_busy()
        async with asyncio.timeout(None) as deadline:
            counting = asyncio.create_task(self._count_down(deadline))
            try:
                yield
            finally:
                counting.cancel()

    async def _count_down(self, deadline: asyncio.Timeout) -> None:
        while self._seconds_left > 0:
            is_frozen = self._instance.is_frozen
            is_busy = self._is_busy() and not is_frozen
            self.was_held_up |= is_busy
            if is_frozen and self._stops_while_frozen:
                await asyncio.sleep(_STEP_SECONDS)
            elif is_busy and self._spare_seconds_used < self._spare_seconds:
                await asyncio.sleep(_STEP_SECONDS)
                self._spare_seconds_used += _STEP_SECONDS
            else:
                step = min(self._seconds_left, _STEP_SECONDS)
                await asyncio.sleep(step)
                self._seconds_left -= step
        self.has_expired = True
        deadline.reschedule(0)  # that time has passed, so the block ends now
