"""Provides the timeouts of requests, which must be cheap to set and cancel because they hardly ever expire.

An event loop timer for each request would add 3% to the time that a request takes.
"""

import asyncio
from collections import OrderedDict
from collections.abc import Callable
from types import TracebackType

from llamasup.system.interrupt import Interruptible

Callback = Callable[[], object]


class Timers:
    """Runs many timers with few timers of the event loop.

    Timers of equal duration expire in the order in which they were started. So they wait in one queue, and only the
    first of them needs a timer of the event loop.
    """

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._by_duration: dict[float, OrderedDict[Callback, float]] = {}

    def start(self, seconds: float, callback: Callback) -> None:
        if seconds not in self._by_duration:
            self._by_duration[seconds] = OrderedDict()
            self._loop.call_later(seconds, self._fire, seconds)
        self._by_duration[seconds][callback] = self._loop.time() + seconds

    def cancel(self, seconds: float, callback: Callback) -> None:
        queue = self._by_duration.get(seconds)
        if queue:
            queue.pop(callback, None)

    def _fire(self, seconds: float) -> None:
        """Calls back the expired timers of this duration, and sets the loop timer for the next one."""
        queue = self._by_duration[seconds]
        while queue:
            callback, moment = next(iter(queue.items()))
            if moment > self._loop.time():
                self._loop.call_at(moment, self._fire, seconds)
                return
            del queue[callback]
            callback()
        del self._by_duration[seconds]


class Expired(TimeoutError):
    """Reports that a `Deadline` has passed. `seconds` is the duration that was last given to `Deadline.allow`."""

    def __init__(self, seconds: float) -> None:
        super().__init__()
        self.seconds = seconds


class Deadline(Interruptible):
    """Interrupts its `with` block with `Expired` once the time given to `allow` has passed."""

    def __init__(self, timers: Timers) -> None:
        super().__init__()
        self._timers = timers
        self._seconds: float | None = None

    @property
    def has_expired(self) -> bool:
        return isinstance(self._error, Expired)

    def allow(self, seconds: float | None) -> None:
        """Sets the deadline to `seconds` from now, in place of any earlier one. None or 0 removes the deadline."""
        if self._seconds:
            self._timers.cancel(self._seconds, self._expire)
        self._seconds = seconds
        if seconds:
            self._timers.start(seconds, self._expire)

    def _expire(self) -> None:
        assert self._seconds
        self.interrupt(Expired(self._seconds))

    def __exit__(self, kind: type[BaseException] | None, error: object, traceback: TracebackType | None) -> None:
        self.allow(None)
        super().__exit__(kind, error, traceback)
