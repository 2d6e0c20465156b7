"""Ends a block of asynchronous code from outside, with an exception of the caller's choosing."""

import asyncio
from types import TracebackType
from typing import Self


class Interruptible:
    """Marks a `with` block that other code can end with an exception.

    It cancels its task as asyncio.timeout does, but costs far less for the many blocks that are never interrupted.
    """

    def __init__(self, registry: "set[Interruptible] | None" = None) -> None:
        self._registry = registry  # this object is in that set while its block runs
        self._error: Exception | None = None
        self._pending: asyncio.Handle | None = None
        self._has_cancelled = False
        self._has_ended = False

    def interrupt(self, error: Exception) -> None:
        """Cancels the block at its current `await`, and makes the `with` statement raise `error`.

        Only the first call has an effect, and a call after the block has ended has none.
        """
        if not self._error and not self._has_ended:
            # The cancel runs from an event loop callback, when the task is sure to be suspended inside the block.
            self._error = error
            self._pending = asyncio.get_running_loop().call_soon(self._cancel)

    def _cancel(self) -> None:
        self._has_cancelled = self._task.cancel()

    def __enter__(self) -> Self:
        task = asyncio.current_task()
        assert task
        self._task = task
        self._cancels_before = task.cancelling()
        if self._registry is not None:
            self._registry.add(self)
        return self

    def __exit__(self, kind: type[BaseException] | None, error: object, traceback: TracebackType | None) -> None:
        self._has_ended = True
        if self._registry is not None:
            self._registry.discard(self)
        if self._pending:
            self._pending.cancel()
        is_only_ours = self._has_cancelled and self._task.uncancel() <= self._cancels_before
        if is_only_ours and self._error and kind is asyncio.CancelledError:
            raise self._error from None
