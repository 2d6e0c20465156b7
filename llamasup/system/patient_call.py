"""Waits for a slow process's answer in short steps, so that the caller can watch the process in between."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any, Generic, TypeVar

_Answer = TypeVar("_Answer")


class PatientCall(Generic[_Answer]):
    """Keeps one call open until it is answered, however often the caller gives up waiting for it."""

    def __init__(self, call: Callable[[], Coroutine[Any, Any, _Answer]]) -> None:
        self._call = call
        self._open: asyncio.Task[_Answer] | None = None

    async def answer_within(self, seconds: float) -> _Answer | None:
        """Makes the call unless it is open already, and returns its answer, or None if none comes within `seconds`."""
        call = self._open or asyncio.create_task(self._call())
        self._open = call
        await asyncio.wait([call], timeout=seconds)
        if not call.done():
            return None
        self._open = None
        return call.result()

    def close(self) -> None:
        """Gives up the open call, if there is one."""
        if self._open:
            self._open.cancel()
        self._open = None
