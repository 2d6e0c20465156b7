"""Checks the files of unavailable models when requests ask for them, without waiting long for a stalled disk."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Collection
from typing import NamedTuple

from llamasup.system.tasks import Tasks

WAIT_SECONDS = 1
MOST_AT_ONCE = 4  # each check holds a thread for as long as its disk does not answer


class _Check(NamedTuple):
    task: asyncio.Task[None]
    deadline: float  # after this time, no request waits for it


class FileChecks:
    """Runs at most one check for each model of a server. All requests for the model share it, and none cancels it."""

    def __init__(self, look_at_files: Callable[[Collection[str]], Awaitable[None]], tasks: Tasks) -> None:
        self._look_at_files = look_at_files
        self._tasks = tasks
        self._open: dict[str, _Check] = {}  # by model
        self._turns = asyncio.Semaphore(MOST_AT_ONCE)

    async def check(self, name: str) -> None:
        """Starts a check of the model's files unless one is open, and waits until it ends or is `WAIT_SECONDS` old."""
        now = time.monotonic()
        if name not in self._open:
            self._open[name] = _Check(self._tasks.start(self._run(name)), now + WAIT_SECONDS)
        task, deadline = self._open[name]
        if now < deadline:
            await asyncio.wait([task], timeout=deadline - now)

    async def _run(self, name: str) -> None:
        try:
            async with self._turns:
                await self._look_at_files([name])
        finally:
            del self._open[name]
