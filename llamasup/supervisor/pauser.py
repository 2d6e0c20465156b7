"""Carries out the pause policy on this host's servers."""

import asyncio
import logging
import time
from collections.abc import Callable
from typing import Protocol

from llamasup.history.history import History
from llamasup.policy.pause import MANUAL, Session
from llamasup.policy.reason import Reason
from llamasup.system.tasks import Alarm


class Pausable(Protocol):
    @property
    def has_background_cpu_work(self) -> bool: ...

    def on_hold(self, hold: str | None) -> None: ...

    async def wait_until_frozen(self) -> None: ...


class Pauser:
    def __init__(self, patience: float, history: History, on_change: Callable[[], None]) -> None:
        self.session = Session(patience)
        self.servers: list[Pausable] = []
        self.hold: str | None = None
        self._history, self._on_change = history, on_change
        self._alarm = Alarm(self.review)
        self._is_lifted = False

    def on_begin(self, holder: str) -> None:
        self.session.on_begin(holder, time.monotonic())
        self.review()

    def on_end(self, linger: float) -> None:
        self.session.on_end(linger, time.monotonic())
        self.review()

    async def wait_until_frozen(self) -> None:
        for server in self.servers:
            await server.wait_until_frozen()

    def pause_until(self, unix_time: float) -> None:
        self.session.manual_until = time.monotonic() + unix_time - time.time()
        self.review()

    def lift_for_good(self) -> None:
        """The daemon is stopping, and what is frozen must finish."""
        self._is_lifted = True
        self.review()

    def why(self) -> Reason | None:
        return self.session.why(time.monotonic()) if self.hold else None

    def review_soon(self) -> None:
        asyncio.get_running_loop().call_soon(self.review)

    def review(self) -> None:
        now = time.monotonic()
        self.session.on_work(any(server.has_background_cpu_work for server in self.servers), now)
        self._alarm.set(self.session.wake_at(now))
        before, self.hold = self.hold, None if self._is_lifted else self.session.hold(now)
        if self.hold == before:
            return
        for server in self.servers:
            server.on_hold(self.hold)
        if _state(self.hold) != _state(before):
            text = str(self.why() or "background work may run")
            level = logging.INFO if MANUAL in (before, self.hold) else logging.DEBUG
            self._history.record("pause", "background", _state(self.hold), text, level)
            self._on_change()


def _state(hold: str | None) -> str:
    return "running" if not hold else "manual" if hold == MANUAL else "session"
