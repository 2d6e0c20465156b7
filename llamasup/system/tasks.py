"""Runs background tasks that belong to one object, and wakes code at a set time or on a change."""

import asyncio
import errno
import logging
import os
import time
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager, suppress
from math import inf
from typing import Any, NoReturn

log = logging.getLogger(__name__)

RESTART_SECONDS = 1

_SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOMEM)


def shortage_in(error: BaseException) -> str | None:
    """Returns the error's message if the host has run out of file descriptors or memory, or else None.

    Such a shortage can make any call fail, so it is not reported as a bug.
    """
    return error.strerror if isinstance(error, OSError) and error.errno in _SHORTAGES else None


def log_failure(activity: str, error: BaseException) -> None:
    """Logs an unexpected error: as a warning if it is a shortage, and otherwise as a bug, with its traceback."""
    shortage = shortage_in(error)
    if shortage:
        log.warning("%s failed: %s", activity, shortage)
    else:
        log.error("%s failed; this is a bug", activity, exc_info=error)


@contextmanager
def log_bugs(activity: str) -> Iterator[None]:
    """Logs and suppresses any `Exception` that the block raises. A cancellation passes through.

    Use it where the code after the block must still run, because something is waiting for its result.
    """
    try:
        yield
    except Exception as error:
        log_failure(activity, error)


async def keep_running(work: Callable[[], Coroutine[Any, Any, None]]) -> None:
    """Runs a loop that must not end, and starts it again whenever it raises."""
    while True:
        with log_bugs(getattr(work, "__qualname__", "a background task")):
            await work()
            return
        await asyncio.sleep(RESTART_SECONDS)


def exit_for_restart(activity: str) -> NoReturn:
    """Logs the exception that is being handled, and ends the process at once, so that systemd starts a fresh one.

    Use it when the daemon's state can no longer be trusted. The effect is that of a kill: every child process ends with
    ours, and stored files stay intact.
    """
    log.critical("%s failed; this is a bug, and llamasup exits to be restarted", activity, exc_info=True)
    os._exit(os.EX_SOFTWARE)


class Tasks:
    """Owns background tasks. Unlike in a TaskGroup, one task's bug is logged and leaves the others running."""

    def __init__(self) -> None:
        self._running: set[asyncio.Task[None]] = set()

    def start(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._running.add(task)
        task.add_done_callback(self._on_done)
        return task

    async def cancel(self) -> None:
        """Cancels all the tasks, and waits until they have ended."""
        while self._running:
            for task in self._running:
                task.cancel()
            await asyncio.wait(self._running)

    def _on_done(self, task: asyncio.Task[None]) -> None:
        self._running.discard(task)
        error = None if task.cancelled() else task.exception()
        if error:
            log_failure("a background task", error)


class Alarm:
    """Calls back at one moment on the monotonic clock. Setting it again replaces that moment."""

    def __init__(self, callback: Callable[[], object]) -> None:
        self._callback = callback
        self._moment = inf
        self._timer: asyncio.TimerHandle | None = None

    @property
    def is_set(self) -> bool:
        return self._timer is not None

    def set(self, moment: float) -> None:
        if moment == self._moment:
            return
        if self._timer:
            self._timer.cancel()
        self._moment = moment
        self._timer = None
        if moment < inf:  # uvloop rounds to milliseconds, and must not fire early
            self._timer = asyncio.get_running_loop().call_later(max(moment - time.monotonic(), 0) + 0.001, self._fire)

    def _fire(self) -> None:
        self._moment = inf
        self._timer = None
        self._callback()


class ChangeSignal:
    """Wakes whoever waits for something to change."""

    def __init__(self) -> None:
        self._event = asyncio.Event()

    def notify(self) -> None:
        self._event.set()
        self._event.clear()

    async def wait(self, until: float = inf) -> None:
        """Returns at the next change, or at the latest at `until`, a time on the monotonic clock."""
        seconds = max(until - time.monotonic(), 0) + 0.001 if until < inf else None
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._event.wait()
