"""Ends a block of asynchronous code from outside, with an exception of the caller's choosing."""

import asyncio
from types import TracebackType
from typing import Self


class Interruptible:
    """Cancels its task as asyncio.timeout does, at a fraction of the cost for the many never interrupted."""

    def __init__(self, registry: "set[Interruptible] | None" = None) -> None:
        self._registry = registry  # which holds it while its block runs
        self._error: Exception | None = None
        self._pending: asyncio.Handle | None = None
        self._has_cancelled = False

    def interrupt(self, error: Exception) -> None:
        if not self._error:  # from the loop, when the task is sure to be waiting inside the block
            self._error, self._pending = error, asyncio.get_running_loop().call_soon(self._cancel)

    def _cancel(self) -> None:
        self._has_cancelled = self._task.cancel()

    def __enter__(self) -> Self:
        task = asyncio.current_task()
        assert task
        self._task, self._cancels_before = task, task.cancelling()
        if self._registry is not None:
            self._registry.add(self)
        return self

    def __exit__(self, kind: type[BaseException] | None, error: object, traceback: TracebackType | None) -> None:
        if self._registry is not None:
            self._registry.discard(self)
        if self._pending:
            self._pending.cancel()
        is_only_ours = self._has_cancelled and self._task.uncancel() <= self._cancels_before
        if is_only_ours and self._error and kind is asyncio.CancelledError:
            raise self._error from None
