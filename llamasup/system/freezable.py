"""Freezes and thaws a model's process, and keeps a clock that stands still meanwhile."""

import asyncio
import signal
import time
from collections.abc import Coroutine
from typing import Any

from llamasup.policy.stopwatch import Stopwatch
from llamasup.system.processes import Process

_FREEZE_SECONDS = 1


class Freezable:
    def __init__(self) -> None:
        self.process: Process | None = None
        self.frozen = Stopwatch()

    @property
    def pid(self) -> int | None:
        return self.process.pid if self.process else None

    @property
    def is_frozen(self) -> bool:
        return self.frozen.is_running

    def freeze(self) -> None:
        if self.process and not self.frozen.is_running:
            self._send(signal.SIGSTOP)
            self.frozen.set(True, time.monotonic())

    def thaw(self) -> None:
        if self.process and self.frozen.is_running:
            self._send(signal.SIGCONT)
            self.frozen.set(False, time.monotonic())

    async def wait_until_frozen(self) -> None:
        """Waits until the process has really stopped, but no longer than until a second after the call to `freeze`.

        SIGSTOP takes effect only when the kernel next schedules the process, and a disk read can delay that.
        """
        while self.process and 0 < self.frozen.lap(time.monotonic()) < _FREEZE_SECONDS:
            if self.process.is_stopped() or await self.process.exits_within(0.001):
                return

    async def within(self, seconds: float, work: Coroutine[Any, Any, None]) -> bool:
        """Runs `work`, and tells whether it ended within `seconds`.

        If the time runs out, `work` is cancelled. Time during which the process is frozen does not count. If `work`
        raises an exception, it counts as having ended, and the exception is not raised here.
        """
        task = asyncio.create_task(work)
        deadline = self._clock() + seconds
        try:
            while not task.done() and (left := deadline - self._clock()) > 0:
                await asyncio.wait([task], timeout=max(left, _FREEZE_SECONDS) if self.frozen.is_running else left)
            return task.done()
        finally:
            task.cancel()

    def _send(self, number: signal.Signals) -> None:
        assert self.process
        self.process.send(number)

    def _clock(self) -> float:
        """Returns a monotonic time that stands still while the process is frozen."""
        now = time.monotonic()
        return now - self.frozen.total(now)
