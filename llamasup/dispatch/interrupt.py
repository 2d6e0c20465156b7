"""Ends a block of asynchronous code from outside, with an exception of the caller's choosing."""

import asyncio
from types import TracebackType


class Interruptible:
    def __init__(self, registry: "set[Interruptible] | None" = None) -> None:
        self._registry = registry  # which holds it while its block runs
        self._scope = asyncio.timeout(None)
        self._error: Exception | None = None

    def interrupt(self, error: Exception) -> None:
        if not self._error:
            self._error = error
            self._scope.reschedule(0)

    async def __aenter__(self) -> "Interruptible":
        await self._scope.__aenter__()
        if self._registry is not None:
            self._registry.add(self)
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if self._registry is not None:
            self._registry.discard(self)
        try:
            await self._scope.__aexit__(kind, error, traceback)
        except TimeoutError as timeout:
            raise self._error or timeout from None
