"""Timers for every request, of which hardly any ring. One of the loop's own would cost a request 3% of its time."""

import asyncio
from collections import OrderedDict
from collections.abc import Callable
from types import TracebackType

from llamasup.system.interrupt import Interruptible

Callback = Callable[[], object]


class Timers:
    """Those of one length ring in the order of their starts, so each length needs only one of the loop's."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._by_length: dict[float, OrderedDict[Callback, float]] = {}

    def start(self, seconds: float, callback: Callback) -> None:
        if seconds not in self._by_length:
            self._by_length[seconds] = OrderedDict()
            self._loop.call_later(seconds, self._ring, seconds)
        self._by_length[seconds][callback] = self._loop.time() + seconds

    def cancel(self, seconds: float, callback: Callback) -> None:
        if line := self._by_length.get(seconds):
            line.pop(callback, None)

    def _ring(self, seconds: float) -> None:
        line = self._by_length[seconds]
        while line:
            callback, moment = next(iter(line.items()))
            if moment > self._loop.time():
                self._loop.call_at(moment, self._ring, seconds)
                return
            del line[callback]
            callback()
        del self._by_length[seconds]


class Deadline(Interruptible):
    """Ends its block with a TimeoutError."""

    def __init__(self, timers: Timers) -> None:
        super().__init__()
        self._timers = timers
        self._seconds: float | None = None

    def allow(self, seconds: float | None) -> None:
        """From now, in place of what was allowed before."""
        if self._seconds:
            self._timers.cancel(self._seconds, self._expire)
        self._seconds = seconds
        if seconds:
            self._timers.start(seconds, self._expire)

    def _expire(self) -> None:
        self.interrupt(TimeoutError())

    def __exit__(self, kind: type[BaseException] | None, error: object, traceback: TracebackType | None) -> None:
        self.allow(None)
        super().__exit__(kind, error, traceback)
