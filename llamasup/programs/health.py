"""Asks a program whether it is healthy, however slowly it answers."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any


class HealthCheck:
    """Keeps one request for a program's health open, while the caller goes on watching the program.

    A request that runs out of time is given up, since a program that is starting may never answer it. The next request
    gets twice as long, so a program that is only slow is heard in the end.
    """

    def __init__(self, ask: Callable[[], Coroutine[Any, Any, int | None]], first_limit_seconds: float) -> None:
        self._ask = ask
        self._limit_seconds = first_limit_seconds
        self._open: asyncio.Task[int | None] | None = None

    async def status_within(self, seconds: float) -> int | None:
        """Sends a request unless one is open, and returns its status, or None if none comes within `seconds`."""
        request = self._open or asyncio.create_task(self._ask_in_time())
        self._open = request
        await asyncio.wait([request], timeout=seconds)
        if not request.done():
            return None
        self._open = None
        return request.result()

    def close(self) -> None:
        """Gives up the open request, if there is one."""
        if self._open:
            self._open.cancel()
        self._open = None

    async def _ask_in_time(self) -> int | None:
        try:
            async with asyncio.timeout(self._limit_seconds):
                return await self._ask()
        except TimeoutError:
            self._limit_seconds *= 2
            return None
